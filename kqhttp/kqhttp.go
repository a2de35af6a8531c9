// Package kqhttp serves a consumer to its operators: probes, statistics and a page from Handler,
// and pause, resume and seek from Controls. Neither has a login. docs/monitoring.md is the manual.
//
// Both go by the last segment of the path, so they work under any prefix, with or without http.StripPrefix.
package kqhttp

import (
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"path"
	"strings"

	"github.com/kqbatch/kqbatch"
)

//go:embed page
var page embed.FS

// Handler is read-only. It shows the names of topics and the texts of errors, and never a message.
//
//	/          a page that draws each partition's window, and updates itself
//	/healthz   503 with the causes, unless Healthy returns nil: for a readiness probe
//	/livez     503 only for kqbatch.ErrHung: for a liveness probe
//	/stats     Stats as JSON
func Handler(c *kqbatch.Consumer) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Cache-Control", "no-store")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Content-Security-Policy", "default-src 'self'; img-src data:")
		if r.Method != http.MethodGet && r.Method != http.MethodHead {
			w.Header().Set("Allow", "GET, HEAD")
			http.Error(w, "this handler is read-only; kqhttp.Controls has the others", http.StatusMethodNotAllowed)
			return
		}
		switch name := path.Base(r.URL.Path); {
		case name == "healthz":
			probe(w, c.Healthy())
		case name == "livez":
			probe(w, hung(c.Healthy()))
		case name == "stats":
			w.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(c.Stats()) // fails only if the client has gone
		case name == "page.js", name == "page.css":
			http.ServeFileFS(w, r, page, "page/"+name)
		case r.URL.Path == "", strings.HasSuffix(r.URL.Path, "/"):
			http.ServeFileFS(w, r, page, "page/page.html")
		default:
			http.NotFound(w, r)
		}
	})
}

// hung returns err if a restart may help.
func hung(err error) error {
	if errors.Is(err, kqbatch.ErrHung) {
		return err
	}
	return nil
}

func probe(w http.ResponseWriter, err error) {
	if err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	fmt.Fprintln(w, "ok")
}
