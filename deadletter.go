package kqbatch

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/segmentio/kafka-go"
)

// maxErrorHeader keeps a long error from making a record too large.
const maxErrorHeader = 1024

const headerPrefix = "kqbatch-dlq-"

// withFirstFailure returns a copy of headers that keeps only the first of their sets
// of ours, so that a dead letter does not grow each time that it fails again.
func withFirstFailure(headers []kafka.Header) []kafka.Header {
	sets := 0
	return slices.DeleteFunc(slices.Clone(headers), func(h kafka.Header) bool {
		if h.Key == headerPrefix+"version" {
			sets++
		}
		return sets > 1 && strings.HasPrefix(h.Key, headerPrefix)
	})
}

// deadLetterRecord is a stored format, version 1: docs/failures.md specifies it.
// The record takes the time of writing, so that retention counts from the failure.
func deadLetterRecord(f Failure) kafka.Message {
	header := func(name, value string) kafka.Header {
		return kafka.Header{Key: headerPrefix + name, Value: []byte(value)}
	}
	text := f.Err.Error()
	headers := append(withFirstFailure(f.Message.Headers),
		header("version", "1"),
		header("topic", f.Message.Topic),
		header("partition", strconv.Itoa(f.Message.Partition)),
		header("offset", strconv.FormatInt(f.Message.Offset, 10)),
		header("error", strings.ToValidUTF8(text[:min(len(text), maxErrorHeader)], "")),
		header("attempts", strconv.Itoa(f.Attempts)),
	)
	if !f.Message.Time.IsZero() {
		headers = append(headers, header("time", strconv.FormatInt(f.Message.Time.UnixMilli(), 10)))
	}
	return kafka.Message{Key: f.Message.Key, Value: f.Message.Value, Headers: headers}
}

// deadLetterFunc returns the worker's dead-letter function, or nil.
func (c *Consumer) deadLetterFunc(o *options) func(context.Context, []Failure) ([]int, error) {
	switch {
	case o.deadLetter != nil:
		return func(ctx context.Context, failures []Failure) ([]int, error) { return nil, o.deadLetter(ctx, failures) }
	case c.deadLetters != nil:
		return func(ctx context.Context, failures []Failure) ([]int, error) {
			records := make([]kafka.Message, len(failures))
			for i, f := range failures {
				records[i] = deadLetterRecord(f)
			}
			return c.deadLetters.Send(ctx, records)
		}
	}
	return nil
}
