package kqhttp

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"

	"github.com/kqbatch/kqbatch"
)

// examples/service tests both handlers on a running consumer, and test/page the page in a browser.

func unstarted() *kqbatch.Consumer {
	idle := kqbatch.ProcessorFunc(func(context.Context, []kafka.Message) error { return nil })
	return kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{"localhost"}}), kqbatch.Config{Topic: "orders", Group: "g"}, idle)
}

func answer(h http.Handler, r *http.Request) string {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, r)
	return fmt.Sprint(w.Code, " ", w.Body)
}

func TestTheHandlerWorksHoweverItIsMounted(t *testing.T) {
	h := Handler(unstarted())
	for _, mounted := range []http.Handler{h, http.StripPrefix("/ops/kafka", h), http.StripPrefix("/ops/kafka/", h)} {
		for path, want := range map[string]string{
			"": "^200 <!doctype", "page.js": "^200 ", "page.css": "^200 ", "stats": `^200 {"group":"g"`,
			"healthz": "^503 .*not joined", "healthz/": "^503 ", "livez": "^200 ok", "health": "^404 ", "pause": "^404 ",
		} {
			assert.Regexp(t, want, answer(mounted, httptest.NewRequest(http.MethodGet, "/ops/kafka/"+path, nil)), path)
		}
	}
	assert.Regexp(t, "^405 ", answer(h, httptest.NewRequest(http.MethodPost, "/pause?topic=orders", nil)))
}

func TestControlsSayWhyTheyRefuse(t *testing.T) {
	h := Controls(unstarted())
	for target, want := range map[string]string{
		"/ops/pause?topic=orders&partition=1,%202":   "^200 ok",
		"/resume?topic=orders":                       "^200 ok",
		"/pause":                                     "^400 want a topic",
		"/pause?topic=ordrs":                         `^400 .*does not read the topic "ordrs"`,
		"/pause?topic=orders&partitions=3":           `^400 "partitions" is no parameter`,
		"/pause?topic=orders&partition=":             "^400 .*want a number",
		"/pause?topic=orders&topic=refunds":          "^400 topic is given twice",
		"/pause?topic=orders&partition=1;x":          "^400 .*semicolon",
		"/seek?topic=orders&offset=3":                "^400 .*one partition",
		"/seek?topic=orders&ago=1h":                  "^400 want ago alone",
		"/seek?ago=-1h":                              "^400 want ago alone",
		"/seek?topic=orders&partition=0&offset=1201": "^409 .*does not own",
		"/stats": "^404 ",
	} {
		assert.Regexp(t, want, answer(h, httptest.NewRequest(http.MethodPost, target, nil)), target)
	}
	assert.Regexp(t, "^405 ", answer(h, httptest.NewRequest(http.MethodGet, "/pause?topic=orders", nil)))

	crossSite := httptest.NewRequest(http.MethodPost, "/pause?topic=orders", nil)
	crossSite.Header.Set("Sec-Fetch-Site", "cross-site")
	assert.Regexp(t, "^403 ", answer(h, crossSite))
}
