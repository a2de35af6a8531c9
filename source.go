package kqbatch

import (
	"context"
	"fmt"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/call"
	"github.com/kqbatch/kqbatch/internal/record"
)

// A Source says where a message of a call comes from, and how far that partition is
// committed. Offsets are reused after a topic is created again or a log is truncated, so
// it takes TopicID, Partition, LeaderEpoch and Offset together to identify a message.
type Source struct {
	Group, Topic string
	TopicID      [16]byte // zero on brokers before Kafka 2.8, and for a dead letter that does not say
	Partition    int
	// Every message below Committed was settled, or passed over by a seek or the start
	// position, before this batch was dispatched. It is 0 under Redrive.
	Offset, Committed int64
	// So many offsets just before and just after this one were read and had nothing to deliver:
	// transaction markers, aborted messages, and what compaction has removed. A consumer gives
	// each such offset to one message. A sink that records ranges of offsets can close them so.
	GapBefore, GapAfter int64
	// LeaderEpoch is that of the leader that wrote it. It is -1 in the formats before Kafka 0.11,
	// and for a dead letter that does not say.
	LeaderEpoch int32
	Ordering    Ordering // of the consumer

	// Under Redrive, the fields above say where the message was first read, apart from Group,
	// which stays the reader's. Letter is then the place of the dead letter itself, and FailedIn
	// the group that gave the message up, if the letter says.
	Letter   *Source
	FailedIn string
}

// SourceOf returns the Source of m, given the context of the processor or the dead-letter
// function that has it. It reports false for any other context, and for a message outside
// the batch's offsets.
func SourceOf(ctx context.Context, m kafka.Message) (Source, bool) {
	letters := lettersOf(ctx)
	if letters == nil {
		return sourceAt(ctx, placeOf(m))
	}
	l, ok := letters[placeOf(m)]
	if !ok {
		return Source{}, false
	}
	stored, ok := sourceAt(ctx, l.readAt)
	if !ok {
		return Source{}, false
	}
	return Source{
		Group: stored.Group, Topic: m.Topic, TopicID: l.TopicID, Partition: m.Partition, Offset: m.Offset,
		LeaderEpoch: l.Epoch, Ordering: stored.Ordering, Letter: &stored, FailedIn: l.Group,
	}, true
}

func sourceAt(ctx context.Context, at place) (Source, bool) {
	c, ok := call.From(ctx)
	if !ok {
		return Source{}, false
	}
	from, committed, ok := c.Batch.Locate(record.Partition{Topic: at.topic, ID: int32(at.partition)}, at.offset)
	if !ok {
		return Source{}, false
	}
	return Source{
		Group: c.Group, Topic: at.topic, TopicID: from.TopicID, Partition: at.partition,
		Offset: at.offset, Committed: committed, LeaderEpoch: from.Epoch, Ordering: Ordering(c.Ordering),
		GapBefore: at.offset - from.Cover.From, GapAfter: from.Cover.To - at.offset - 1,
	}, true
}

// A place names a message within one call.
type place struct {
	topic     string
	partition int
	offset    int64
}

func placeOf(m kafka.Message) place { return place{m.Topic, m.Partition, m.Offset} }

func (p place) String() string { return fmt.Sprintf("%s/%d offset %d", p.topic, p.partition, p.offset) }
