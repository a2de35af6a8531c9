package core

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/alarm"
	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/commit"
	"github.com/kqbatch/kqbatch/internal/flow"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/sched"
)

// The dispatcher hands out the processors. Every step that needs one starts here, whether it is a
// first call, a retry or a giving up.
type dispatcher struct {
	waiting   []*Batch                 // those that are waitingToRetry or awaitingRecord
	busy      int                      // processors in use
	cancelled int                      // of those, by cancelled steps
	hung      map[record.Partition]int // steps that are overdue or cancelled, also of earlier ownerships
	// One batch at a time waits for the rate limiter, so that the others go on filling, and the
	// best claim is still the next.
	rateLimited *Batch

	limits     flow.State // at the start of this turn
	reports    []flow.Report
	requested  choice // what the last Request was for
	denied     bool   // a call has got no permit in this turn
	inLine     bool   // for a permit, at the limiter
	conditions sched.Conditions
	admission  buffer.Admission
	warned     bool // of the size of a batch
	// waitingSince is when the oldest partial batch began that a rebalance has dropped, until the
	// next batch is cut. Its wait goes on, or frequent rebalances would keep it from ever being flushed.
	waitingSince time.Time
}

// A choice is the step with the best claim to a processor: of a batch that waits, or else of a new
// one, which is cut from partition for a reason.
type choice struct {
	partition *partition
	batch     *Batch
	why       sched.Reason
}

// A Request is for the shared limiter.
type Request struct {
	// GiveUps, if it is positive, asks how many of so many messages may be given up on. Answer with
	// AllowGiveUps. Otherwise Call asks for a permit. Answer with StartCall, or with Denied.
	GiveUps int
	Call    flow.Request
}

// Reports returns what the shared limiter has yet to hear. The result is valid until the next call of any method.
func (c *Core) Reports() []flow.Report {
	reports := c.calls.reports
	c.calls.reports = reports[:0]
	return reports
}

func (c *Core) report(r flow.Report) { c.calls.reports = append(c.calls.reports, r) }

// width returns the most calls that this worker could have now.
func (c *Core) width() int { return min(c.cfg.Processors, c.calls.limits.Limit) }

func (c *Core) countHung(id record.Partition, delta int) {
	c.calls.hung[id] += delta
	if c.calls.hung[id] == 0 {
		delete(c.calls.hung, id)
	}
}

func (c *Core) beginDispatch() {
	c.calls.denied = false
	for _, b := range c.calls.waiting {
		if c.sched.Spends(b.spender) && !b.retry.GivingUp() && b.claimant() == nil { // it is paused
			c.sched.Withdraw(&b.spender)
		}
	}
}

func (c *Core) endDispatch() {
	if c.calls.inLine && !c.calls.denied {
		c.report(flow.Report{Event: flow.Withdrawn})
	}
	c.calls.inLine = c.calls.denied
	if !c.calls.denied {
		c.search.waitingSince = time.Time{}
	}
}

// NextRequest returns what the next step needs of the shared limiter, or false if no step can start.
func (c *Core) NextRequest(now time.Time) (Request, bool) {
	for !c.calls.denied {
		c.admit(now)
		if c.cfg.Repeatable && c.cutAhead(now) {
			continue
		}
		if c.calls.busy >= c.cfg.Processors {
			break
		}
		next := c.choose(now)
		c.calls.requested = next
		b := next.batch
		switch {
		case b != nil && b.retry.NeedsAllowance() > 0:
			return Request{GiveUps: b.retry.NeedsAllowance()}, true
		case b != nil && b.retry.GivingUp():
			c.giveUp(now, b)
		case next.partition == nil:
			return Request{}, false
		case b == nil && next.partition.crashes.Isolated():
			c.isolate(now, c.cut(now, next))
		case c.calls.rateLimited != nil:
			return Request{}, false
		default:
			return Request{Call: c.requestFor(now, next.partition)}, true
		}
	}
	return Request{}, false
}

func (c *Core) requestFor(now time.Time, p *partition) flow.Request {
	request := flow.Request{Degraded: c.degraded(p), Hanging: c.calls.hung[p.id] > 0, Alone: p.crashes.Isolated()}
	if request.Alone {
		request.BesideHung = c.awaitTrial(now)
	}
	return request
}

// Denied says that the limiter has no permit for the call that was requested.
func (c *Core) Denied() {
	c.calls.denied = true
	c.alarm.Set(c.calls.limits.HoldUntil)
}

// StartCall takes the permit for the call that was requested.
func (c *Core) StartCall(now time.Time, permit flow.Permit) {
	b := c.calls.requested.batch
	if b == nil {
		b = c.cut(now, c.calls.requested)
	} else {
		c.dequeue(b)
		if b.has((*partition).stopped) {
			b.retry.Postpone(func(part int) bool { return b.parts[part].partition.stopped() })
		}
	}
	c.update(b, func() { c.start(now, b, permit) })
}

// admit moves what there is room for from the inboxes to the lanes.
func (c *Core) admit(now time.Time) {
	c.refresh()
	done := &c.calls.admission
	c.buffer.Admit(now, done)
	for _, s := range done.Skips {
		c.skip(s)
	}
	for _, t := range done.Truncations {
		c.dropTruncated(t)
	}
	for _, p := range done.Partitions {
		c.invalidate(c.byID[p.ID()])
	}
	c.refresh()
}

// choose returns the step that should start first. Giving up goes before any call, and a retry
// before a new batch unless its partition has more calls running.
func (c *Core) choose(now time.Time) choice {
	conditions := c.conditions(now)
	mayProbe := c.mayProbe()
	var best choice
	for _, b := range c.calls.waiting {
		if !c.alarm.Due(now, b.retryAt) || b.calls == 0 && c.operator.paused || b.unrecorded() {
			continue
		}
		if b.retry.GivingUp() {
			return choice{batch: b}
		}
		p := b.claimant()
		if p == nil || !mayProbe && !c.sched.Spends(b.spender) || !c.sched.MayCall(p.sched, conditions) {
			continue
		}
		if best.batch == nil || p.sched.Before(best.partition.sched) {
			best = choice{partition: p, batch: b}
		}
	}
	if c.operator.paused || !mayProbe || c.cfg.Repeatable {
		return best
	}
	fresh, why := c.sched.Next(conditions)
	if fresh == nil || best.batch != nil && best.partition.sched.Running() <= fresh.Running() {
		return best
	}
	return choice{partition: c.byID[fresh.ID()], why: why}
}

func (c *Core) conditions(now time.Time) *sched.Conditions {
	conditions := &c.calls.conditions
	*conditions = sched.Conditions{
		Now:       now,
		Width:     c.width(),
		AllBusy:   c.calls.busy >= c.width(),
		FreeSlots: c.cfg.Window - c.commits.WindowUsed(),
		DrainOpen: !c.drain.shut && c.hasTime(now),
	}
	conditions.HealthyFull, conditions.StuckFull = c.buffer.Full()
	return conditions
}

// claimant returns the partition in whose name b waits for a processor, or nil if all are stopped.
func (b *Batch) claimant() (best *partition) {
	for p := range b.partitions {
		if !p.stopped() && (best == nil || p.sched.Before(best.sched)) {
			best = p
		}
	}
	return best
}

// mayProbe reports whether a call may start for a batch that is not a spender: see sched.Outage.
func (c *Core) mayProbe() bool {
	probing := func(b *Batch) bool {
		inCall := b.state >= awaitingRate && b.state <= calling
		return inCall && !c.sched.Spends(b.spender) && !b.step.overdue && !b.step.cancelled
	}
	return !c.sched.Down(c.width()) || !slices.ContainsFunc(c.batches, probing)
}

// cut makes a batch from the chosen partition, and from those that may top it up.
func (c *Core) cut(now time.Time, next choice) *Batch {
	b := &Batch{Started: now}
	seed := next.partition
	switch {
	case seed.buffer.Replaying():
		c.cutInherited(b, seed)
	case next.why == sched.Full && seed.state == consuming && !seed.crashes.Isolated():
		b.add(seed, c.buffer.Cut(now, seed.buffer))
	default:
		c.cutOldest(b, next)
	}
	if next.why == sched.BufferFull && b.Size < c.cfg.ChunkSize {
		c.warnOnce(ShortBatch{b.Size, c.buffer.Bytes()})
	}

	c.calls.waitingSince = time.Time{}
	c.track(b)
	slot := &commit.Slot{}
	for i, e := range b.Extents {
		c.commits.Occupy(slot, b.parts[i].partition.commit, e.Last+1)
	}
	c.batches = append(c.batches, b)
	c.count(b, +1)
	return b
}

// warnOnce tells of the first batch that shows the buffer to be too small.
func (c *Core) warnOnce(n Notice) {
	if !c.calls.warned {
		c.calls.warned = true
		c.notify(n)
	}
}

// rememberWait notes since when p's partial batch has waited, before that is dropped.
func (c *Core) rememberWait(p *partition) {
	if offer, flushAt := p.buffer.Offer(); offer.Count > 0 {
		c.calls.waitingSince = alarm.Earliest(c.calls.waitingSince, flushAt.Add(-c.cfg.FlushInterval))
	}
}

func (c *Core) cutOldest(b *Batch, next choice) {
	first, room := c.buffer.Flush(next.partition.buffer)
	b.add(next.partition, first)
	for other := range c.sched.TopUps(next.partition.sched, next.why, &c.calls.conditions) {
		if room.Full {
			break
		}
		p := c.byID[other.ID()]
		if more, ok := c.buffer.TopUp(p.buffer, &room); ok {
			b.add(p, more)
		}
	}
}
