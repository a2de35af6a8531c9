package core

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/flow"
	"github.com/kqbatch/kqbatch/internal/offsets"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/retry"
	"github.com/kqbatch/kqbatch/internal/sched"
	"github.com/kqbatch/kqbatch/internal/spans"
)

// A batchState is what a batch is waiting for. DESIGN.md has the diagram. From awaitingRate to
// ending, it has a processor.
type batchState int

const (
	waitingToRetry  batchState = iota // for its time, and a processor
	awaitingBackoff                   // for the length of its pause
	awaitingRecord                    // under Repeatable: for the commit that records its range, and its first processor
	awaitingRate                      // for the user's rate limiter
	awaitingCommit                    // for the commit that blames its call: see crash.go
	calling                           // for the processor's answer
	givingUp                          // for the dead-letter function and the error handler
	ending                            // for the hooks
	over
)

// A Batch is messages that were dispatched together. Its exported fields never change, so any
// goroutine may read them, and may call Locate.
type Batch struct {
	Started time.Time
	Extents buffer.Extents // one for each part
	Size    int
	Range   *Range // nil without Repeatable

	parts   []part
	offsets *offsets.Batch
	// A batch that goes through in one call never has these two: see itemize.
	messages []message
	retry    *retry.Batch

	state   batchState
	step    step
	retryAt time.Time
	age     age

	calls    int
	givenUp  int
	spender  sched.Spender
	err      error // the last failure
	cutShort bool
	stalled  bool // it has been announced so

	// Most batches have one part with one run, and then need no allocation beside this.
	inline struct {
		parts   [1]part
		extents [1]buffer.Extent
		ranges  [1]offsets.Range
		offsets [1]spans.Span
	}
}

// A part is what a batch has of one partition.
type part struct {
	buffer.Part
	partition *partition
	committed int64        // at the dispatch
	settled   []buffer.Run // and not yet acknowledged
}

// live reports whether the part has messages that are neither acknowledged nor dropped.
func (p *part) live() bool { return p.Left() > 0 }

// A message is one record of a batch.
type message struct {
	buffer.Run
	part int
}

// A step is what a batch does with a processor: a call with the waits before it, or a giving up.
type step struct {
	since     time.Time
	permit    flow.Permit
	messages  []int // by their index in the batch; nil for a call of the whole batch
	cancelled bool  // its result does not count
	overdue   bool  // it is taking far longer than usual
}

// A Backoff asks how long a batch should wait before its next step.
type Backoff struct {
	Batch       *Batch
	Attempt     int
	Err         error
	DeadLetters bool       // it was storing them that failed
	Unhandled   *Unhandled // if it is set, only this keeps the batch from being given up on
}

// An End says that a batch is over.
type End struct {
	Batch            *Batch
	Failed, Attempts int
	CutShort         bool // some of it is not settled, and will be delivered again
	Err              error
}

func (b *Batch) add(p *partition, cut buffer.Part) {
	if b.parts == nil {
		b.parts = b.inline.parts[:0]
		b.Extents = b.inline.extents[:0]
	}
	b.parts = append(b.parts, part{Part: cut, partition: p, committed: p.commit.Committed()})
	b.Extents = append(b.Extents, buffer.Extent{Partition: p.id, First: cut.Runs[0].First(), Last: cut.Runs[len(cut.Runs)-1].Last()})
	b.Size += cut.Left()
}

// Locate returns where a message is from, and how far its partition was committed at the dispatch.
// It reports false for one outside the batch's Extents.
func (b *Batch) Locate(id record.Partition, offset int64) (at buffer.Location, committed int64, ok bool) {
	for i, e := range b.Extents {
		if e.Partition == id && e.First <= offset && offset <= e.Last {
			return b.parts[i].Provenance.Locate(offset), b.parts[i].committed, true
		}
	}
	return buffer.Location{}, 0, false
}

// partitions yields those of which b has unsettled messages.
func (b *Batch) partitions(yield func(*partition) bool) {
	for i := range b.parts {
		if part := &b.parts[i]; part.live() && !yield(part.partition) {
			return
		}
	}
}

// has reports whether b has unsettled messages of a chosen partition.
func (b *Batch) has(chosen func(*partition) bool) bool {
	for p := range b.partitions {
		if chosen(p) {
			return true
		}
	}
	return false
}

func (b *Batch) inUserCode() bool { return b.state == calling || b.state == givingUp }

func (b *Batch) hasProcessor() bool { return b.state >= awaitingRate && b.state <= ending }

// update applies a change to b, and keeps the counts of its partitions and of the processors true.
// During the change, b is not counted.
func (c *Core) update(b *Batch, change func()) {
	c.count(b, -1)
	change()
	c.count(b, +1)
}

func (c *Core) count(b *Batch, delta int) {
	running := b.hasProcessor()
	if running {
		c.calls.busy += delta
	}
	if running && b.step.cancelled {
		c.calls.cancelled += delta
	}
	hung := running && (b.step.overdue || b.step.cancelled)
	for p := range b.partitions {
		c.sched.Count(p.sched, delta, running, b.err != nil)
		c.invalidate(p)
		if hung {
			c.countHung(p.id, delta)
		}
		if p.state == ended && c.byID[p.id] != nil { // which has the same lanes
			c.invalidate(c.byID[p.id])
		}
	}
}

// itemize has package retry follow each message of a batch that is still whole.
func (c *Core) itemize(b *Batch) {
	if b.retry != nil {
		return
	}
	b.messages = make([]message, 0, b.Size)
	lanes := make([]retry.Message, 0, b.Size)
	b.step.messages = make([]int, 0, b.Size)
	for i := range b.parts {
		for m := range buffer.Singles(b.parts[i].Runs) {
			b.step.messages = append(b.step.messages, len(b.messages))
			b.messages = append(b.messages, message{m, i})
			lanes = append(lanes, retry.Message{Partition: i, Lane: c.laneInBatch(m)})
		}
	}
	b.retry = retry.New(&c.cfg.Policy, lanes)
}

// laneInBatch is 0 under Repeatable, where a call writes all of its messages or none.
func (c *Core) laneInBatch(m buffer.Run) uint64 {
	if c.cfg.Repeatable {
		return 0
	}
	return c.buffer.Lane(m)
}

// proceed moves b on from a step that is over.
func (c *Core) proceed(now time.Time, b *Batch) {
	b.step.overdue = false
	c.prune(b)
	if b.retry == nil || b.retry.Done() {
		c.conclude(b)
		return
	}
	c.ack(b)
	if attempt := b.retry.Pause(); attempt > 0 {
		b.state = awaitingBackoff
		c.ready.Backoffs = append(c.ready.Backoffs, Backoff{b, attempt, b.err, b.retry.GivingUp(), b.firstUnhandled()})
		return
	}
	retryAt := now
	for f := range b.retry.Failures {
		if f.Canceled {
			retryAt = now.Add(c.cfg.CancelGrace)
		}
	}
	c.enqueue(b, retryAt)
}

// RetryAfter takes the answer to a Backoff.
func (c *Core) RetryAfter(now time.Time, b *Batch, pause time.Duration) {
	if b.state == awaitingBackoff {
		c.update(b, func() { c.enqueue(b, now.Add(pause)) })
	}
}

// enqueue has b wait for a processor, from a time on.
func (c *Core) enqueue(b *Batch, at time.Time) {
	c.checkForPoison(b)
	b.state = waitingToRetry
	b.retryAt = at
	c.calls.waiting = append(c.calls.waiting, b)
}

func (c *Core) dequeue(b *Batch) {
	c.calls.waiting = slices.DeleteFunc(c.calls.waiting, func(other *Batch) bool { return other == b })
}

// conclude ends a batch that has no step left.
func (c *Core) conclude(b *Batch) {
	c.ready.Ends = append(c.ready.Ends, End{b, b.givenUp, b.calls, b.cutShort, b.err})
	b.state = ending
	if !c.cfg.AwaitEnd {
		c.retire(b)
	}
}

// Ended says that the hooks have seen an End.
func (c *Core) Ended(b *Batch) { c.update(b, func() { c.retire(b) }) }

func (c *Core) retire(b *Batch) {
	c.ack(b)
	b.state = over
	i := slices.Index(c.batches, b)
	c.batches = slices.Delete(c.batches, i, i+1)
	c.sched.Withdraw(&b.spender)
	if !b.cutShort {
		c.totals.Batches++
	}
	if b.stalled {
		c.notify(StallEnded{b.Extents})
	}
}

// cancel cuts short the step that b has a processor for.
func (c *Core) cancel(b *Batch) {
	c.tracker.SetAside(b.offsets)
	c.reportHung(b)
	c.update(b, func() { b.step.cancelled = true })
	c.ready.Cancels = append(c.ready.Cancels, b)
}
