package core

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/alarm"
	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/record"
)

// A drain is how partitions end, short of being lost. A stop runs what is admitted. A rebalance
// keeps the group waiting, so it runs as little as it can. Neither waits for a sink that is down.
// The draining partitions are released together.
type drain struct {
	begun bool
	since time.Time
	// The work is cancelled at cutoff, and the last commit is waited for until deadline. Zero is never.
	cutoff, deadline time.Time
	timedOut         bool
	cancelled        int // batches that were running at the cutoff
	// shut says that the draining partitions get no more calls, because those would have to wait.
	shut       bool
	rebalance  bool          // the group is waiting
	lastCalls  bool          // there is no time for the batches that were cut ahead
	rateWaited time.Duration // the time that it has given the rate limiter
}

// ratePatience is all the time that a drain gives the rate limiter, which may well have room to spare.
const ratePatience = 100 * time.Millisecond

// waitsFor returns when the drain began to wait for b's present step.
func (d *drain) waitsFor(b *Batch) time.Time {
	if b.step.since.After(d.since) {
		return b.step.since
	}
	return d.since
}

// patienceEnds returns when the drain stops waiting for the rate limiter to agree to b's call.
func (d *drain) patienceEnds(b *Batch) time.Time {
	return d.waitsFor(b).Add(ratePatience - d.rateWaited)
}

func (d *drain) expired(now time.Time) bool { return !d.deadline.IsZero() && !now.Before(d.deadline) }

// Released says that a drain, or a loss, has ended partitions. No commit follows for them.
type Released struct {
	Partitions []record.Partition
	Lost       bool
	Cancelled  int // batches that were running when the time was up
	// Uncommitted counts the partitions with settled messages that are not committed or, after a
	// loss, with any that were dispatched.
	Uncommitted int
	CommitErr   error // one of the causes
	WithCuts    int   // partitions that are left with open cuts
	Late        bool  // the drain's time was up
}

// Stop drains every partition. It may be called again with earlier times.
func (c *Core) Stop(now, cutoff, deadline time.Time) {
	c.beginDrain(now, c.partitions, cutoff, deadline)
}

// Revoke drains the partitions that the group is waiting for.
func (c *Core) Revoke(now time.Time, ids []record.Partition) {
	var partitions []*partition
	for _, id := range ids {
		if p := c.byID[id]; p != nil {
			c.rememberWait(p)
			// A message that waits below a dispatched one still runs. Otherwise the commit would
			// stop at it, and the next owner would repeat what has finished.
			c.buffer.DropWaiting(p.buffer, p.buffer.CutEnd())
			c.invalidate(p)
			partitions = append(partitions, p)
		}
	}
	cutoff := now.Add(c.cfg.DrainTimeout)
	c.beginDrain(now, partitions, cutoff, cutoff.Add(c.cfg.CommitGrace))
	c.drain.rebalance = true
	c.drain.lastCalls = true
}

func (c *Core) beginDrain(now time.Time, partitions []*partition, cutoff, deadline time.Time) {
	d := &c.drain
	if !d.begun {
		d.begun = true
		d.since = now
		c.commits.Resend(now)
	}
	d.cutoff = alarm.Earliest(d.cutoff, cutoff)
	d.deadline = alarm.Earliest(d.deadline, deadline)
	for _, p := range partitions {
		if p.state == consuming {
			p.state = draining
			p.commit.Drain()
			c.buffer.CloseStream(p.buffer)
			c.invalidate(p)
		}
	}
}

// Lose ends every partition at once: they may have another owner.
func (c *Core) Lose() {
	for _, p := range c.partitions {
		c.rememberWait(p)
		p.state = draining
	}
	c.cancelLeaving()
	c.release(true, func(p *partition) bool { return p.commit.Slots() > 0 })
}

// leaving reports whether b has unsettled messages of a partition that is draining or has ended.
func (b *Batch) leaving() bool { return b.has(func(p *partition) bool { return p.state != consuming }) }

// cancelLeaving cuts short the steps of such batches, and returns how many of them were in user code.
func (c *Core) cancelLeaving() (running int) {
	for _, b := range c.batches {
		if !b.hasProcessor() || b.step.cancelled || !b.leaving() {
			continue
		}
		if b.state >= calling {
			running++
		}
		c.cancel(b)
	}
	return running
}

// hasTime reports whether a call that starts now is likely to end before the cutoff.
func (c *Core) hasTime(now time.Time) bool {
	return c.drain.cutoff.IsZero() || now.Add(c.watcher.pace.high()).Before(c.drain.cutoff)
}

// steerDrain cuts short what the drain cannot wait for.
func (c *Core) steerDrain(now time.Time) {
	d := &c.drain
	if !d.begun {
		return
	}
	if !d.cutoff.IsZero() && c.alarm.Due(now, d.cutoff) {
		n := c.cancelLeaving()
		d.timedOut = true
		d.cancelled += n
		if n > 0 {
			c.notify(DrainTimedOut{n})
		}
	}
	d.lastCalls = d.lastCalls || !c.hasTime(now)
	waiter := c.calls.rateLimited
	held := c.calls.limits.Halted || !c.calls.limits.HoldUntil.IsZero()
	if held || waiter != nil && !now.Before(d.patienceEnds(waiter)) {
		d.shut = true
	}
	if d.shut && waiter != nil && !waiter.step.cancelled && waiter.leaving() {
		c.cancel(waiter)
	}
	c.pruneIdle()
}

// pruneIdle prunes the batches that have no processor.
func (c *Core) pruneIdle() {
	for _, b := range slices.Clone(c.batches) {
		if b.hasProcessor() || !b.leaving() {
			continue
		}
		c.update(b, func() {
			c.itemize(b)
			c.prune(b)
			if b.retry.Done() {
				c.dequeue(b)
				c.conclude(b)
			}
		})
	}
}

// prune drops the messages that b, between two steps, will not see through: those of partitions
// that have ended, and those of draining ones if b would have to wait. They are never acknowledged,
// so no commit passes them, and the next owner delivers them again.
func (c *Core) prune(b *Batch) {
	if b.retry == nil || b.retry.Done() || !b.leaving() {
		return
	}
	waits := c.wouldWait(b)
	dropped := b.retry.Drop(func(part int) bool {
		p := b.parts[part].partition
		cannotRun := waits || p.stopped() || p.crashes.Isolated()
		return p.state == ended || p.state == draining && cannotRun
	})
	if len(dropped) == 0 {
		return
	}
	b.cutShort = true
	c.tracker.SetAside(b.offsets)
	runs := make([][]buffer.Run, len(b.parts))
	for _, index := range dropped {
		m := b.messages[index]
		runs[m.part] = append(runs[m.part], m.Run)
	}
	for i := range b.parts {
		if part := &b.parts[i]; len(runs[i]) > 0 {
			c.buffer.Release(&part.Part, runs[i])
			c.dropUndispatched(part.partition) // later work would only be repeated, and its lanes must not run on
		}
	}
}

// wouldWait reports whether b's next step is one that a drain does not make.
func (c *Core) wouldWait(b *Batch) bool {
	for f := range b.retry.Failures {
		if !f.Permanent && b.parts[f.Partition].partition.state == draining { // the next owner tries again
			return true
		}
	}
	switch {
	case b.retry.Pause() > 0, b.step.cancelled, c.drain.timedOut:
		return true
	case b.state == awaitingRecord && (c.drain.lastCalls || b.unrecorded() && b.has((*partition).commitFailing)):
		return true
	case c.drain.shut && !b.retry.GivingUp():
		return true
	}
	return b.calls == 0 && c.operator.paused
}

func (c *Core) dropUndispatched(p *partition) {
	c.buffer.DropUncut(p.buffer)
	c.invalidate(p)
}

// finishDrain releases the draining partitions once nothing more can be done for them.
func (c *Core) finishDrain(now time.Time) {
	d := &c.drain
	if !d.begun {
		return
	}
	if waiter := c.calls.rateLimited; waiter != nil && !d.shut {
		c.alarm.Set(d.patienceEnds(waiter))
	}
	mayRun := c.drainMayRun(now)
	working := slices.ContainsFunc(c.batches, func(b *Batch) bool { return !b.step.cancelled && b.leaving() })
	committing := false
	for _, p := range c.partitions {
		if p.state != draining {
			continue
		}
		if p.buffer.Waiting() > 0 && (!mayRun || p.blockedInDrain()) {
			c.dropUndispatched(p)
		}
		working = working || p.buffer.Waiting() > 0
		committing = committing || p.commit.Pending()
	}
	if !working && c.markCleanEnd() {
		committing = true
		c.alarm.Set(now)
	}
	done := !working && !committing
	late := !d.deadline.IsZero() && c.alarm.Due(now, d.deadline)
	if (done || late) && !c.awaitsAnswer() {
		c.release(false, func(p *partition) bool { return !p.commit.Idle() })
	}
}

// awaitsAnswer reports whether a commit that is on its way could erase the cuts of a partition's next owner.
// If it gets no answer, the session is lost instead.
func (c *Core) awaitsAnswer() bool {
	leaving := func(id record.Partition) bool { return c.byID[id] != nil && c.byID[id].state == draining }
	return c.cfg.Repeatable && c.drain.rebalance && c.commits.InFlight(leaving)
}

// markCleanEnd has the draining partitions committed with no crash, and with no cut that nobody
// has called. It reports whether any had yet to be.
func (c *Core) markCleanEnd() (marked bool) {
	for _, p := range c.partitions {
		if p.state == draining && (p.crashes.Drained() || p.dropUncalled()) {
			c.commits.MarkDirty(p.commit)
			marked = true
		}
	}
	return marked
}

// drainMayRun reports whether a message that waits for a processor or a slot may yet get one, from
// a step or a commit that is under way. Cancelled calls may never give theirs back.
func (c *Core) drainMayRun(now time.Time) bool {
	if c.operator.paused || c.drain.timedOut || c.drain.shut || !c.hasTime(now) {
		return false
	}
	committing := func(p *partition) bool { return p.commit.Pending() }
	return c.calls.busy > c.calls.cancelled || c.calls.denied || slices.ContainsFunc(c.partitions, committing)
}

// blockedInDrain reports whether p's waiting messages cannot run, whatever room there is.
func (p *partition) blockedInDrain() bool {
	offer, _ := p.buffer.Offer()
	behindAnEarlierOwner := offer.Count == 0 && p.sched.Active() == 0
	return behindAnEarlierOwner || p.stopped() || p.crashes.Isolated()
}

func (c *Core) release(lost bool, uncommitted func(*partition) bool) {
	r := &Released{Lost: lost, Cancelled: c.drain.cancelled, Late: c.drain.timedOut}
	leaving := slices.DeleteFunc(slices.Clone(c.partitions), func(p *partition) bool { return p.state != draining })
	for _, p := range leaving {
		r.Partitions = append(r.Partitions, p.id)
		if uncommitted(p) {
			r.Uncommitted++
		}
		if p.cuts != nil && p.cuts.EndsAfter(p.commit.Committed()) {
			r.WithCuts++
		}
		if p.commitFailing() {
			r.CommitErr = p.commit.Fault().Err
		}
	}
	c.drain = drain{}
	c.ready.Released = r
	c.end(leaving...)
}
