package core

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/source"
	"github.com/kqbatch/kqbatch/internal/spans"
)

var errTruncated = errors.New("the log has been truncated")

// finished is a partition's SkipFinished state. A wrong skip is data loss, so
// every doubt ends in a replay.
//
// An offset alone does not identify a record: a truncated log reuses offsets.
// An offset and a leader epoch do, so a payload names one epoch, and only
// records of that epoch are skipped.
//
// Spans are only ever left out from some offset upwards. Under an Ordering,
// that never replays a message while it skips a later one of the same lane.
type finished struct {
	order   resume.Order
	settled spans.Set // here, or inherited and since confirmed

	inherited      spans.Set
	inheritedEpoch int32
}

// inherit takes over the spans stored with pos, or says why it does not.
func (f *finished) inherit(pos source.Start) error {
	payload, err := resume.Decode(pos.Partition.Topic, pos.Partition.ID, pos.Metadata)
	switch {
	case err != nil:
		return err
	case payload.Base != pos.Offset:
		return fmt.Errorf("it was written for offset %d", payload.Base)
	case payload.Order < f.order:
		return errors.New("it was written under a weaker Ordering")
	case pos.LogEnd < 0:
		return errors.New("the end of the log could not be checked")
	case payload.Settled[len(payload.Settled)-1].To > pos.LogEnd:
		return errTruncated
	}
	f.inherited = payload.Settled
	f.inheritedEpoch = payload.LeaderEpoch
	return nil
}

// see must be given every block, in order. If the block puts the inherited spans
// in doubt, it drops them and says why.
func (f *finished) see(b *record.Block) (err error) {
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

// rewind prepares for blocks that come again from offset on.
func (f *finished) rewind(offset int64) {
	if f != nil {
		f.settled.Clip(spans.Span{To: offset})
	}
}

// split returns the start of r whose records are all inherited, or all not.
func (f *finished) split(r Run) (start Run, inherited bool) {
	if f == nil || len(f.inherited) == 0 || r.from == r.to {
		return r, false
	}
	inherited = f.inherited.Contains(r.block.Offset(r.from))
	to := r.from + 1
	for to < r.to && f.inherited.Contains(r.block.Offset(to)) == inherited {
		to++
	}
	return Run{r.block, r.from, to}, inherited
}

// encode returns the metadata for a commit of base, which never falls.
func (f *finished) encode(id record.Partition, base int64, epochs record.Epochs) string {
	if f == nil {
		return ""
	}
	above := spans.Span{From: base, To: math.MaxInt64}
	f.settled.Clip(above)
	f.inherited.Clip(above)

	payload := resume.Payload{Base: base, Order: f.order, LeaderEpoch: f.inheritedEpoch, Settled: slices.Clone(f.settled)}
	if len(f.settled) > 0 {
		payload.LeaderEpoch, above.To = epochs.At(f.settled[0].From)
	}
	if payload.LeaderEpoch == f.inheritedEpoch {
		for _, span := range f.inherited {
			payload.Settled.Add(span)
		}
	}
	payload.Settled.Clip(above)
	return resume.Encode(id.Topic, id.ID, payload)
}
