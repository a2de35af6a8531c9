package buffer

import (
	"time"

	"github.com/kqbatch/kqbatch/internal/alarm"
)

// Lean mode keeps large batches of one partition whole when memory is short.
//
// Normally every partition gathers its next batch in the buffer, and a buffer that is full of partial
// batches sends them short. In lean mode a partial batch waits in Kafka instead. The log's end says
// when it is full or due, and only then is it given memory and fetched: that is a fill (fill.go).
// So BufferBytes limits how many batches there are at once, and not how large they are. The ranges of
// an earlier owner cannot go short at all, so they are fetched in the same way whatever their size.
//
// This file says when the mode begins and ends.
type lean struct {
	on        bool
	sample    sample    // of all partitions
	nextTick  time.Time // when every partition is looked at again; zero if nothing needs that
	crowdedAt time.Time // when the partial batches would last have filled half of the buffer

	queue     []*Partition // that wait for memory, the next first
	fills     []*Partition // that are being fetched, the oldest first
	overdrawn *Partition   // the one that is fetched although the buffer is full
	partials  bool         // a partition that is not being fetched may have a partial batch here
}

const (
	// A batch is large from largeBatch bytes, or from one part in largeShare of BufferBytes. Smaller
	// ones go short when the buffer is full, because a fetch for each would cost more than that.
	largeBatch = 1 << 20
	largeShare = 64

	minTick = 10 * time.Millisecond
	maxTick = 250 * time.Millisecond
)

func (b *Buffer) hasLargeBatches() bool {
	if !b.cfg.PerPartition || b.lean.sample.messages == 0 {
		return false
	}
	return b.estimateOf(b.lean.sample).batchMemory() >= float64(min(largeBatch, b.cfg.BufferBytes/largeShare))
}

// Oversized reports whether lean mode has let a part grow beyond the whole buffer.
func (b *Buffer) Oversized(part *Part) bool {
	return b.lean.on && b.estimate(part.partition).memory*float64(part.left) > float64(b.cfg.BufferBytes)
}

// Deadline returns when Admit has more to do, or zero.
func (b *Buffer) Deadline() time.Time { return b.lean.nextTick }

// reviewFills moves the partitions on that have changed, and at each tick all of them.
func (b *Buffer) reviewFills(now time.Time, done *Admission) {
	l := &b.lean
	if !l.on && !b.sawLarge && b.currentTier() < b.ceiling(true, false) {
		l.nextTick = time.Time{}
		return
	}
	partitions := b.changed
	if !now.Before(l.nextTick) {
		l.nextTick = now.Add(min(max(b.cfg.FlushInterval/4, minTick), maxTick))
		l.partials = true
		partitions = b.partitions
		b.chooseMode(now, done)
	}
	if !l.on {
		return
	}
	for _, p := range partitions {
		if !p.closed && b.reviewFill(now, p) {
			done.Partitions = append(done.Partitions, p)
		}
	}
}

// chooseMode begins lean mode when less than half of a full buffer is batches that can run. It
// ends the mode when the partial batches would have fitted in half of it, for two flush intervals.
// Ranges keep the mode on from the first sign of a shortage, which may be of the room for large blocks.
func (b *Buffer) chooseMode(now time.Time, done *Admission) {
	var runnable, partial int
	replaying := false
	for _, p := range b.partitions {
		replaying = replaying || p.Replaying()
		if p.runnable() {
			runnable += p.bytes
		}
		batch := b.estimate(p)
		unread := min(p.readable()-p.next, int64(batch.batchLen*batch.offsets))
		partial += b.memoryFor(p, unread+int64(p.Waiting()))
		partial = min(partial, b.cfg.BufferBytes)
	}
	half := b.cfg.BufferBytes / 2
	full := b.currentTier() >= b.ceiling(false, false)
	on := full && runnable < half
	if partial >= half || !b.lean.on {
		b.lean.crowdedAt = now
	}
	if b.lean.on {
		on = now.Sub(b.lean.crowdedAt) < 2*b.cfg.FlushInterval
	}
	b.setMode(on && b.hasLargeBatches() || replaying, done)
}

// runnable reports whether p's memory is of batches that will soon free it.
func (p *Partition) runnable() bool {
	return !p.status.Degraded && (p.lanes.parts > 0 || p.hasBatch() || p.fill.state == fetched)
}

func (b *Buffer) setMode(on bool, done *Admission) {
	if on == b.lean.on {
		return
	}
	b.lean = lean{on: on, sample: b.lean.sample, nextTick: b.lean.nextTick, crowdedAt: b.lean.crowdedAt, partials: true}
	for _, p := range b.partitions {
		if !p.fill.dueAt.IsZero() && p.Waiting() == 0 { // its wait goes on
			p.since = alarm.Earliest(p.since, p.fill.dueAt.Add(-b.cfg.FlushInterval))
		}
		p.fill = fill{lean: on, end: p.fill.end, sample: p.fill.sample}
		b.markChanged(p)
		done.Partitions = append(done.Partitions, p)
	}
}
