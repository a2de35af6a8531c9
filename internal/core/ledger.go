package core

import (
	"math/bits"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/source"
	"github.com/kqbatch/kqbatch/internal/spans"
	"github.com/kqbatch/kqbatch/ordered"
)

// The ledger decides what is committed, and when.
//
// Why no commit passes an unsettled message:
//
//  1. An offset is below a lease's frontier only if its message is in a
//     dispatched batch, or there is no message to deliver (enter, skip).
//  2. A batch's checkpoint is the frontiers at its dispatch (enter).
//  3. The queue releases a checkpoint only when the tickets of that batch and of
//     all earlier ones are finished.
//  4. A ticket is finished only when each message of its batch is settled, or is
//     a hold on its lease (setAside, the only caller of Finish).
//  5. A hold is removed only when its message is settled (settle).
//  6. A commit has min(released, the lowest hold) (reckon), of live leases only.
//
// One commit is in flight at a time, so commits do not overtake each other.
type ledger struct {
	queue        *ordered.Queue[*lease]
	dispatches   uint64
	lastFinished uint64 // the highest number of a batch whose ticket is finished

	window [][]claim // batches whose messages the committed offsets have not all passed
	dirty  []*lease

	inFlight []commitEntry
	lastSent time.Time
	// A commit whose outcome is unknown may land and set an offset back, so the
	// offsets that it had are sent again from time to time.
	reassertAt time.Time
	renewAt    time.Time
	// metadataLimit is lowered when the broker refuses metadata for its length.
	metadataLimit int
}

const (
	tick           = time.Second // between commits in default mode
	commitRetry    = 200 * time.Millisecond
	reassertPeriod = time.Second
	unsurePeriod   = time.Minute
	// Under KIP-848 a commit expires by its own age, and a broker can be set to one minute.
	// None grows older than twice renewPeriod.
	renewPeriod = 10 * time.Second
)

type position = ordered.Position[*lease]

// A claim is the offset to which a lease must be committed to give up a slot of the window.
type claim = position

type commitEntry struct {
	lease  *lease
	offset int64
	pins   bool
	renews bool // and does nothing else
	length int  // of its metadata
}

// enter gives a new batch its ticket and its slot of the window.
func (c *Core) enter(b *Batch) {
	for _, r := range b.runs {
		r.block.lease.cover(r.cover())
	}
	both := make([]position, 2*len(b.parts))
	checkpoint := both[:len(b.parts):len(b.parts)]
	claims := both[len(b.parts):]
	for i, p := range b.parts {
		l := p.lease
		last := b.Extents[i].Last
		checkpoint[i] = position{Partition: l, Offset: l.frontier}
		claims[i] = claim{Partition: l, Offset: last + 1}
		l.top = max(l.top, last+1)
		l.slots++
	}
	c.dispatches++
	b.number, b.ticket, c.window = c.dispatches, c.queue.Dispatch(checkpoint...), append(c.window, claims)
}

// skip enters a stretch of the log that has nothing to deliver.
func (c *Core) skip(r Run) {
	l := r.block.lease
	if l.finished != nil && !r.block.Reset {
		l.finished.settled.Add(r.cover())
	}
	before := l.frontier
	l.cover(r.cover())
	if l.frontier > before {
		c.queue.Skip(position{Partition: l, Offset: l.frontier})
	}
}

// setAside takes b out of the way of later batches: its unsettled messages
// become holds, and then its ticket is finished. A settled batch leaves no hold.
func (c *Core) setAside(b *Batch) {
	if b.ticket == nil {
		return
	}
	for r := range b.unsettled {
		r.block.lease.holds.Add(r.cover())
	}
	c.queue.Finish(b.ticket)
	b.ticket = nil
	c.lastFinished = max(c.lastFinished, b.number)
}

// settle enters messages of b that are processed or given up on.
func (c *Core) settle(b *Batch, runs []Run) {
	for _, r := range runs {
		c.detach(b, r)
		c.totals.Messages += int64(r.Len())
		l := r.block.lease
		if l.ended {
			continue
		}
		if b.ticket == nil {
			l.holds.RemoveAll(spans.Set{r.cover()})
			c.reckon(l)
		}
		if l.finished != nil {
			l.finished.settled.Add(r.cover())
			c.touch(l)
		}
	}
}

// reckon works out how far l may be committed.
func (c *Core) reckon(l *lease) {
	due := l.released
	if len(l.holds) > 0 {
		due = min(due, l.holds[0].From)
	}
	if due != l.due {
		l.due = due
		c.touch(l)
	}
}

// absorb clears the head of the queue if it is in the way, and takes what the
// queue has released.
func (c *Core) absorb() {
	if crowded := 2*len(c.window) >= c.cfg.Window; !c.cfg.Clamped && (crowded || c.drain.begun) {
		for _, b := range c.batches {
			if b.number > c.lastFinished && !c.drain.begun {
				break // it holds nothing back
			}
			c.setAside(b)
		}
	}
	if c.cfg.Clamped && c.drain.begun {
		for _, b := range c.batches {
			if !b.leaving() && slices.ContainsFunc(b.parts, func(p part) bool { return p.lease.leaving }) {
				c.setAside(b) // the drain does not wait for the rest of it, so its settled part must be committed alone
			}
		}
	}
	if c.queue.Ready() {
		for l, offset := range c.queue.Take() { // the order does not show: a commit is sorted
			l.released = offset
			c.reckon(l)
		}
	}
}

// touch lists l for the next commit.
func (c *Core) touch(l *lease) {
	l.changed = true
	c.list(l)
}

// renew lists the leases that have had no commit since the last time.
func (c *Core) renew(now time.Time) {
	c.renewAt = now.Add(renewPeriod)
	for _, l := range c.leases {
		if !l.recent && !l.sending {
			c.list(l)
		}
		l.recent = false
	}
}

func (c *Core) list(l *lease) {
	if !l.dirty {
		l.dirty = true
		c.dirty = append(c.dirty, l)
	}
}

// pin has l committed before any more of it is admitted.
func (c *Core) pin(l *lease) {
	l.pinning = true
	c.touch(l)
}

// quiet reports whether all that can be committed of l has been.
func (l *lease) quiet() bool { return !l.dirty && !l.sending }

// doubt starts the period in which a commit of l may land late.
func (c *Core) doubt(now time.Time, l *lease) {
	l.unsureUntil = now.Add(unsurePeriod)
	c.reassertAt = earliest(c.reassertAt, now.Add(reassertPeriod))
}

// reassert lists every lease that has a commit in doubt.
func (c *Core) reassert(now time.Time) {
	c.reassertAt = time.Time{}
	for _, l := range c.leases {
		if now.Before(l.unsureUntil) {
			c.reassertAt = now.Add(reassertPeriod)
			c.touch(l)
		}
	}
}

// commit sends the next commit if one is due. Whatever is settled while it is in
// flight goes into the one after. Each offset and its metadata are one snapshot.
func (c *Core) commit(now time.Time) {
	if c.inFlight != nil {
		return
	}
	if !c.reassertAt.IsZero() && c.due(now, c.reassertAt) {
		c.reassert(now)
	}
	if !now.Before(c.renewAt) {
		c.renew(now)
	}
	if len(c.leases) > 0 {
		c.wakeAt(c.renewAt)
	}
	c.dirty = slices.DeleteFunc(c.dirty, func(l *lease) bool { return l.ended })
	gap := c.cfg.CommitInterval
	pinning := slices.ContainsFunc(c.dirty, func(l *lease) bool { return l.pinning })
	switch {
	case c.drain.begun, c.atEnds(), c.trial.lease != nil, pinning && (c.cfg.CrashLimit > 0 || len(c.seeks) > 0):
		gap = 0
	case !c.cfg.Eager && 2*len(c.window) < c.cfg.Window && !pinning:
		gap = max(gap, tick)
	}
	if len(c.dirty) == 0 || !c.due(now, c.lastSent.Add(gap)) {
		return
	}
	slices.SortFunc(c.dirty, byPartition)
	expired := !c.drain.deadline.IsZero() && !now.Before(c.drain.deadline) // its commit would race its release
	c.dirty = slices.DeleteFunc(c.dirty, func(l *lease) bool {
		if expired && l.leaving || !c.due(now, l.notBefore) {
			return false
		}
		l.epochs.Forget(l.due)
		metadata := resume.Shrink(l.id.Topic, l.id.ID, c.will(l)+l.finished.encode(l.id, l.due, l.epochs), c.metadataLimit)
		c.inFlight = append(c.inFlight, commitEntry{lease: l, offset: l.due, pins: l.pinning, renews: !l.changed, length: len(metadata)})
		c.ready.Commit = append(c.ready.Commit, source.Position{
			Partition: l.id, TopicID: l.topicID, Offset: l.due, Epoch: l.epochs.Before(l.due), Metadata: metadata,
		})
		c.ready.CommitHasNews = c.ready.CommitHasNews || l.changed
		l.dirty = false
		l.changed = false
		l.sending = true
		c.lastSent = now
		return true
	})
}

// Committed takes the result for each position of the commit in flight.
func (c *Core) Committed(now time.Time, results []source.CommitResult) {
	stored := false
	reasserted := false
	for i, e := range c.inFlight {
		l := e.lease
		err := results[i].Err
		if l.ended {
			continue
		}
		l.sending = false
		if results[i].TooLarge {
			c.lowerMetadataLimit(e.length)
			c.touch(l)
			continue
		}
		if e.renews && err != nil { // nothing waits for it, but it may land after the next commit
			l.renewalLost = now
			continue
		}
		if !e.renews && now.Sub(l.renewalLost) < unsurePeriod {
			l.renewalLost = time.Time{}
			c.doubt(now, l)
		}
		if (err == nil) != (l.commitFault.Err == nil) {
			c.stir(l)
		}
		l.commitFault.Observe(now, err)
		reasserted = reasserted || now.Before(l.unsureUntil)
		if err == nil {
			l.committed = e.offset
			l.pinning = l.pinning && !e.pins
			l.recent = true
			stored = stored || !e.renews
			continue
		}
		l.notBefore = now.Add(commitRetry)
		l.forsaken = l.leaving && results[i].Refused
		c.touch(l)
		c.doubt(now, l)
	}
	// A drain counts from the last answer, so that slow commits still let it end.
	if c.drain.begun && reasserted {
		c.reassertAt = now.Add(reassertPeriod)
	}
	c.inFlight = nil
	c.totals.Commits += int64(count(stored))
	c.freeSlots()
}

// lowerMetadataLimit goes to the next power of two below a length that the broker has refused.
func (c *Core) lowerMetadataLimit(refused int) {
	if limit := 1 << bits.Len(uint(refused-1)) >> 1; limit < c.metadataLimit {
		c.metadataLimit = limit
		c.notify(MetadataLimited{limit})
	}
}

func (c *Core) freeSlots() {
	kept := c.window[:0]
	for _, claims := range c.window {
		claims = slices.DeleteFunc(claims, func(cl claim) bool {
			passed := cl.Partition.committed >= cl.Offset || cl.Partition.ended
			cl.Partition.slots -= count(passed)
			return passed
		})
		if len(claims) > 0 {
			kept = append(kept, claims)
		}
	}
	clear(c.window[len(kept):])
	c.window = kept
}
