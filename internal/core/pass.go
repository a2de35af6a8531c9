package core

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/flow"
)

// A call needs a pass from the gate that the consumer's workers share, and then the
// limiter's permit, if there is a limiter. One batch at a time waits for a permit, so that
// the others go on filling and the fairest claim is still the next.
type passage struct {
	seat     *flow.Client
	gate     flow.State // at the start of this Advance
	gated    bool       // a call is waiting for a pass
	limiting *Batch
}

// limiterPatience is all the time that a drain gives the limiter, which may well have permits to spare.
const limiterPatience = 100 * time.Millisecond

// A Permit asks the limiter for a call.
type Permit struct {
	Batch    *Batch
	Messages int
}

// width returns the most calls that this worker could have now.
func (c *Core) width() int { return min(c.cfg.Processors, c.gate.Limit) }

func (c *Core) askGate(now time.Time, l *lease) (pass flow.Permit, ok bool) {
	if c.limiting != nil {
		return pass, false
	}
	pass, ok = c.seat.Acquire(now, flow.Request{Troubled: l.troubled(), Hanging: l.lanes.hung > 0, Alone: l.hunted})
	c.gated = !ok
	if c.gated {
		c.wakeAt(c.seat.State(now).HoldUntil)
	}
	return pass, ok
}

// next returns the messages of b's next call.
func (b *Batch) next() []Run {
	if b.pieces == nil {
		return b.runs
	}
	return runsOf(b.pieces[0])
}

// start gives b a processor for its next call.
func (c *Core) start(now time.Time, b *Batch, pass flow.Permit) {
	b.pass = pass
	if !c.cfg.Limited {
		c.permitted(now, b)
		return
	}
	c.take(now, b, limiting)
	c.limiting, c.ready.Permits = b, append(c.ready.Permits, Permit{b, Count(b.next())})
}

func (c *Core) permitted(now time.Time, b *Batch) {
	if b.pass.Alone {
		c.accuse(now, b)
	} else {
		c.call(now, b)
	}
}

func (c *Core) call(now time.Time, b *Batch) {
	c.take(now, b, calling)
	c.totals.Retries += int64(count(b.retry > 0))
	runs := b.next()
	b.attempts++
	b.retry = 0
	b.inCall = Count(runs)
	c.ready.Calls = append(c.ready.Calls, Call{b, runs, b.attempts})
}

// Permitted says that the limiter has agreed to a Permit, or that its wait was cancelled.
func (c *Core) Permitted(now time.Time, b *Batch) {
	c.limiting = nil
	if c.drain.begun {
		c.drain.limited += now.Sub(c.drain.waitsFor(b))
	}
	c.change(b, func() {
		if !b.cancelled && !slices.ContainsFunc(b.parts, func(p part) bool { return p.live() && p.lease.ended }) {
			c.permitted(now, b)
			return
		}
		if b.pass.Alone {
			c.seat.Share()
		}
		c.abandon(now, b)
	})
}

// abandon gives back the pass of a call that will not be made.
func (c *Core) abandon(now time.Time, b *Batch) {
	c.seat.Release(now, b.pass, flow.Outcome{})
	c.itemize(b)
	c.proceed(now, b)
}

// outcome says what a call has shown of the sink.
func (b *Batch) outcome(now time.Time, res Result) flow.Outcome {
	o := flow.Outcome{Answer: flow.Failed, Messages: b.inCall, Took: now.Sub(b.since), Hold: res.Hold}
	switch {
	case res.NotCalled, res.Fatal, b.cancelled:
		o.Answer = flow.Nothing
	case res.Err == nil:
		o.Answer = flow.Taken
	case res.Throttled:
		o.Answer = flow.Throttled
	case res.Permanent:
		o.Answer = flow.PartlyTaken
	default:
		for _, f := range res.Each {
			if f.Err == nil || f.Permanent {
				o.Answer = flow.PartlyTaken
			}
		}
	}
	return o
}

// An age is how long a batch has been at work, without the time for which the user's own
// settings have kept it waiting.
type age struct {
	excused      time.Duration
	excusedSince time.Time
}

func (a *age) excuse(now time.Time, waiting bool) {
	if !a.excusedSince.IsZero() {
		a.excused += now.Sub(a.excusedSince)
	}
	a.excusedSince = time.Time{}
	if waiting {
		a.excusedSince = now
	}
}

func (b *Batch) worked(now time.Time) time.Duration {
	return earliest(b.excusedSince, now).Sub(b.Started) - b.excused
}

// excuse stops the clocks of the resting batches that only a pause or the limiter keeps from their calls.
func (c *Core) excuse(now time.Time) {
	for _, b := range c.resting {
		b.excuse(now, b.first() == nil || c.limiting != nil && !now.Before(b.restUntil))
	}
}
