package core

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/accumulator"
	"github.com/kqbatch/kqbatch/internal/flow"
	"github.com/kqbatch/kqbatch/ordered"
)

// A state is what a batch is waiting for.
type state int

const (
	resting  state = iota // its time, and a processor
	asking                // the length of its pause
	limiting              // the limiter
	accused               // the commit that blames its call: see crash.go
	calling               // the processor's answer
	givingUp              // the dead-letter function and the error handler
	ending                // the hooks
	over
)

// A Batch is messages that were dispatched together. Its exported fields never
// change, so any goroutine may read them.
type Batch struct {
	Started time.Time
	Extents []Extent // one for each part
	Size    int

	provenance []provenance // of each extent; it too never changes

	number uint64
	ticket *ordered.Ticket[*lease] // nil once it is set aside
	parts  []part
	cursor int // the part that was last looked up
	// Most batches have one part, which then needs no allocation of its own.
	onePart       [1]part
	oneExtent     [1]Extent
	oneProvenance [1]provenance

	// Each unsettled message is in one of these. A batch that goes well has only runs.
	runs    []Run    // in the first call, or to be settled when the batch has ended
	pieces  [][]item // still to run, in order
	giveUp  []item   // before anything else runs
	perLane map[laneID]int

	state     state
	since     time.Time // the start of the step that has a processor
	restUntil time.Time
	cancelled bool        // the result of the step does not count
	overdue   bool        // the step is taking far longer than usual
	stalled   bool        // and has been announced so
	pass      flow.Permit // of the call that it is making, or about to
	inCall    int         // messages
	age

	attempts  int // calls
	retry     int // if positive, the attempt that failed: pause before the next call
	refusals  int // of its dead letters; if positive, pause before the next try
	panics    int
	bad       int    // messages that bisection has isolated
	spentAt   uint64 // see dispatcher.spenders
	givenUp   int
	overLimit bool // its last call left messages that only the dead-letter limit keeps
	uncounted bool // the dead-letter limit has yet to agree to giveUp
	cutShort  bool
	err       error // the last failure
}

// A part is what a batch has of one lease.
type part struct {
	lease *lease
	taken accumulator.Batch[Run]
	left  int // messages that are neither settled nor dropped
	// unhandled is the first of them that would be given up on, if anything took it.
	unhandled *Unhandled
}

type laneID struct {
	lease *lease
	lane  uint64
}

// A Call is one attempt at messages of a batch.
type Call struct {
	Batch   *Batch
	Runs    []Run
	Attempt int // of the batch, from 1
}

// A GiveUp is messages for the dead-letter function and the error handler.
type GiveUp struct {
	Batch    *Batch
	Messages []Failure
}

// A Failure is a message that is being given up on.
type Failure struct {
	Run      Run
	Err      error
	Attempts int
	// Permanent is false if the message has only spent its retries.
	Permanent bool
	// Lane is the same for the messages of a partition that must keep their order, or 0.
	Lane uint64
}

// A Backoff asks how long a batch should rest.
type Backoff struct {
	Batch       *Batch
	Attempt     int
	Err         error
	DeadLetters bool       // it was storing them that failed
	Unhandled   *Unhandled // if set, only this keeps the batch from being given up on
}

// An End says that a batch is over.
type End struct {
	Batch            *Batch
	Failed, Attempts int
	CutShort         bool // some of it is not settled, and will be delivered again
	Err              error
}

func (b *Batch) add(l *lease, taken accumulator.Batch[Run]) {
	runs := joined(taken.Items)
	n := Count(runs)
	if b.runs == nil {
		b.runs = slices.Clip(runs)
		b.parts = b.onePart[:0]
		b.Extents = b.oneExtent[:0]
		b.provenance = b.oneProvenance[:0]
	} else {
		b.runs = append(b.runs, runs...)
	}
	b.parts = append(b.parts, part{lease: l, taken: taken, left: n})
	b.Size += n
	b.Extents = append(b.Extents, Extent{l.id, runs[0].first(), runs[len(runs)-1].last()})
	b.provenance = append(b.provenance, provenanceOf(l, runs))
	l.lanes.batches++
}

// part finds the part of l. Messages come part by part, so it is seldom far.
func (b *Batch) part(l *lease) *part {
	for b.parts[b.cursor].lease != l {
		b.cursor = (b.cursor + 1) % len(b.parts)
	}
	return &b.parts[b.cursor]
}

// first returns the lease in whose name a resting batch waits for a processor, or nil
// if all are stopped.
func (b *Batch) first() (best *lease) {
	for _, p := range b.parts {
		if p.live() && !p.lease.stopped() && (best == nil || p.lease.before(best)) {
			best = p.lease
		}
	}
	return best
}

func (p part) live() bool { return p.left > 0 }

func (b *Batch) hasProcessor() bool { return b.state >= limiting && b.state <= ending }

func (b *Batch) unsettled(yield func(Run) bool) {
	for _, r := range b.runs {
		if !yield(r) {
			return
		}
	}
	for _, items := range append(slices.Clip(b.pieces), b.giveUp) {
		for _, it := range items {
			if !yield(it.Run) {
				return
			}
		}
	}
}

// pause returns the attempt after which b must rest before its next step, or 0.
func (b *Batch) pause() int {
	if len(b.giveUp) > 0 {
		return b.refusals
	}
	return b.retry
}

// change applies f to b, and keeps the counts of its leases and of the processors true.
func (c *Core) change(b *Batch, f func()) {
	c.tally(b, -1)
	f()
	c.tally(b, +1)
}

func (c *Core) tally(b *Batch, by int) {
	running := by * count(b.hasProcessor())
	c.busy += running
	c.stale += running * count(b.cancelled)
	for _, p := range b.parts {
		if l := p.lease; p.live() {
			l.active += by
			l.running += running
			l.troubles = l.troubles + by*count(b.err != nil)
			l.lanes.hung += running * count(b.overdue || b.cancelled)
			c.stir(l)
			if l.ended && c.byID[l.id] != nil { // which has the same lanes
				c.stir(c.byID[l.id])
			}
		}
	}
}

func (c *Core) take(now time.Time, b *Batch, s state) {
	b.state = s
	b.since = now
	b.cancelled = false
	b.excuse(now, s == limiting)
	c.steps++
	for _, p := range b.parts {
		p.lease.served = c.steps
	}
}

// giveUp starts to give up on the messages that a resting batch has for that.
func (c *Core) giveUp(now time.Time, b *Batch) {
	c.unrest(b)
	c.change(b, func() { c.take(now, b, givingUp) })
	failures := make([]Failure, len(b.giveUp))
	for i, it := range b.giveUp {
		failures[i] = Failure{Run: it.Run, Err: it.Err, Attempts: it.attempts, Permanent: it.Permanent, Lane: c.lane(it.Run)}
	}
	c.ready.GiveUps = append(c.ready.GiveUps, GiveUp{b, failures})
}

func (c *Core) unrest(b *Batch) {
	c.resting = slices.DeleteFunc(c.resting, func(other *Batch) bool { return other == b })
}

// Returned takes the result of a Call.
func (c *Core) Returned(now time.Time, b *Batch, res Result) {
	c.seat.Release(now, b.pass, b.outcome(now, res))
	c.change(b, func() {
		switch {
		case res.Fatal:
			b.err = res.Err
			c.itemize(b)
		case res.NotCalled || b.cancelled:
			b.attempts -= count(res.NotCalled)
			c.itemize(b)
		case res.Err == nil && b.pieces == nil:
			c.succeeded(now, b, b.runs)
		default:
			c.judge(now, b, res)
		}
		c.proceed(now, b)
	})
}

// GaveUp takes the result of a GiveUp: the indexes of the messages that are now
// settled and, unless that is all of them, why.
func (c *Core) GaveUp(now time.Time, b *Batch, settled []int, err error) {
	c.change(b, func() {
		if !b.cancelled {
			for _, i := range settled {
				b.runs = append(b.runs, b.giveUp[i].Run)
				b.giveUp[i] = item{}
			}
			b.giveUp = slices.DeleteFunc(b.giveUp, func(it item) bool { return it.block == nil })
			b.givenUp += len(settled)
			c.totals.Failed += int64(len(settled))
			b.refusals++
			if len(b.giveUp) == 0 {
				b.refusals = 0
			} else {
				b.err = err
			}
		}
		c.proceed(now, b)
	})
}

// Rest takes the answer to a Backoff.
func (c *Core) Rest(now time.Time, b *Batch, pause time.Duration) {
	if b.state == asking {
		c.rest(b, now.Add(pause))
	}
}

func (c *Core) rest(b *Batch, until time.Time) {
	c.convict(b)
	b.state = resting
	b.restUntil = until
	c.resting = append(c.resting, b)
}

// proceed moves b on from a step that is over. b.runs has what the step settled.
func (c *Core) proceed(now time.Time, b *Batch) {
	b.overdue = false
	b.pass = flow.Permit{}
	c.prune(b)
	if len(b.pieces)+len(b.giveUp) == 0 {
		c.conclude(b)
		return
	}
	c.settle(b, b.runs)
	b.runs = nil
	if b.pause() == 0 {
		if slices.ContainsFunc(b.giveUp, func(it item) bool { return it.Canceled }) {
			now = now.Add(c.cfg.CancelGrace)
		}
		c.rest(b, now)
		return
	}
	b.state = asking
	c.ready.Backoffs = append(c.ready.Backoffs, Backoff{b, b.pause(), b.err, len(b.giveUp) > 0, b.unhandled()})
}

// unhandled returns a message of b that nothing takes, or nil.
func (b *Batch) unhandled() *Unhandled {
	for _, p := range b.parts {
		if p.live() && p.unhandled != nil {
			return p.unhandled
		}
	}
	return nil
}

// conclude ends a batch that has no step left.
func (c *Core) conclude(b *Batch) {
	c.ready.Ends = append(c.ready.Ends, End{b, b.givenUp, b.attempts, b.cutShort, b.err})
	b.state = ending
	if !c.cfg.AwaitEnd {
		c.retire(b)
	}
}

// Ended says that the hooks have seen an End.
func (c *Core) Ended(b *Batch) { c.change(b, func() { c.retire(b) }) }

func (c *Core) retire(b *Batch) {
	c.settle(b, b.runs)
	b.runs = nil
	b.state = over
	c.setAside(b)
	for _, p := range b.parts {
		if b.perLane == nil {
			p.lease.lanes.Release(p.taken)
		}
		p.lease.lanes.batches--
		c.forgetLanes(p.lease)
	}
	i := slices.Index(c.batches, b)
	c.batches = slices.Delete(c.batches, i, i+1)
	c.spenders -= count(c.spends(b))
	c.totals.Batches += int64(count(!b.cutShort))
	if b.stalled {
		c.notify(StallEnded{b.Extents})
	}
}

// itemize turns a batch that is still whole into one piece of single messages.
func (c *Core) itemize(b *Batch) {
	if b.perLane != nil {
		return
	}
	items := make([]item, 0, b.Size)
	b.perLane = map[laneID]int{}
	for _, r := range b.runs {
		for m := range r.singles {
			items = append(items, item{Run: m})
			b.perLane[c.laneOf(m)]++
		}
	}
	b.runs = nil
	b.pieces = [][]item{items}
}

func (c *Core) laneOf(m Run) laneID { return laneID{m.block.lease, c.lane(m)} }

// detach takes messages out of b, and frees their memory. In an itemized batch, a
// lane is free as soon as its last message has gone.
func (c *Core) detach(b *Batch, r Run) {
	l := r.block.lease
	b.part(l).left -= r.Len()
	c.free(r)
	if b.perLane != nil {
		id := c.laneOf(r)
		b.perLane[id]--
		if b.perLane[id] == 0 {
			l.lanes.Free(id.lane)
		}
	}
}
