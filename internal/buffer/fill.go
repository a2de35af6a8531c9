package buffer

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/alarm"
	"github.com/kqbatch/kqbatch/internal/source"
)

// A fillState is how far a partition's next batch is, in lean mode.
type fillState int

const (
	parked  fillState = iota // it is neither full nor due. What the buffer has of it may be evicted
	queued                   // it waits for memory
	filling                  // it has been promised that, and is being fetched
	fetched                  // it waits to be cut
)

// A fill is a partition's part of lean mode.
type fill struct {
	lean   bool // the mode is on
	state  fillState
	sample sample
	end    int64     // how far the log could be read, when that was last heard
	dueAt  time.Time // of the next batch; zero if there is no message for one

	batches int   // that the fill has yet to give
	horizon int64 // end, when the fill began. A batch that is due does not chase what has come since
}

const (
	maxFills = 256
	// A fill of a backlog fetches several batches if they take less than this, or than an eighth of
	// the buffer. What it fetches beyond its last batch may be evicted, and must not weigh much.
	fillBytes = 8 << 20
)

// SetEnd takes word of how far a partition can be read.
func (b *Buffer) SetEnd(p *Partition, end source.End) {
	if end.Offset >= 0 && end.Offset != p.fill.end {
		p.fill.end = end.Offset
		b.markChanged(p)
	}
	if end.Failing && p.fill.state == filling && len(b.lean.queue) > 0 { // the others go first
		b.setFill(p, parked)
	}
}

// hasBatch reports whether a whole batch is admitted, whether or not its lane is free.
func (p *Partition) hasBatch() bool {
	if p.Replaying() {
		return p.Waiting() > 0 && p.rangeAdmitted() && !p.ranges[0].Finished
	}
	return p.lanes.Total().Full
}

// readable returns the end of what is known to be there to fetch.
func (p *Partition) readable() int64 { return min(p.fill.end, p.stopAt) }

func (p *Partition) due(now time.Time) bool {
	if p.Replaying() {
		return false
	}
	return !p.fill.dueAt.IsZero() && !now.Before(p.fill.dueAt) || p.fill.end >= p.stopAt
}

// until returns the offset up to which a fill of so many batches is to fetch.
func (b *Buffer) until(p *Partition, batches int) int64 {
	missing := b.missing(p, batches)
	if !p.hasBatch() && len(p.inbox) == 0 { // whatever the estimate says
		missing = max(missing, 1)
	}
	return min(p.next+missing, p.readable())
}

func (b *Buffer) setFill(p *Partition, state fillState) {
	l := &b.lean
	isP := func(other *Partition) bool { return other == p }
	switch p.fill.state {
	case state:
		return
	case queued:
		l.queue = slices.DeleteFunc(l.queue, isP)
	case filling:
		l.fills = slices.DeleteFunc(l.fills, isP)
	case parked, fetched:
	}
	p.fill.state = state
	switch state {
	case queued:
		l.queue = append(l.queue, p)
	case filling:
		l.fills = append(l.fills, p)
	case parked:
		l.partials = true
	case fetched:
	}
	b.markChanged(p)
}

// noteCut begins the wait of a partition's next batch.
func (b *Buffer) noteCut(p *Partition) {
	p.fill.dueAt = time.Time{}
	p.fill.batches--
	if p.fill.state != filling || p.fill.batches == 0 {
		b.setFill(p, parked)
	}
}

// reviewFill moves p to the state that it should be in, and reports whether that is another.
func (b *Buffer) reviewFill(now time.Time, p *Partition) (changed bool) {
	f := &p.fill
	switch {
	case p.Waiting() == 0 && len(p.inbox) == 0 && p.next >= p.readable():
		f.dueAt = time.Time{}
	case f.dueAt.IsZero():
		flushAt, _ := p.lanes.Deadline()
		f.dueAt = alarm.Earliest(flushAt, alarm.Earliest(p.since, now).Add(b.cfg.FlushInterval))
		p.since = time.Time{}
	}
	before := f.state
	b.setFill(p, b.nextFillState(now, p))
	return f.state != before
}

func (b *Buffer) nextFillState(now time.Time, p *Partition) fillState {
	f := &p.fill
	due := p.due(now)
	atHorizon := f.state == filling && due && p.next >= f.horizon
	complete := atHorizon || p.next >= p.readable()
	switch {
	case p.number == 0 || p.status.Stopped || p.status.Blocked:
		return parked
	case f.state == filling && !complete && p.next < b.until(p, f.batches): // its full batches are cut meanwhile
		return filling
	case p.hasBatch(), f.state == fetched && p.Waiting() > 0: // one that is due stays so, whatever the log gains
		return fetched
	case len(p.inbox) > 0: // the next admission will tell
		return f.state
	case complete && due && p.Waiting() > 0:
		return fetched
	case complete: // there is nothing to fetch, or less than the estimate said
		return parked
	case f.state == queued, b.ripe(now, p):
		return queued
	}
	return parked
}

// ripe reports whether p's next batch should be fetched. A stuck partition may keep its memory
// for a long time, so it gets only what leaves a quarter of the buffer free, or all of an empty one.
func (b *Buffer) ripe(now time.Time, p *Partition) bool {
	if !p.due(now) && !p.Replaying() && p.next+b.missing(p, 1) > p.readable() {
		return false
	}
	if !p.status.Stuck || b.bytes == p.bytes && p.lanes.parts == 0 {
		return true
	}
	return b.bytes+b.need(p, 1) <= b.cfg.BufferBytes/4*3
}

// need returns the memory that a fill of so many batches has yet to take.
func (b *Buffer) need(p *Partition, batches int) int {
	return b.memoryFor(p, b.until(p, batches)-p.next)
}

// batchesFor returns how many batches a fill of p is to fetch.
func (b *Buffer) batchesFor(p *Partition) int {
	e := b.estimate(p)
	there := (float64(p.readable()-p.next)/e.offsets + float64(p.Waiting())) / e.batchLen
	room := float64(min(fillBytes, b.cfg.BufferBytes/8)) / e.batchMemory()
	return max(1, int(min(there, room)))
}

// unpromised returns the memory that is neither in use nor promised to a fill.
func (b *Buffer) unpromised() int {
	free := b.cfg.BufferBytes - b.bytes
	for _, p := range b.lean.fills {
		free -= b.need(p, p.fill.batches)
	}
	return free
}

// toEvict returns the partitions that should give their partial batches back, to make room for the next fill.
func (b *Buffer) toEvict() (partitions []*Partition) {
	l := &b.lean
	if !l.partials {
		return nil
	}
	var next *Partition
	if len(l.queue) > 0 {
		next = l.queue[0]
	}
	short := b.currentTier() == fullTier || next != nil && b.need(next, b.batchesFor(next)) > b.unpromised()
	if !short {
		return nil
	}
	l.partials = false
	for _, p := range b.partitions {
		partial := p.fill.state <= queued && p.Waiting()+p.inboxed > 0
		stuck := p.fill.state == fetched && p.status.Stuck && p.lanes.parts > 0
		if p != next && p.number != 0 && (partial || stuck) {
			partitions = append(partitions, p)
		}
	}
	return partitions
}

// grantFills begins the fills that there is memory for. If none will come free, one goes ahead without.
func (b *Buffer) grantFills() {
	l := &b.lean
	if !l.on {
		return
	}
	free := b.unpromised()
	for len(l.queue) > 0 && len(l.fills) < maxFills {
		p := l.queue[0]
		batches := b.batchesFor(p)
		need := b.need(p, batches)
		if need > free && (len(l.fills) > 0 || !b.mayOverdraw()) {
			break
		}
		free -= need
		p.fill.batches = batches
		p.fill.horizon = p.readable()
		b.setFill(p, filling)
	}
	if len(l.fills) == 0 {
		return
	}
	b.markChanged(l.fills[0])
	l.overdrawn = nil
	if b.currentTier() == fullTier && b.mayOverdraw() {
		l.overdrawn = l.fills[0]
	}
}

// mayOverdraw reports whether no batch is about to free its memory, and those that are stuck leave
// some. The partition that has the most does not count, so that one cannot hold all the others.
// The buffer is thus never more than two batches over its bound, even in an outage.
func (b *Buffer) mayOverdraw() bool {
	var stuck, most int
	for _, p := range b.partitions {
		if p.runnable() && p.bytes > 0 {
			return false
		}
		if p.lanes.parts > 0 {
			stuck += p.bytes
			most = max(most, p.bytes)
		}
	}
	return stuck-most < b.cfg.BufferBytes
}

func (b *Buffer) leanCredit(p *Partition, credit *source.FetchCredit) {
	credit.Lean = true
	credit.Wanted = p.fill.state == filling && (b.tier < fullTier || p == b.lean.overdrawn)
	credit.Degraded = !credit.Wanted
	if credit.Wanted {
		credit.Until = b.until(p, p.fill.batches)
		credit.Urgent = p == b.lean.fills[0]
	}
}
