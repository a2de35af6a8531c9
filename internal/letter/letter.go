// Package letter is the stored format of a dead letter, version 1: docs/failures.md specifies it.
package letter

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

// maxErrorHeader keeps a long error from making a record too large.
const maxErrorHeader = 1024

const headerPrefix = "kqbatch-dlq-"

// topicIDText is how Kafka's own tools print a topic's id.
var topicIDText = base64.RawURLEncoding

// A Letter is a message that was given up on.
type Letter struct {
	Message  kafka.Message
	Error    string
	Attempts int
	// These are empty, zero and record.NoEpoch if they are not known.
	Group   string
	TopicID record.TopicID
	Epoch   int32
}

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

// Encode returns a record that takes the time of writing, so that retention counts from the failure.
func (l Letter) Encode() kafka.Message {
	m := l.Message
	headers := withFirstFailure(m.Headers)
	add := func(name, value string) {
		headers = append(headers, kafka.Header{Key: headerPrefix + name, Value: []byte(value)})
	}
	add("version", "1")
	add("topic", m.Topic)
	add("partition", strconv.Itoa(m.Partition))
	add("offset", strconv.FormatInt(m.Offset, 10))
	add("error", strings.ToValidUTF8(l.Error[:min(len(l.Error), maxErrorHeader)], ""))
	add("attempts", strconv.Itoa(l.Attempts))
	if !m.Time.IsZero() {
		add("time", strconv.FormatInt(m.Time.UnixMilli(), 10))
	}
	add("group", l.Group)
	if l.TopicID != (record.TopicID{}) {
		add("topic-id", topicIDText.EncodeToString(l.TopicID[:]))
	}
	if l.Epoch != record.NoEpoch {
		add("leader-epoch", strconv.Itoa(int(l.Epoch)))
	}
	return kafka.Message{Key: m.Key, Value: m.Value, Headers: headers}
}

// Decode gives the message as it was at its first failure, with the Error and Attempts of its last.
func Decode(stored kafka.Message) (Letter, error) {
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
		return Letter{}, errors.New("it has no header " + headerPrefix + "version")
	case version != "1":
		return Letter{}, fmt.Errorf("its format version is %.20q, and this release reads 1", version)
	case fields["topic"] == "" || partitionErr != nil || offsetErr != nil:
		return Letter{}, errors.New("its headers name no topic, partition and offset")
	}
	m.Topic = fields["topic"]
	m.Partition = int(partition)
	m.Offset = int64(offset)
	if millis, err := strconv.ParseInt(fields["time"], 10, 64); err == nil {
		m.Time = time.UnixMilli(millis).UTC()
	}

	l := Letter{Message: m, Error: last(stored.Headers, "error"), Group: fields["group"], Epoch: record.NoEpoch}
	l.Attempts, _ = strconv.Atoi(last(stored.Headers, "attempts"))
	if id, err := topicIDText.DecodeString(fields["topic-id"]); err == nil && len(id) == len(l.TopicID) {
		l.TopicID = record.TopicID(id)
	}
	if epoch, err := strconv.ParseUint(fields["leader-epoch"], 10, 31); err == nil {
		l.Epoch = int32(epoch)
	}
	return l, nil
}

func last(headers []kafka.Header, name string) string {
	for _, h := range slices.Backward(headers) {
		if h.Key == headerPrefix+name {
			return string(h.Value)
		}
	}
	return ""
}

// FailedFrom reports whether m is a dead letter whose message has, at some time, been read from topic.
func FailedFrom(m kafka.Message, topic string) bool {
	return slices.ContainsFunc(m.Headers, func(h kafka.Header) bool { return h.Key == headerPrefix+"topic" && string(h.Value) == topic })
}
