package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
)

// The API takes an array of items, and answers with a result for each, in order.
// An item's id is its place in Kafka, so that the API can ignore a repeat. A topic that is
// created again, or truncated, reuses offsets, so the id names the log too.
type item struct {
	ID       string          `json:"id"`
	Document json.RawMessage `json:"document"`
}

type result struct {
	Status int `json:"status"`
}

const maxRetryAfter = time.Minute

var errBadURL = errors.New("-url wants an address such as http://localhost:8080/bulk")

type sink struct{ url string }

func (s *sink) ProcessBatch(ctx context.Context, msgs []kafka.Message) error {
	var (
		failed kqbatch.BatchError
		items  []item
		sent   []kafka.Message
	)
	for _, m := range msgs {
		if !json.Valid(m.Value) {
			failed.Add(m, kqbatch.Permanent(errors.New("the value is not JSON")))
			continue
		}
		from, _ := kqbatch.SourceOf(ctx, m) // every message of a call has one
		id := fmt.Sprintf("%s/%x/%d/%d/%d", from.Topic, from.TopicID, from.Partition, from.LeaderEpoch, from.Offset)
		items = append(items, item{id, m.Value})
		sent = append(sent, m)
	}
	if len(items) == 0 {
		return failed.Err()
	}
	results, retryAfter, err := s.post(ctx, items)
	if err != nil {
		return err // not failed, which would say that the others were written
	}
	for i, r := range results {
		failed.Add(sent[i], statusError(r.Status, retryAfter))
	}
	return failed.Err()
}

func (s *sink) post(ctx context.Context, items []item) (results []result, retryAfter string, err error) {
	body, err := json.Marshal(items)
	if err != nil {
		return nil, "", err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, s.url, bytes.NewReader(body))
	if err != nil {
		return nil, "", err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, "", err
	}
	defer response.Body.Close()
	retryAfter = response.Header.Get("Retry-After")
	if err := statusError(response.StatusCode, retryAfter); err != nil {
		return nil, "", err
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, 16<<20)).Decode(&results); err != nil {
		return nil, "", fmt.Errorf("reading the results: %w", err)
	}
	if len(results) != len(items) {
		return nil, "", fmt.Errorf("the API gave %d results for %d items", len(results), len(items))
	}
	return results, retryAfter, nil
}

// statusError is permanent only where the content is at fault. A 401 or a 404 is
// an outage: no message should be given up on for it.
func statusError(status int, retryAfter string) error {
	switch {
	case status/100 == 2:
		return nil
	case status == http.StatusBadRequest, status == http.StatusRequestEntityTooLarge, status == http.StatusUnprocessableEntity:
		return kqbatch.Permanent(fmt.Errorf("the API answered %d", status))
	}
	err := fmt.Errorf("the API answered %d", status)
	if status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable && retryAfter != "" {
		return kqbatch.Throttled(err, wait(retryAfter))
	}
	return err
}

// wait reads a Retry-After, which is seconds or a date. For 0, kqbatch uses its own pause.
func wait(retryAfter string) (d time.Duration) {
	if seconds, err := strconv.ParseInt(retryAfter, 10, 32); err == nil {
		d = time.Duration(seconds) * time.Second
	} else if at, err := http.ParseTime(retryAfter); err == nil {
		d = time.Until(at)
	}
	return min(d, maxRetryAfter)
}
