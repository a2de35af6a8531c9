package core

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/record"
)

// A drain is how leases end, short of being lost. A stop runs what is admitted.
// A rebalance keeps the group waiting, so it runs as little as it can. Neither
// waits for a sink that is down. The leaving leases are released together.
type drain struct {
	begun bool
	since time.Time
	// The work is cancelled at cutoff, and the last commit is waited for until
	// deadline. Zero is never.
	cutoff, deadline time.Time
	timedOut         bool
	cancelled        int // batches that were running at the cutoff
	// shut says that the leaving leases get no more calls, because those would have to wait.
	shut    bool
	limited time.Duration // the time that it has given the limiter
}

// waitsFor returns when the drain began to wait for b's present step.
func (d *drain) waitsFor(b *Batch) time.Time {
	if b.since.After(d.since) {
		return b.since
	}
	return d.since
}

// Released says that a drain, or a loss, has ended leases. No commit follows for them.
type Released struct {
	Partitions []record.Partition
	Lost       bool
	Cancelled  int // batches that were running when the time was up
	// Uncommitted counts the leases with settled messages that are not committed
	// or, after a loss, with any that were dispatched.
	Uncommitted int
	CommitErr   error // one of the causes
	Late        bool  // the drain's time was up
}

// Stop drains every lease. It may be called again with earlier times.
func (c *Core) Stop(now, cutoff, deadline time.Time) { c.leave(now, c.leases, cutoff, deadline) }

// Revoke drains the leases of partitions that the group is waiting for.
func (c *Core) Revoke(now time.Time, partitions []record.Partition) {
	var leases []*lease
	for _, id := range partitions {
		if l := c.byID[id]; l != nil {
			// A message that waits below a dispatched one still runs, or the commit
			// would stop at it and the next owner would repeat what has finished.
			c.dropWaiting(l, l.top)
			leases = append(leases, l)
		}
	}
	cutoff := now.Add(c.cfg.DrainTimeout)
	c.leave(now, leases, cutoff, cutoff.Add(c.cfg.CommitGrace))
}

func (c *Core) leave(now time.Time, leases []*lease, cutoff, deadline time.Time) {
	d := &c.drain
	if !d.begun {
		d.since = now
		c.reassert(now)
	}
	d.begun = true
	d.cutoff = earliest(d.cutoff, cutoff)
	d.deadline = earliest(d.deadline, deadline)
	for _, l := range leases {
		if !l.leaving {
			l.leaving = true
			c.dropInbox(l)
			c.closeStream(l)
			c.stir(l)
		}
	}
}

// Lose ends every lease at once: the partitions may have another owner.
func (c *Core) Lose() {
	for _, l := range c.leases {
		l.leaving = true
	}
	c.cancelLeaving()
	c.release(true, func(l *lease) bool { return l.slots > 0 })
}

func (b *Batch) leaving() bool {
	return slices.ContainsFunc(b.parts, func(p part) bool { return p.live() && (p.lease.leaving || p.lease.ended) })
}

// cancelLeaving cuts short the steps that have messages of leaving leases, and
// returns their number.
func (c *Core) cancelLeaving() (n int) {
	for _, b := range c.batches {
		if b.hasProcessor() && !b.cancelled && b.leaving() {
			n += count(b.state >= calling)
			c.cancel(b)
		}
	}
	return n
}

func (c *Core) cancel(b *Batch) {
	c.setAside(b)
	c.seat.Hang(&b.pass)
	c.change(b, func() { b.cancelled = true })
	c.ready.Cancels = append(c.ready.Cancels, b)
}

// hasTime reports whether a call that starts now is likely to end before the cutoff.
func (c *Core) hasTime(now time.Time) bool {
	return c.drain.cutoff.IsZero() || now.Add(c.pace.high()).Before(c.drain.cutoff)
}

func (c *Core) steerDrain(now time.Time) {
	d := &c.drain
	if !d.begun {
		return
	}
	if !d.cutoff.IsZero() && c.due(now, d.cutoff) {
		n := c.cancelLeaving()
		d.timedOut = true
		d.cancelled += n
		if n > 0 {
			c.notify(DrainTimedOut{n})
		}
	}
	b := c.limiting
	d.shut = d.shut || c.gate.Halted || !c.gate.HoldUntil.IsZero() || b != nil && c.due(now, d.waitsFor(b).Add(limiterPatience-d.limited))
	if d.shut && b != nil && !b.cancelled && b.leaving() {
		c.cancel(b)
	}
	c.pruneIdle()
}

// pruneIdle prunes the batches that have no processor.
func (c *Core) pruneIdle() {
	for _, b := range slices.Clone(c.batches) {
		if b.hasProcessor() {
			continue
		}
		c.change(b, func() {
			c.prune(b)
			if len(b.pieces)+len(b.giveUp) == 0 {
				c.unrest(b)
				c.conclude(b)
			}
		})
	}
}

// prune drops the messages that b, between two steps, will not see through: those
// of ended leases, and those of leaving ones if it would have to wait. They stay
// holds, so no commit passes them.
func (c *Core) prune(b *Batch) {
	waits := b.pause() > 0 || b.cancelled || c.drain.timedOut || c.drain.shut && len(b.giveUp) == 0 || b.attempts == 0 && c.paused
	waits = waits || slices.ContainsFunc(b.giveUp, func(it item) bool { return it.block.lease.leaving && !it.Permanent })
	gone := func(l *lease) bool { return l.ended || l.leaving && (waits || l.stopped() || l.hunted) }
	if !slices.ContainsFunc(b.parts, func(p part) bool { return p.live() && gone(p.lease) }) || len(b.pieces)+len(b.giveUp) == 0 {
		return
	}
	c.setAside(b)
	var last *lease
	drop := func(it item) bool {
		l := it.block.lease
		if !gone(l) {
			return false
		}
		c.detach(b, it.Run)
		if l != last { // later work would only be repeated, and its lanes must not run on
			c.dropUndispatched(l)
		}
		last = l
		b.cutShort = true
		return true
	}
	b.giveUp = slices.DeleteFunc(b.giveUp, drop)
	for i, piece := range b.pieces {
		b.pieces[i] = slices.DeleteFunc(piece, drop)
	}
	b.pieces = slices.DeleteFunc(b.pieces, func(piece []item) bool { return len(piece) == 0 })
}

// finishDrain releases the leaving leases once nothing more can be done for them.
func (c *Core) finishDrain(now time.Time) {
	d := &c.drain
	if !d.begun {
		return
	}
	if b := c.limiting; b != nil && !d.shut {
		c.wakeAt(d.waitsFor(b).Add(limiterPatience - d.limited))
	}
	// A lease that waits for a processor or a slot may get one from a step or a
	// commit that is under way. Cancelled calls may never give theirs back.
	underWay := c.busy > c.stale || c.gated || slices.ContainsFunc(c.leases, func(l *lease) bool { return !l.quiet() && !l.forsaken })
	working := false
	committing := false
	for _, l := range c.leases {
		if !l.leaving {
			continue
		}
		if l.lanes.Len() > 0 && (!underWay || l.active == 0 && l.lanes.look().Count == 0 || c.paused || l.stopped() || l.hunted || d.timedOut || d.shut || !c.hasTime(now)) {
			c.dropUndispatched(l)
		}
		working = working || l.lanes.Len() > 0
		committing = committing || !l.quiet() && !l.forsaken
	}
	working = working || slices.ContainsFunc(c.batches, func(b *Batch) bool { return !b.cancelled && b.leaving() })
	if !working && c.closeTrails() {
		committing = true
		c.wakeAt(now)
	}
	if !working && !committing || !d.deadline.IsZero() && c.due(now, d.deadline) {
		c.release(false, func(l *lease) bool { return !l.quiet() })
	}
}

func (c *Core) release(lost bool, uncommitted func(*lease) bool) {
	r := &Released{Lost: lost, Cancelled: c.drain.cancelled, Late: c.drain.timedOut}
	leaving := slices.DeleteFunc(slices.Clone(c.leases), func(l *lease) bool { return !l.leaving })
	for _, l := range leaving {
		r.Partitions = append(r.Partitions, l.id)
		r.Uncommitted += count(uncommitted(l))
		if l.commitFault.Err != nil {
			r.CommitErr = l.commitFault.Err
		}
	}
	c.drain = drain{}
	c.ready.Released = r
	c.end(leaving...)
}
