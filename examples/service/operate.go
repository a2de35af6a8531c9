package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/kqbatch/kqbatch"
)

// controls serves an operator. It has no login, so it listens on loopback, and refuses
// what a browser sends from another site.
func controls(consumer *kqbatch.Consumer, redrive func(context.Context) error) http.Handler {
	mux := http.NewServeMux()
	handle := func(pattern string, do func(*http.Request) error) {
		mux.HandleFunc("POST "+pattern, func(w http.ResponseWriter, r *http.Request) {
			if err := do(r); err != nil {
				http.Error(w, err.Error(), http.StatusBadRequest)
				return
			}
			fmt.Fprintln(w, "ok")
		})
	}
	for pattern, set := range map[string]func(string, ...int){"/pause": consumer.PauseTopic, "/resume": consumer.ResumeTopic} {
		handle(pattern, func(r *http.Request) error {
			topic, partitions, err := place(r)
			if err == nil {
				set(topic, partitions...)
			}
			return err
		})
	}
	handle("/seek", func(r *http.Request) error { return seek(consumer, r) })
	handle("/redrive", func(r *http.Request) error { return redrive(r.Context()) })
	return http.NewCrossOriginProtection().Handler(mux)
}

func place(r *http.Request) (topic string, partitions []int, err error) {
	topic = r.FormValue("topic")
	if topic == "" {
		return "", nil, errors.New("want a topic")
	}
	for _, text := range r.Form["partition"] {
		partition, err := strconv.ParseUint(strings.TrimSpace(text), 10, 31)
		if err != nil {
			return "", nil, fmt.Errorf("partition is %.20q; want a number", text)
		}
		partitions = append(partitions, int(partition))
	}
	return topic, partitions, nil
}

func seek(consumer *kqbatch.Consumer, r *http.Request) error {
	if ago := r.FormValue("ago"); ago != "" {
		d, err := time.ParseDuration(ago)
		if err != nil || d < 0 || len(r.Form) > 1 {
			return errors.New("want ago alone, such as ago=1h: it moves every partition of this process")
		}
		return consumer.SeekTime(r.Context(), time.Now().Add(-d))
	}
	topic, partitions, err := place(r)
	offset, offsetErr := strconv.ParseInt(strings.TrimSpace(r.FormValue("offset")), 10, 64)
	if err != nil || offsetErr != nil || len(partitions) != 1 {
		return errors.New("want a topic, one partition and an offset, or else ago")
	}
	return consumer.Seek(r.Context(), topic, partitions[0], offset)
}
