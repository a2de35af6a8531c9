package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqtest"
	"github.com/kqbatch/kqbatch/test/rig"
)

// api refuses its first request, any request with "huge", and the item "bad". It
// is busy for the item "busy", once.
type api struct {
	mu       sync.Mutex
	requests []time.Time
	stored   []string
	wasBusy  bool
}

func (a *api) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	a.mu.Lock()
	defer a.mu.Unlock()
	var items []item
	a.requests = append(a.requests, time.Now())
	if len(a.requests) == 1 || json.NewDecoder(r.Body).Decode(&items) != nil {
		w.Header().Set("Retry-After", "1")
		w.WriteHeader(http.StatusTooManyRequests)
		return
	}
	if slices.ContainsFunc(items, func(i item) bool { return string(i.Document) == `"huge"` }) {
		w.WriteHeader(http.StatusRequestEntityTooLarge)
		return
	}
	results := make([]result, len(items))
	for i, it := range items {
		switch document := string(it.Document); {
		case document == `"bad"`:
			results[i].Status = http.StatusUnprocessableEntity
		case document == `"busy"` && !a.wasBusy:
			results[i].Status, a.wasBusy = http.StatusTooManyRequests, true
		default:
			results[i].Status, a.stored = http.StatusCreated, append(a.stored, document)
		}
	}
	_ = json.NewEncoder(w).Encode(results)
}

func TestEachItemIsStoredOnceOrIsADeadLetter(t *testing.T) {
	cluster, group := rig.New(t), rig.Name()
	topic := cluster.Topic(1)
	require.NoError(t, rig.CreateTopic(t.Context(), cluster.Admin, topic+".dead", 1))
	good, bad := []string{`"busy"`}, []string{`"bad"`, `"huge"`, `{not json`}
	for i := range 40 {
		good = append(good, fmt.Sprint(i))
	}
	var records []*kgo.Record
	for _, value := range slices.Concat(good[:20], bad, good[20:]) {
		records = append(records, &kgo.Record{Topic: topic, Value: []byte(value)})
	}
	cluster.Produce(records...)
	backend := &api{}
	server := httptest.NewServer(backend)
	defer server.Close()

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	done := make(chan error, 1)
	go func() { done <- run(ctx, cluster.Addrs[0], topic, group, server.URL, 10_000) }()
	rig.Until(t, "the lag is 0", func() bool { return cluster.Committed(group, topic)[0] == int64(len(records)) })
	stop()
	require.NoError(t, <-done)

	var dead []string
	for _, r := range cluster.Read(topic + ".dead") {
		dead = append(dead, string(r.Value))
	}
	assert.ElementsMatch(t, good, backend.stored)
	assert.ElementsMatch(t, bad, dead)
	assert.GreaterOrEqual(t, backend.requests[1].Sub(backend.requests[0]), time.Second)
}

func TestATopicThatIsCreatedAgainHasOtherIDs(t *testing.T) {
	ids := make(chan string, 2)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var items []item
		assert.NoError(t, json.NewDecoder(r.Body).Decode(&items))
		ids <- items[0].ID
		_ = json.NewEncoder(w).Encode([]result{{http.StatusCreated}})
	}))
	defer server.Close()
	for range 2 { // each run has a topic of its own, under one name
		kqtest.Run(t, kqbatch.Config{}, &sink{server.URL}, []kafka.Message{{Value: []byte("1")}})
	}
	assert.NotEqual(t, <-ids, <-ids)
}

func TestRetryAfterMayBeADateAndIsCapped(t *testing.T) {
	soon := time.Now().Add(40 * time.Second).UTC().Format(http.TimeFormat)
	assert.InDelta(t, 30, wait(soon).Seconds(), 10)
	assert.Equal(t, maxRetryAfter, wait("86400"))
	assert.Zero(t, wait("soon"))
}
