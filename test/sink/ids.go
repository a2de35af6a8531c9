package sink

import (
	"context"
	"fmt"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/check"
)

// identify returns the id of a call, or "" if the sink is to write without one. fresh says that
// nothing can have been written under it.
func (s *Sink) identify(ctx context.Context, refs []check.Ref) (id string, fresh bool) {
	if s.OffsetIDs {
		return fmt.Sprint(refs[0].ID, "-", refs[0].Offset, "-", refs[len(refs)-1].Offset), false
	}
	info, ok := kqbatch.BatchOf(ctx)
	if !ok {
		return "", false
	}
	partition := check.Partition{Topic: info.Topic, ID: int32(info.Partition)}
	s.Recorder.Identified(check.Batch{ID: info.ID, Partition: partition, From: info.From, To: info.To, Time: info.Time, Repeat: info.Repeat}, refs)
	if !info.Repeat {
		s.unwritten.Store(info.ID, true)
	}
	_, fresh = s.unwritten.Load(info.ID)
	return info.ID, fresh
}

// insert writes all of a call under its id, or names the messages that fail and writes none.
func (s *Sink) insert(ctx context.Context, id string, msgs []kafka.Message, failure func(i int) error) error {
	var failures kqbatch.BatchError
	var rest []kafka.Message
	for i, m := range msgs {
		err := failure(i)
		failures.Add(m, err)
		if err == nil {
			rest = append(rest, m)
		}
	}
	if failures.Err() == nil || s.OffsetIDs && len(rest) > 0 { // without Repeatable, what is not named counts as written
		s.unwritten.Delete(id)
		s.Recorder.Inserted(id, check.Refs(rest...), CutShort(ctx))
	}
	return failures.Err()
}
