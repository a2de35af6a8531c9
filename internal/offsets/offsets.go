// Package offsets decides how far each partition may be committed: its watermark.
//
// The tracker owns every offset from Dispatch on, and only Ack takes one away from it. So a
// caller that forgets a call stalls a partition, and cannot lose a message.
//
// Why a watermark never passes an offset that was neither acknowledged nor skipped:
//
//  1. A partition's nextToDispatch moves only over offsets that were dispatched or skipped (cover).
//  2. A batch enters the ordered queue with a checkpoint, the nextToDispatch of its partitions. So
//     every offset below that checkpoint is in this batch or an earlier one, or was skipped.
//  3. The queue releases a checkpoint only when that batch and all earlier ones have left it.
//  4. A batch leaves the queue when Ack has had all of its offsets, or in SetAside, which first
//     lists the unacknowledged ones with their partitions.
//  5. The watermark is the released checkpoint, or the lowest listed offset if that is lower.
//
// It never falls either: a batch that is still in the queue has no offset below a released checkpoint.
package offsets

import (
	"fmt"
	"math"
	"slices"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/spans"
	"github.com/kqbatch/kqbatch/ordered"
)

// A Tracker follows the batches of one worker. It is not safe for concurrent use.
type Tracker struct {
	queue      *ordered.Queue[*Partition]
	moved      []*Partition
	dispatches uint64
	lastLeft   uint64 // the highest number of a batch that has left the queue
}

// New returns a tracker that has no partition.
func New() *Tracker { return &Tracker{queue: ordered.New[*Partition]()} }

// A Partition is one log, read from one position on. After a seek or a rebalance, open another.
type Partition struct {
	id             record.Partition
	nextToDispatch int64     // the lowest offset that is neither dispatched nor skipped
	ahead          spans.Set // the offsets above that which are; key lanes dispatch out of order
	released       int64     // the last checkpoint that the queue has released
	aside          []*Range  // the unacknowledged offsets of batches that have left the queue
}

// Open starts to track a partition at its committed offset.
func (t *Tracker) Open(id record.Partition, offset int64) *Partition {
	return &Partition{id: id, nextToDispatch: offset, released: offset}
}

// ID returns the partition's name.
func (p *Partition) ID() record.Partition { return p.id }

// NextToDispatch returns the lowest offset that is neither dispatched nor skipped.
func (p *Partition) NextToDispatch() int64 { return p.nextToDispatch }

// Ahead returns how many offsets above that are.
func (p *Partition) Ahead() int64 { return p.ahead.Len() }

// Watermark returns the offset that may be committed.
func (p *Partition) Watermark() int64 {
	watermark := p.released
	for _, r := range p.aside {
		watermark = min(watermark, r.Offsets[0].From)
	}
	return watermark
}

// cover notes that offsets are dispatched or skipped, and returns the partition's checkpoint.
func (p *Partition) cover(offsets spans.Set) ordered.Position[*Partition] {
	p.ahead.AddAll(offsets)
	p.nextToDispatch = p.ahead.Next(p.nextToDispatch)
	p.ahead.Clip(spans.Span{From: p.nextToDispatch, To: math.MaxInt64})
	return ordered.Position[*Partition]{Partition: p, Offset: p.nextToDispatch}
}

// A Range is some offsets of one partition. It is never empty when it is dispatched.
type Range struct {
	Partition *Partition
	Offsets   spans.Set
}

// A Batch is offsets that were dispatched together.
type Batch struct {
	number  uint64
	ticket  *ordered.Ticket[*Partition] // nil once the batch has left the queue
	unacked []Range
	open    int // how many of those ranges are not empty
}

// Unacked returns what is left of the batch's range at an index. The caller must not keep or change it.
func (b *Batch) Unacked(index int) spans.Set { return b.unacked[index].Offsets }

// Dispatch takes over the ranges of a new batch, one for each of its partitions. It panics if
// an offset has been dispatched or skipped before, because a checkpoint may have passed that one.
func (t *Tracker) Dispatch(ranges []Range) *Batch {
	checkpoint := make([]ordered.Position[*Partition], len(ranges))
	for i, r := range ranges {
		p := r.Partition
		if r.Offsets[0].From < p.nextToDispatch || slices.ContainsFunc(r.Offsets, p.ahead.Overlaps) {
			panic(fmt.Sprintf("kqbatch: offsets %v of %v are dispatched twice", r.Offsets, p.id))
		}
		checkpoint[i] = p.cover(r.Offsets)
	}
	t.dispatches++
	return &Batch{number: t.dispatches, ticket: t.queue.Dispatch(checkpoint...), unacked: ranges, open: len(ranges)}
}

// Ack says that offsets of the batch's range at an index are settled. It ignores any other offset.
func (t *Tracker) Ack(b *Batch, index int, settled spans.Set) {
	r := &b.unacked[index]
	if len(r.Offsets) == 0 {
		return
	}
	r.Offsets.RemoveAll(settled)
	if len(r.Offsets) > 0 {
		return
	}
	r.Partition.aside = slices.DeleteFunc(r.Partition.aside, func(other *Range) bool { return other == r })
	b.open--
	if b.open == 0 && b.ticket != nil {
		t.leaveQueue(b)
	}
}

// SetAside takes a batch out of the way of later ones. From then on, its unacknowledged offsets
// hold back only their own partitions. A second call does nothing.
func (t *Tracker) SetAside(b *Batch) {
	if b.ticket == nil {
		return
	}
	for i := range b.unacked {
		if r := &b.unacked[i]; len(r.Offsets) > 0 {
			r.Partition.aside = append(r.Partition.aside, r)
		}
	}
	t.leaveQueue(b)
}

func (t *Tracker) leaveQueue(b *Batch) {
	t.queue.Finish(b.ticket)
	b.ticket = nil
	t.lastLeft = max(t.lastLeft, b.number)
}

// Overtaken reports whether a batch that was dispatched after b has left the queue.
func (t *Tracker) Overtaken(b *Batch) bool { return b.number <= t.lastLeft }

// Skip says that a stretch of the log has nothing to deliver.
func (t *Tracker) Skip(p *Partition, span spans.Span) {
	before := p.nextToDispatch
	checkpoint := p.cover(spans.Set{span})
	if checkpoint.Offset > before {
		t.queue.Skip(checkpoint)
	}
}

// Rewind forgets what was skipped from an offset on, because that will be fetched again. Nothing
// from there on may have been dispatched.
func (t *Tracker) Rewind(p *Partition, offset int64) { p.ahead.Clip(spans.Span{To: offset}) }

// CollectReleased applies the checkpoints that the queue has released. It returns the partition of
// each, until the next call. Any other watermark moves only in an Ack for its partition.
func (t *Tracker) CollectReleased() []*Partition {
	t.moved = t.moved[:0]
	for _, checkpoint := range t.queue.Take() {
		checkpoint.Partition.released = checkpoint.Offset
		t.moved = append(t.moved, checkpoint.Partition)
	}
	return t.moved
}
