package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
)

// A target is the document that one action of a bulk request changes.
//
// Its version is the message's place in the log, and OpenSearch refuses one that is not above the
// document's. So a message that comes again changes nothing, and needs no id for its batch.
type target struct {
	Index       string `json:"_index"`
	ID          string `json:"_id"`
	Version     int64  `json:"version"`
	VersionType string `json:"version_type"`
}

const (
	maxID = 512
	// A truncated log uses offsets again under a higher leader epoch, so that has the version's upper bits.
	offsetBits = 40
)

func targetOf(from kqbatch.Source, key []byte) target {
	t := target{
		// A topic that is created again begins at offset 0, so it gets an index of its own.
		Index:   fmt.Sprintf("%s-%x", strings.ToLower(from.Topic), from.TopicID[:4]),
		ID:      string(key),
		Version: int64(max(from.LeaderEpoch, 0))<<offsetBits + from.Offset, VersionType: "external",
	}
	if len(key) == 0 {
		t.ID = fmt.Sprintf("%d/%d/%d", from.Partition, from.LeaderEpoch, from.Offset)
	}
	return t
}

// actionOf returns the lines of a bulk request for one message.
func actionOf(from kqbatch.Source, m kafka.Message) ([]byte, error) {
	if len(m.Key) > maxID || !utf8.Valid(m.Key) { // which would fail the whole request, or share an id with another key
		return nil, kqbatch.Permanent(errors.New("the key is not text of 512 bytes at most"))
	}
	kind := "index"
	if m.Value == nil {
		kind = "delete"
	}
	var lines bytes.Buffer
	err := json.NewEncoder(&lines).Encode(map[string]target{kind: targetOf(from, m.Key)})
	if err != nil || m.Value == nil {
		return lines.Bytes(), err
	}
	if json.Compact(&lines, m.Value) != nil { // onto one line
		return nil, kqbatch.Permanent(errors.New("the value is not JSON"))
	}
	return append(lines.Bytes(), '\n'), nil
}
