package group

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"maps"
	"slices"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/wire"
)

// This file is Kafka's consumer protocol: the bytes that members pass to each
// other through the coordinator. We write version 0, the only one that every
// client reads, and read the version 0 fields of any version.

// userDataTag begins the user data of our subscriptions and assignments.
const userDataTag = "kqb1"

// A note is what the leader knew of a topic when it assigned it.
type note struct {
	partitions int32 // how many it assigned
	firstNew   int32 // partitions from this one on have no history to skip
}

type subscription struct {
	topics []string
	ours   bool
}

func encodeSubscription(topics []string, nudge int32) []byte {
	b := appendInt32([]byte{0, 0}, len(topics))
	for _, topic := range topics {
		b = appendText(b, topic)
	}
	return appendBytes(b, appendInt32([]byte(userDataTag), nudge))
}

func decodeSubscription(data []byte) (s subscription, err error) {
	r := wire.NewReader(bytes.NewReader(data), len(data))
	r.Int16()
	for n := r.Count(2); n > 0; n-- {
		s.topics = append(s.topics, r.Text())
	}
	s.ours = bytes.HasPrefix(r.Bytes(), []byte(userDataTag))
	return s, r.Err()
}

func encodeAssignment(partitions map[string][]int, notes map[string]note) []byte {
	b := appendInt32([]byte{0, 0}, len(partitions))
	for _, topic := range slices.Sorted(maps.Keys(partitions)) {
		b = appendInt32(appendText(b, topic), len(partitions[topic]))
		for _, id := range partitions[topic] {
			b = appendInt32(b, id)
		}
	}
	if len(notes) == 0 {
		return appendBytes(b, nil)
	}
	user := appendInt32([]byte(userDataTag), len(notes))
	for topic, n := range notes {
		user = appendInt32(appendInt32(appendText(user, topic), n.partitions), n.firstNew)
	}
	return appendBytes(b, user)
}

// decodeAssignment returns no notes if another client led the group.
func decodeAssignment(data []byte) (partitions []record.Partition, notes map[string]note, err error) {
	if len(data) == 0 {
		return nil, nil, nil
	}
	r := wire.NewReader(bytes.NewReader(data), len(data))
	r.Int16()
	for topics := r.Count(6); topics > 0; topics-- {
		topic := r.Text()
		for n := r.Count(4); n > 0; n-- {
			partitions = append(partitions, record.Partition{Topic: topic, ID: r.Int32()})
		}
	}
	if user, ours := bytes.CutPrefix(r.Bytes(), []byte(userDataTag)); ours {
		r, notes = wire.NewReader(bytes.NewReader(user), len(user)), map[string]note{}
		for n := r.Count(10); n > 0; n-- {
			topic := r.Text()
			notes[topic] = note{partitions: r.Int32(), firstNew: r.Int32()}
		}
	}
	if r.Err() != nil {
		return nil, nil, fmt.Errorf("cannot read the leader's assignment: %w", r.Err())
	}
	slices.SortFunc(partitions, record.Partition.Compare)
	return slices.Compact(partitions), notes, nil
}

func appendInt32[N int | int32](b []byte, n N) []byte {
	return binary.BigEndian.AppendUint32(b, uint32(n))
}

func appendText(b []byte, s string) []byte {
	return append(binary.BigEndian.AppendUint16(b, uint16(len(s))), s...)
}

func appendBytes(b, data []byte) []byte { return append(appendInt32(b, len(data)), data...) }
