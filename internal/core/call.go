package core

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/flow"
	"github.com/kqbatch/kqbatch/internal/retry"
)

// A Call is one attempt at messages of a batch.
type Call struct {
	Batch   *Batch
	Runs    []buffer.Run
	Attempt int // of the batch, from 1
}

// A RateWait asks the user's rate limiter for a call of so many messages.
type RateWait struct {
	Batch    *Batch
	Messages int
}

// start gives b a processor and a permit for its next call.
func (c *Core) start(now time.Time, b *Batch, permit flow.Permit) {
	b.step.permit = permit
	b.step.messages = nil
	if b.retry != nil {
		b.step.messages = b.retry.Next()
	}
	if !c.cfg.RateLimited {
		c.callOrBlame(now, b)
		return
	}
	c.enter(now, b, awaitingRate)
	c.calls.rateLimited = b
	c.ready.RateWaits = append(c.ready.RateWaits, RateWait{b, b.callSize()})
}

// enter moves b to a state in which it has a processor.
func (c *Core) enter(now time.Time, b *Batch, state batchState) {
	b.state = state
	b.step.since = now
	b.step.cancelled = false
	b.age.excuse(now, state == awaitingRate)
	step := c.sched.NextStep()
	for i := range b.parts {
		c.sched.Served(b.parts[i].partition.sched, step)
	}
}

// RateWaited says that the rate limiter has agreed to a RateWait, or that the wait was cancelled.
func (c *Core) RateWaited(now time.Time, b *Batch) {
	c.calls.rateLimited = nil
	if c.drain.begun {
		c.drain.rateWaited += now.Sub(c.drain.waitsFor(b))
	}
	c.update(b, func() {
		if !b.step.cancelled && !b.has(func(p *partition) bool { return p.state == ended }) {
			c.callOrBlame(now, b)
			return
		}
		if b.step.permit.Alone {
			c.report(flow.Report{Event: flow.Shared})
		}
		c.abandon(now, b)
	})
}

func (c *Core) callOrBlame(now time.Time, b *Batch) {
	if b.step.permit.Alone {
		c.beginTrial(now, b)
	} else {
		c.call(now, b)
	}
}

func (c *Core) call(now time.Time, b *Batch) {
	c.enter(now, b, calling)
	if b.retry != nil && b.retry.Begin() {
		c.totals.Retries++
	}
	if b.Range != nil {
		b.cutOf().Called = true
	}
	b.calls++
	c.ready.Calls = append(c.ready.Calls, Call{b, b.callRuns(), b.calls})
}

func (b *Batch) callSize() int {
	if b.step.messages == nil {
		return b.Size
	}
	return len(b.step.messages)
}

func (b *Batch) callRuns() (runs []buffer.Run) {
	switch {
	case b.step.messages != nil:
		runs = make([]buffer.Run, len(b.step.messages))
		for position, index := range b.step.messages {
			runs[position] = b.messages[index].Run
		}
		return buffer.Join(runs)
	case len(b.parts) == 1:
		return b.parts[0].Runs
	}
	for i := range b.parts {
		runs = append(runs, b.parts[i].Runs...)
	}
	return runs
}

// abandon gives back the permit of a call that will not be made.
func (c *Core) abandon(now time.Time, b *Batch) {
	c.releasePermit(b, flow.Outcome{})
	c.itemize(b)
	c.proceed(now, b)
}

func (c *Core) releasePermit(b *Batch, outcome flow.Outcome) {
	c.report(flow.Report{Event: flow.Returned, Permit: b.step.permit, Outcome: outcome})
	b.step.permit = flow.Permit{}
}

// reportHung tells the limiter that b's call, if it has one, may not end soon.
func (c *Core) reportHung(b *Batch) {
	if b.step.permit.MarkHung() {
		c.report(flow.Report{Event: flow.Hung})
	}
}

// sinkOutcome says what a call has shown of the sink.
func (b *Batch) sinkOutcome(now time.Time, res Result) flow.Outcome {
	o := flow.Outcome{Answer: flow.Failed, Messages: b.callSize(), Took: now.Sub(b.step.since), Hold: res.Hold}
	judged := func(f retry.Fault) bool { return f.Err == nil || f.Permanent }
	switch {
	case res.Outcome == NotCalled, res.Outcome == Fatal, b.step.cancelled:
		o.Answer = flow.Nothing
	case res.Outcome == Succeeded:
		o.Answer = flow.Taken
	case res.Throttled:
		o.Answer = flow.Throttled
	case res.Permanent, slices.ContainsFunc(res.Each, judged):
		o.Answer = flow.PartlyTaken
	}
	return o
}

// recordSuccess notes that a call of the whole batch has been written.
func (c *Core) recordSuccess(now time.Time, b *Batch) {
	c.recordSinkUp(now, b)
	for p := range b.partitions {
		p.sched.Succeeded()
	}
}

func (c *Core) recordSinkUp(now time.Time, b *Batch) {
	c.sched.SinkIsUp()
	c.watcher.pace.observe(now.Sub(b.step.since))
}

// applyResult gives package retry the answer to a call. It returns the positions in that call of
// the messages that need not run again.
func (c *Core) applyResult(now time.Time, b *Batch, res Result) []int {
	c.itemize(b)
	if res.Outcome == Failed && !c.cfg.Clamped {
		c.tracker.SetAside(b.offsets)
	}
	c.recordHealth(now, b, res)
	probe := b.retry.FailsWhole(res.Answer) && !c.sched.Spend(&b.spender, c.width())
	isDraining := func(part int) bool { return b.parts[part].partition.state == draining }
	done, err := b.retry.Apply(res.Answer, retry.Call{Number: b.calls, Probe: probe, Draining: isDraining})
	if err != nil {
		b.err = err
	}
	return done
}

// recordHealth notes what a call says about the sink and about each partition. One message that is
// written outweighs the failures of its partition.
func (c *Core) recordHealth(now time.Time, b *Batch, res Result) {
	for position, index := range b.step.messages {
		if b.calls == 1 && res.Of(position).Ordinary() {
			b.partitionOf(index).sched.Failed()
		}
	}
	wroteSome := false
	for position, index := range b.step.messages {
		if res.wrote(position) {
			wroteSome = true
			b.partitionOf(index).sched.Succeeded()
		}
	}
	if wroteSome {
		c.recordSinkUp(now, b)
	}
}

func (b *Batch) partitionOf(index int) *partition { return b.parts[b.messages[index].part].partition }
