package kqbatch

import (
	"context"
	"time"

	"github.com/kqbatch/kqbatch/internal/call"
)

// BatchInfo describes a batch of a Repeatable consumer. All but Repeat is the same on every retry and replay.
type BatchInfo struct {
	// ID is at most 64 of a-z, 0-9 and "-". No other batch has it, in any partition or group. After
	// a seek backwards or a reset of the offsets, the same messages come under new ids.
	ID        string
	Topic     string
	Partition int
	// The batch has the messages of the offsets [From, To). A repeat may have fewer: those that
	// were given up on, passed by a seek, or deleted from the log are left out.
	From, To int64
	// Time is when the batch was cut, in UTC and to the millisecond.
	Time time.Time
	// Repeat says that a call may have had this id before. The sink must check the id in any case:
	// a process that was frozen can make the first call after another has finished the batch.
	Repeat bool
}

// BatchOf returns the batch of a processor, a hook or a dead-letter function, given its context.
// It reports false unless the consumer is Repeatable.
func BatchOf(ctx context.Context) (BatchInfo, bool) {
	c, ok := call.From(ctx)
	if !ok || c.Batch.Range == nil {
		return BatchInfo{}, false
	}
	r := c.Batch.Range
	partition := c.Batch.Extents[0].Partition
	return BatchInfo{
		ID: r.ID, Topic: partition.Topic, Partition: int(partition.ID), From: r.From, To: r.To, Time: r.Time,
		Repeat: r.Inherited || c.Calls() > 1,
	}, true
}

func isRepeatable(ctx context.Context) bool {
	_, ok := BatchOf(ctx)
	return ok
}
