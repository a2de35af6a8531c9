package kqhttp

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kqbatch/kqbatch"
)

// Controls changes what a consumer does, and a seek can skip messages for good. So serve it on loopback,
// or behind a login. It refuses what a browser sends from another site. Each is a POST:
//
//	/pause?topic=T&partition=3              PauseTopic; with no partition, all of them
//	/resume?topic=T&partition=3             ResumeTopic
//	/seek?topic=T&partition=3&offset=1201   Seek
//	/seek?ago=1h                            SeekTime, which only goes back
//
// The answer is "ok", or an error with its cause: 400 for a bad request, and 409 for a seek that has failed.
func Controls(c *kqbatch.Consumer) http.Handler {
	return http.NewCrossOriginProtection().Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		name := path.Base(r.URL.Path)
		switch {
		case name != "pause" && name != "resume" && name != "seek":
			http.NotFound(w, r)
			return
		case r.Method != http.MethodPost:
			w.Header().Set("Allow", http.MethodPost)
			http.Error(w, "want a POST", http.StatusMethodNotAllowed)
			return
		}
		act, err := parse(c, name, r)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		if err := act(); err != nil {
			http.Error(w, err.Error(), http.StatusConflict)
			return
		}
		fmt.Fprintln(w, "ok")
	}))
}

// parse returns what a request asks for.
func parse(c *kqbatch.Consumer, name string, r *http.Request) (act func() error, err error) {
	if err := r.ParseForm(); err != nil {
		return nil, err
	}
	if name == "seek" {
		return parseSeek(c, r)
	}
	if err := only(r.Form, "topic", "partition"); err != nil {
		return nil, err
	}
	topic, partitions, err := parsePlace(c, r.Form)
	set := c.PauseTopic
	if name == "resume" {
		set = c.ResumeTopic
	}
	return func() error {
		set(topic, partitions...)
		return nil
	}, err
}

func parseSeek(c *kqbatch.Consumer, r *http.Request) (act func() error, err error) {
	if r.Form.Has("ago") {
		ago, err := time.ParseDuration(strings.TrimSpace(r.Form.Get("ago")))
		if err != nil || ago < 0 || only(r.Form, "ago") != nil {
			return nil, errors.New("want ago alone, such as ago=90m or ago=48h: it moves every partition of this process")
		}
		return func() error { return c.SeekTime(r.Context(), time.Now().Add(-ago)) }, nil
	}
	if err := only(r.Form, "topic", "partition", "offset"); err != nil {
		return nil, err
	}
	topic, partitions, err := parsePlace(c, r.Form)
	if err != nil {
		return nil, err
	}
	offset, err := strconv.ParseInt(strings.TrimSpace(r.Form.Get("offset")), 10, 64)
	if err != nil || len(partitions) != 1 {
		return nil, errors.New("want a topic, one partition and an offset, or else ago")
	}
	return func() error { return c.Seek(r.Context(), topic, partitions[0], offset) }, nil
}

// only refuses other parameters: with "partitions=3" ignored, a whole topic would be paused.
func only(form url.Values, names ...string) error {
	for name, values := range form {
		if !slices.Contains(names, name) {
			return fmt.Errorf("%.40q is no parameter here; want %s", name, strings.Join(names, ", "))
		}
		if len(values) > 1 && name != "partition" {
			return fmt.Errorf("%s is given twice", name)
		}
	}
	return nil
}

func parsePlace(c *kqbatch.Consumer, form url.Values) (topic string, partitions []int, err error) {
	topic = form.Get("topic")
	if topic == "" {
		return "", nil, errors.New("want a topic")
	}
	if !c.Reads(topic) {
		return "", nil, fmt.Errorf("this consumer does not read the topic %.250q", topic)
	}
	for _, list := range form["partition"] {
		for text := range strings.SplitSeq(list, ",") {
			partition, err := strconv.ParseUint(strings.TrimSpace(text), 10, 31)
			if err != nil {
				return "", nil, fmt.Errorf("partition is %.20q; want a number", text)
			}
			partitions = append(partitions, int(partition))
		}
	}
	return topic, partitions, nil
}
