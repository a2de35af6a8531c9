package resume

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/spans"
)

var errTruncated = errors.New("the log has been truncated")

// maxSpans is more than fit in MaxLen: each takes two bits at least.
const maxSpans = 3 * MaxLen

// Finished is the policy of SkipFinished for one partition. A wrong skip is data loss, so every
// doubt ends in a replay.
//
// An offset alone does not identify a record, because a truncated log reuses offsets. An offset and
// a leader epoch do. So a payload names one epoch, and only records of that epoch are skipped.
//
// Spans are only ever left out from some offset upwards. Under an Ordering, that never replays a
// message while it skips a later one of the same lane.
type Finished struct {
	id      record.Partition
	order   Order
	settled spans.Set // here, or inherited and since seen in the log

	inherited      spans.Set
	inheritedEpoch int32
}

// NewFinished returns a partition of which nothing is finished.
func NewFinished(id record.Partition, order Order) *Finished { return &Finished{id: id, order: order} }

// Inherit takes over the spans that were stored with a committed offset, and returns them, or says
// why it does not. logEnd is -1 if it is not known. The caller must not keep or change the result.
func (f *Finished) Inherit(metadata string, committed, logEnd int64) (spans.Set, error) {
	payload, err := Decode(f.id.Topic, f.id.ID, metadata)
	switch {
	case err != nil:
		return nil, err
	case payload.Base != committed:
		return nil, fmt.Errorf("it was written for offset %d", payload.Base)
	case payload.Order < f.order:
		return nil, errors.New("it was written under a weaker Ordering")
	case logEnd < 0:
		return nil, errors.New("the end of the log could not be checked")
	case payload.Settled[len(payload.Settled)-1].To > logEnd:
		return nil, errTruncated
	}
	f.inherited = payload.Settled
	f.inheritedEpoch = payload.LeaderEpoch
	return f.inherited, nil
}

// Check must be given every block, in order. If the block puts the inherited spans in doubt, it
// drops them and says why.
func (f *Finished) Check(b *record.Block) (err error) {
	if len(f.inherited) == 0 {
		return nil
	}
	first := f.inherited[0].From
	end := f.inherited[len(f.inherited)-1].To
	switch {
	case b.Span.From >= end:
	case b.Reset:
		err = errors.New("the position was out of range")
	case b.HighWaterMark < end, b.Span.To > first && b.LeaderEpoch != f.inheritedEpoch:
		err = errTruncated
	}
	if err != nil {
		f.inherited = nil
	}
	return err
}

// Add notes offsets that are settled, or have no message.
func (f *Finished) Add(settled spans.Set) { f.settled.AddAll(settled) }

// Rewind prepares for blocks that come again from an offset on.
func (f *Finished) Rewind(offset int64) { f.settled.Clip(spans.Span{To: offset}) }

// Empty reports whether a commit would list nothing.
func (f *Finished) Empty() bool { return len(f.inherited) == 0 && len(f.settled) == 0 }

// Encode returns the section for a commit of base, in room bytes at most. base must not fall from
// one call to the next.
func (f *Finished) Encode(base int64, epochs record.Epochs, room int) string {
	above := spans.Span{From: base, To: math.MaxInt64}
	f.settled.Clip(above)
	f.inherited.Clip(above)

	payload := Payload{Base: base, Order: f.order, LeaderEpoch: f.inheritedEpoch}
	if len(f.settled) > 0 {
		payload.LeaderEpoch, above.To = epochs.At(f.settled[0].From)
	}
	listed := f.settled
	if len(listed) > maxSpans {
		listed = listed[:maxSpans]
		above.To = min(above.To, listed[maxSpans-1].To)
	}
	payload.Settled = slices.Clone(listed)
	if payload.LeaderEpoch == f.inheritedEpoch {
		payload.Settled.AddAll(f.inherited)
	}
	payload.Settled.Clip(above)
	return encode(f.id.Topic, f.id.ID, payload, room)
}
