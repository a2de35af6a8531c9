package kqbatch

import (
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/record"
)

// This file is the stored format of a dead letter, version 1: docs/failures.md specifies it.

// maxErrorHeader keeps a long error from making a record too large.
const maxErrorHeader = 1024

const headerPrefix = "kqbatch-dlq-"

// topicIDText is how Kafka's own tools print a topic's id.
var topicIDText = base64.RawURLEncoding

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

// encodeLetter returns a record that takes the time of writing, so that retention counts from the failure.
func encodeLetter(f Failure, from Source) kafka.Message {
	headers := withFirstFailure(f.Message.Headers)
	add := func(name, value string) {
		headers = append(headers, kafka.Header{Key: headerPrefix + name, Value: []byte(value)})
	}
	text := f.Err.Error()
	add("version", "1")
	add("topic", f.Message.Topic)
	add("partition", strconv.Itoa(f.Message.Partition))
	add("offset", strconv.FormatInt(f.Message.Offset, 10))
	add("error", strings.ToValidUTF8(text[:min(len(text), maxErrorHeader)], ""))
	add("attempts", strconv.Itoa(f.Attempts))
	if !f.Message.Time.IsZero() {
		add("time", strconv.FormatInt(f.Message.Time.UnixMilli(), 10))
	}
	add("group", from.Group)
	if from.TopicID != (record.TopicID{}) {
		add("topic-id", topicIDText.EncodeToString(from.TopicID[:]))
	}
	if from.LeaderEpoch != record.NoEpoch {
		add("leader-epoch", strconv.Itoa(int(from.LeaderEpoch)))
	}
	return kafka.Message{Key: f.Message.Key, Value: f.Message.Value, Headers: headers}
}

// A letter is a dead letter that has been read.
type letter struct {
	message kafka.Message // as it was at its first failure
	readAt  place
	// These are empty, zero and record.NoEpoch if the letter does not say.
	group   string
	topicID record.TopicID
	epoch   int32
}

// decodeLetter reads the first set of our headers, which is that of the first failure.
func decodeLetter(stored kafka.Message) (letter, error) {
	m := kafka.Message{Key: stored.Key, Value: stored.Value, Time: stored.Time}
	fields := map[string]string{}
	for _, h := range withFirstFailure(stored.Headers) {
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
		return letter{}, errors.New("it has no header " + headerPrefix + "version")
	case version != "1":
		return letter{}, fmt.Errorf("its format version is %.20q, and this release reads 1", version)
	case fields["topic"] == "" || partitionErr != nil || offsetErr != nil:
		return letter{}, errors.New("its headers name no topic, partition and offset")
	}
	m.Topic = fields["topic"]
	m.Partition = int(partition)
	m.Offset = int64(offset)
	if millis, err := strconv.ParseInt(fields["time"], 10, 64); err == nil {
		m.Time = time.UnixMilli(millis).UTC()
	}

	l := letter{message: m, readAt: placeOf(stored), group: fields["group"], epoch: record.NoEpoch}
	if id, err := topicIDText.DecodeString(fields["topic-id"]); err == nil && len(id) == len(l.topicID) {
		l.topicID = record.TopicID(id)
	}
	if epoch, err := strconv.ParseUint(fields["leader-epoch"], 10, 31); err == nil {
		l.epoch = int32(epoch)
	}
	return l, nil
}

// failedFrom reports whether m is a dead letter whose message has, at some time, been read from topic.
func failedFrom(m kafka.Message, topic string) bool {
	return slices.ContainsFunc(m.Headers, func(h kafka.Header) bool { return h.Key == headerPrefix+"topic" && string(h.Value) == topic })
}
