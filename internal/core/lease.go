package core

import (
	"math"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/accumulator"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/source"
	"github.com/kqbatch/kqbatch/internal/spans"
)

// A lease is one ownership of one partition's log. A revocation, a loss and a
// reset all end it, and it is never reused: what comes back for an ended lease
// frees its processor and its lanes, and does nothing else.
//
// committed ≤ due = min(released, the lowest hold) ≤ frontier.
type lease struct {
	id                 record.Partition
	topicID            record.TopicID
	epochs             record.Epochs // from due on
	lanes              *lanes
	leaving            bool // it is being drained
	ended              bool
	suspended, seeking bool // see operate.go

	// What has been fetched (intake.go).
	demand    source.FetchCredit // as last asked
	stream    uint64             // blocks of any other are stale
	next      int64              // the end of what has been received
	gap       spans.Span         // the latest blocks in a row that had no message
	lagging   bool               // the log had more than that
	stopAt    int64              // nothing from here on is delivered
	overran   bool               // the log has been seen to go on past stopAt
	expiredTo int64              // what retention has deleted below this is counted, even if it is fetched again
	inbox     []*block           // received, and not wholly admitted
	inboxed   int                // messages in it
	bytes     int
	shed      bool  // in its present trouble
	large     bool  // its last block with messages was,
	lastBlock int64 // and began here

	// What is running (dispatch.go).
	pool      *pool
	listed    bool // in Core.queued
	stirred   bool
	rival     bool   // it has work, here or at the broker
	served    uint64 // the last step that it was given
	active    int    // batches with unsettled messages of it
	running   int    // of those, the ones that have a processor
	troubles  int    // of those, the ones that have failed
	reach     int    // one more than the calls that it had running at its last success
	failing   bool   // a first call has failed for all of its messages, and none has succeeded since
	announced bool   // as held

	// What is committed (ledger.go).
	frontier   int64     // the lowest offset that is neither dispatched nor known to need no work
	dispatched spans.Set // what is so above the frontier
	top        int64     // the end of the highest message dispatched
	released   int64     // by the ordered queue
	holds      spans.Set // the unsettled messages of batches that have been set aside
	due        int64
	committed  int64 // acknowledged by the broker
	slots      int   // of the window, with a message that committed has not passed
	dirty      bool  // listed for the next commit
	changed    bool  // and not only to renew it
	recent     bool  // it has been committed since the last renewal
	sending    bool  // in the commit that is in flight
	// pinning holds back admission until the broker has acknowledged a commit,
	// because what it has stored must not survive a delivery.
	pinning     bool
	commitFault source.Fault
	notBefore   time.Time // of the next commit, after a failure
	unsureUntil time.Time // a commit whose outcome is unknown may land until then
	renewalLost time.Time // when a renewal last failed
	forsaken    bool      // the broker has refused its commit during the drain

	finished *finished // nil without SkipFinished
	suspicion
}

// lanes has a partition's admitted messages, and knows which of its lanes are
// busy. It outlasts a lease while a call that was cut short is still running.
type lanes struct {
	*accumulator.Accumulator[Run]
	offer   offer
	batches int // that were cut from it and are not over
	hung    int // of those, the ones that are overdue or cancelled
}

// troubled reports whether l may keep what it is given for a long time.
func (l *lease) troubled() bool {
	return l.troubles > 0 || l.lanes.hung > 0 || l.commitFault.Err != nil || l.stopped() || l.hunted
}

// exhausted reports whether l has received all that it is to deliver.
func (l *lease) exhausted() bool { return l.next >= l.stopAt }

// SetEnds has each partition read only below its end, and one that has none not at all. Call it before Open.
func (c *Core) SetEnds(ends map[record.Partition]int64) { c.ends = ends }

// atEnds reports whether the worker has nothing left to do but commit.
func (c *Core) atEnds() bool {
	return c.ends != nil && !slices.ContainsFunc(c.leases, func(l *lease) bool { return l.due < l.stopAt })
}

// cover notes that the offsets of span are dispatched or need no work.
func (l *lease) cover(span spans.Span) {
	l.dispatched.Add(span)
	l.frontier = l.dispatched.Next(l.frontier)
	l.dispatched.Clip(spans.Span{From: l.frontier, To: math.MaxInt64})
}

// Open begins a lease on a partition that has none, from a committed position.
func (c *Core) Open(now time.Time, start source.Start) {
	if len(c.leases) == 0 {
		c.lastSent = now
	}
	c.warmUntil = now.Add(warmUp)
	l := c.open(start.Position)
	l.recent = start.JustCommitted
	if !start.JustCommitted { // the commit may be about to expire
		c.list(l)
	}
	if start.CommitUnknown {
		c.doubt(now, l)
	}
	var trail resume.CrashMarker
	trail, start.Metadata = resume.CutMarker(l.id.Topic, l.id.ID, start.Metadata)
	if c.cfg.CrashLimit > 0 {
		c.suspect(now, l, start, trail)
	}
	if l.finished != nil && start.Metadata != "" {
		err := l.finished.inherit(start)
		if err == nil {
			return
		}
		c.notify(IgnoredMetadata{l.id, l.committed, err})
	}
	// Spans that this member will replay must be erased first. If it crashed
	// half way, the next owner would skip the newer message of a key whose
	// older one was the last to be written.
	if resume.Ours(start.Metadata) {
		c.pin(l)
	}
}

func (c *Core) open(pos source.Position) *lease {
	id := pos.Partition
	offset := pos.Offset
	if c.lanes[id] == nil {
		limits := accumulator.Config[Run]{
			Count: c.cfg.ChunkSize, Wait: c.cfg.FlushInterval, Bytes: c.cfg.ChunkBytes, Size: Run.bytes, Weight: Run.Len, Split: Run.split,
		}
		if c.cfg.Order != resume.Unordered && c.cfg.Processors > 1 { // one batch at a time is in order already
			limits.Lane = c.lane
		}
		c.lanes[id] = &lanes{Accumulator: accumulator.New(limits)}
	}
	c.streams++
	l := &lease{id: id, lanes: c.lanes[id], stream: c.streams, next: offset, frontier: offset, released: offset, due: offset, committed: offset}
	l.stopAt = math.MaxInt64
	if c.ends != nil {
		l.stopAt = c.ends[id]
	}
	l.topicID, l.epochs = pos.TopicID, record.EpochsBefore(pos.Epoch)
	l.suspended = c.suspended != nil && c.suspended(id)
	if c.cfg.SkipFinished {
		l.finished = &finished{order: c.cfg.Order}
	}
	i, _ := slices.BinarySearchFunc(c.leases, l, byPartition)
	l.pool = c.poolFor(id, i)
	c.leases = slices.Insert(c.leases, i, l)
	c.byID[id] = l
	c.tier = unknownTier // a lone lease has other limits
	c.stir(l)
	return l
}

// reopen replaces l after its log has been cut back to a position, or replaced.
// The old checkpoints would undo the reset. What l had not settled of the part
// that is left must still be read.
func (c *Core) reopen(now time.Time, l *lease, pos source.Position) {
	c.absorb()
	if l.due < pos.Offset {
		pos.Offset, pos.Epoch = l.due, l.epochs.Before(l.due)
	}
	c.replace(now, l, pos)
}

// replace ends l, and returns a lease that is pinned at pos.
func (c *Core) replace(now time.Time, l *lease, pos source.Position) *lease {
	c.end(l)
	successor := c.open(pos)
	c.pin(successor)
	if l.sending || now.Before(l.unsureUntil) || now.Sub(l.renewalLost) < unsurePeriod { // an old position may yet land
		c.doubt(now, successor)
	}
	return successor
}

func byPartition(a, b *lease) int { return a.id.Compare(b.id) }

// end ends leases. Their calls go on unless they are cancelled.
func (c *Core) end(leases ...*lease) {
	for _, l := range leases {
		c.dropUndispatched(l)
		c.closeStream(l)
		c.bytes -= l.bytes
		l.ended = true
		c.stir(l)
		delete(c.byID, l.id)
		c.forgetLanes(l)
	}
	c.leases = slices.DeleteFunc(c.leases, func(l *lease) bool { return l.ended })
	c.tier = unknownTier
	c.freeSlots()
	c.pruneIdle()
}

func (c *Core) forgetLanes(l *lease) {
	if l.lanes.batches == 0 && c.byID[l.id] == nil {
		delete(c.lanes, l.id)
	}
}

// lane returns the lane of m within its partition, or 0 for none. Under ByKey, m
// is one record.
func (c *Core) lane(m Run) uint64 {
	switch c.cfg.Order {
	case resume.ByPartition:
		return 1
	case resume.ByKey:
		if key := m.block.Key(m.from); key != nil {
			return c.cfg.Hash(key) | 1
		}
	case resume.Unordered:
	}
	return 0
}

// stir notes that l has changed, so that what is derived from it is made afresh.
func (c *Core) stir(l *lease) {
	l.lanes.offer.known = false
	if !l.stirred {
		l.stirred = true
		c.stirred = append(c.stirred, l)
	}
}

// review follows up the leases that have changed.
func (c *Core) review() {
	tier := c.memoryTier()
	if trickling := tier >= backlogTier && len(c.leases) > 1 && c.trickle < c.cfg.BufferBytes/8; tier != c.tier || trickling != c.trickling {
		c.tier = tier
		c.trickling = trickling
		for _, l := range c.leases {
			c.ask(l)
		}
	}
	for _, l := range c.stirred {
		l.stirred = false
		c.countRival(l)
		c.ask(l)
		if l.troubled() {
			continue
		}
		if l.announced && !l.leaving && !l.ended {
			c.notify(Moving{l.id})
		}
		l.shed = false
		l.announced = false
	}
	c.stirred = emptied(c.stirred)
}
