package kqbatch

import (
	"context"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/call"
	"github.com/kqbatch/kqbatch/internal/record"
)

// A Source says where a message of a call was really read, and how far that partition is
// committed. Offsets are reused after a topic is created again or a log is truncated, so
// it takes TopicID, Partition, LeaderEpoch and Offset together to identify a message.
type Source struct {
	Group, Topic string
	TopicID      [16]byte // zero on brokers before Kafka 2.8
	Partition    int
	// Every message below Committed was settled, or passed over by a seek or the start
	// position, before this batch was dispatched.
	Offset, Committed int64
	LeaderEpoch       int32    // of the leader that wrote it; -1 in the formats before Kafka 0.11
	Ordering          Ordering // of the consumer
}

// SourceOf returns the Source of m, given the context of the processor or the dead-letter
// function that has it. For a message that Redrive has restored, that is the dead-letter
// topic. It reports false for any other context, and for a message outside the batch's offsets.
func SourceOf(ctx context.Context, m kafka.Message) (Source, bool) {
	c, ok := call.From(ctx)
	if !ok {
		return Source{}, false
	}
	at, restored := m.WriterData.(letterPlace)
	if !restored {
		at = letterPlace{m.Topic, m.Partition, m.Offset}
	}
	from, epoch, ok := c.Batch.Locate(record.Partition{Topic: at.topic, ID: int32(at.partition)}, at.offset)
	if !ok {
		return Source{}, false
	}
	return Source{
		Group: c.Group, Topic: at.topic, TopicID: from.TopicID, Partition: at.partition,
		Offset: at.offset, Committed: from.Committed, LeaderEpoch: epoch, Ordering: Ordering(c.Ordering),
	}, true
}
