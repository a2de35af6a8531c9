package kqbatch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/segmentio/kafka-go"
)

// Redrive returns a processor for a dead-letter topic, which shows each record to p as the
// message that it was: with its first topic, partition, offset, time and headers. p
// answers as it always does. A letter that was stored twice comes twice, and a call's
// messages are in the order in which they failed, not in that of their offsets.
//
// A letter that has no kqbatch-dlq-time keeps the time of its failure. A record that is
// no dead letter fails permanently, and p does not see it.
func Redrive(p BatchProcessor) BatchProcessor {
	if isNil(p) {
		return nil // for Start to report
	}
	return ProcessorFunc(func(ctx context.Context, letters []kafka.Message) error {
		var (
			failed      BatchError
			taken, msgs []kafka.Message
		)
		for _, letter := range letters {
			if m, err := restore(letter); err != nil {
				failed.Add(letter, Permanent(fmt.Errorf("the record is no dead letter: %w", err)))
			} else {
				taken, msgs = append(taken, letter), append(msgs, m)
			}
		}
		if len(msgs) == 0 {
			return &failed
		}
		return merge(&failed, p.ProcessBatch(ctx, slices.Clone(msgs)), msgs, taken)
	})
}

// merge returns an adapter's answer, given its own failures and the answer of what it has
// called with shown, which stand for the messages of its own call.
func merge(failed *BatchError, err error, shown, own []kafka.Message) error {
	each, named := ErrorsOf(err, shown)
	if !named {
		if errors.As(err, new(*BatchError)) { // the consumer must not read it as an answer for own
			return errors.Join(errors.New("the BatchError does not account for the messages that were passed on"), err)
		}
		return err
	}
	for i, err := range each {
		failed.Add(own[i], err)
	}
	return failed.Err()
}

// A letterPlace is where a message that Redrive has restored was really read. It travels
// in the message's WriterData, for SourceOf.
type letterPlace struct {
	topic     string
	partition int
	offset    int64
}

// restore reads the first set of our headers, which is that of the first failure.
func restore(letter kafka.Message) (kafka.Message, error) {
	m, fields := letter, map[string]string{}
	m.Headers, m.HighWaterMark, m.WriterData = nil, 0, letterPlace{letter.Topic, letter.Partition, letter.Offset}
	for _, h := range withFirstFailure(letter.Headers) {
		if name, ours := strings.CutPrefix(h.Key, headerPrefix); ours {
			fields[name] = string(h.Value)
		} else {
			m.Headers = append(m.Headers, h)
		}
	}
	partition, partitionErr := strconv.ParseUint(fields["partition"], 10, 31)
	offset, offsetErr := strconv.ParseUint(fields["offset"], 10, 63)
	switch version, marked := fields["version"]; {
	case !marked:
		return m, errors.New("it has no header " + headerPrefix + "version")
	case version != "1":
		return m, fmt.Errorf("its format version is %.20q, and this release reads 1", version)
	case fields["topic"] == "" || partitionErr != nil || offsetErr != nil:
		return m, errors.New("its headers name no topic, partition and offset")
	}
	m.Topic, m.Partition, m.Offset = fields["topic"], int(partition), int64(offset)
	if millis, err := strconv.ParseInt(fields["time"], 10, 64); err == nil {
		m.Time = time.UnixMilli(millis).UTC()
	}
	return m, nil
}
