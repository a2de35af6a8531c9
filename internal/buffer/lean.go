package buffer

import (
	"slices"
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
	crowdedAt time.Time // when the mode was last needed; it ends two flush intervals later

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

// Oversized returns what a batch that is being fetched is likely to take, if that is more than the whole buffer.
func (b *Buffer) Oversized() (bytes int, oversized bool) {
	if len(b.lean.fills) == 0 {
		return 0, false
	}
	p := b.lean.fills[0]
	bytes = b.memoryFor(p, b.until(p, 1)-p.next+int64(p.Waiting()))
	return bytes, bytes > b.cfg.BufferBytes
}

// Deadline returns when Admit has more to do, or zero.
func (b *Buffer) Deadline() time.Time { return b.lean.nextTick }

// reviewFills moves the partitions on that have changed, and at each tick all of them.
func (b *Buffer) reviewFills(now time.Time, done *Admission) {
	l := &b.lean
	if !l.on && !b.sawLarge && b.currentTier() < stuckTier {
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

// chooseMode begins or ends lean mode. Ranges keep it on from the first sign of a shortage, which
// may be of the room for large blocks.
func (b *Buffer) chooseMode(now time.Time, done *Admission) {
	l := &b.lean
	if b.clogged() || l.on && b.crowded() {
		l.crowdedAt = now
	}
	lately := now.Sub(l.crowdedAt) < 2*b.cfg.FlushInterval
	b.setMode(lately && b.hasLargeBatches() || slices.ContainsFunc(b.partitions, (*Partition).Replaying), done)
}

// clogged reports whether the buffer is full, and less than half of it is batches that can run.
func (b *Buffer) clogged() bool {
	runnable := 0
	for _, p := range b.partitions {
		if p.runnable() {
			runnable += p.bytes
		}
	}
	return b.currentTier() >= b.ceiling(false, false) && runnable < b.cfg.BufferBytes/2
}

// crowded reports whether the partitions' next batches would fill half of the buffer, if they were all here.
func (b *Buffer) crowded() bool {
	bytes := 0
	for _, p := range b.partitions {
		batch := b.estimate(p)
		unread := min(p.readable()-p.next, int64(batch.batchLen*batch.offsets))
		bytes += b.memoryFor(p, unread+int64(p.Waiting()))
		if bytes >= b.cfg.BufferBytes/2 {
			return true
		}
	}
	return false
}

// runnable reports whether p's memory is of batches that will soon free it.
func (p *Partition) runnable() bool {
	return !p.status.Stuck && (p.lanes.parts > 0 || p.hasBatch() || p.fill.state == fetched)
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
