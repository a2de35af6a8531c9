package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
)

const maxRetryAfter = time.Minute

type sink struct{ url string }

// A result is the answer for one action. Its reason is left out, because that quotes the document.
type result struct {
	Status int `json:"status"`
	Error  struct {
		Type string `json:"type"`
	} `json:"error"`
}

func (s *sink) ProcessBatch(ctx context.Context, msgs []kafka.Message) error {
	action := func(ctx context.Context, m kafka.Message) ([]byte, error) {
		from, _ := kqbatch.SourceOf(ctx, m) // every message of a call has one
		return actionOf(from, m)
	}
	return kqbatch.DecodeWith(action, s.write).ProcessBatch(ctx, msgs)
}

func (s *sink) write(ctx context.Context, actions []kqbatch.Decoded[[]byte]) error {
	var body bytes.Buffer
	for _, a := range actions {
		body.Write(a.Value)
	}
	items, err := s.post(ctx, &body)
	if err != nil {
		return err
	}
	if len(items) != len(actions) {
		return fmt.Errorf("OpenSearch gave %d results for %d actions", len(items), len(actions))
	}
	var failed kqbatch.BatchError
	for i, item := range items {
		r, deleted := item["delete"]
		if !deleted {
			r = item["index"]
		}
		failed.Add(actions[i].Message, r.err(deleted))
	}
	return failed.Err()
}

// post returns an item for each action. The status of a bulk request is 200 whatever became of those.
func (s *sink) post(ctx context.Context, body io.Reader) ([]map[string]result, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, s.url+"/_bulk", body)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/x-ndjson")
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	refusal := fmt.Errorf("OpenSearch answered %d", response.StatusCode)
	switch response.StatusCode {
	case http.StatusOK:
	case http.StatusTooManyRequests:
		return nil, kqbatch.Throttled(refusal, wait(response.Header.Get("Retry-After")))
	case http.StatusRequestEntityTooLarge: // bisection then finds the document that is too large alone
		return nil, kqbatch.Permanent(refusal)
	default: // a 401 or a 404 is an outage, for which no message should be given up on
		return nil, refusal
	}
	var answer struct{ Items []map[string]result }
	if err := json.NewDecoder(io.LimitReader(response.Body, 64<<20)).Decode(&answer); err != nil {
		return nil, fmt.Errorf("reading the results: %w", err)
	}
	return answer.Items, nil
}

// badDocument has the errors that only a document causes. A closed index or a wrong name is a 400 too.
var badDocument = []string{"mapper_parsing_exception", "document_parsing_exception", "strict_dynamic_mapping_exception", "not_x_content_exception"}

func (r result) err(deleted bool) error {
	err := fmt.Errorf("OpenSearch answered %d, %s", r.Status, r.Error.Type)
	switch {
	case r.Status/100 == 2, r.Status == http.StatusConflict: // the index has this message, or a later one
		return nil
	case deleted && r.Status == http.StatusNotFound:
		return nil
	case r.Status == http.StatusTooManyRequests:
		return kqbatch.Throttled(err, 0)
	case slices.Contains(badDocument, r.Error.Type):
		return kqbatch.Permanent(err)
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
