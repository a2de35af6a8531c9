package core

import (
	"fmt"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// A View is a copy of what the core knows.
type View struct {
	Totals
	Paused, Seeking   bool
	Running           int // batches, with those that wait to retry
	WindowUsed, Bytes int
	Oldest            *BatchView
	Stalled           *BatchView      // the oldest that has been at work for StallTimeout
	Hung              *BatchView      // the oldest that has been in one call of user code for that long
	OverLimit         *BatchView      // the oldest that the dead-letter limit holds
	Partitions        []PartitionView // by topic and number
}

// A BatchView describes a batch that is not over.
type BatchView struct {
	*Batch
	Attempts  int
	Cancelled bool
	Err       error
}

// A PartitionView describes a partition that has not ended.
type PartitionView struct {
	Partition record.Partition
	Committed int64
	Paused    bool
	Held      *Held
	Commit    source.Fault
	Progress
}

// Held describes a partition whose commit is not moving.
type Held struct {
	Partition record.Partition
	Offset    int64
	Since     time.Time
	Cause     Cause
	Err       error
}

// A Cause is why a partition is held. Its values are public.
type Cause string

// The causes that the core can see.
const (
	Retrying     Cause = "retrying"
	NoHandler    Cause = "no_handler"
	SlowCall     Cause = "slow_call"
	DeadLetters  Cause = "dead_letters"
	OverLimit    Cause = "dead_letter_limit"
	CommitFailed Cause = "commit_failed"
	CrashSearch  Cause = "crash_search"
	Metadata     Cause = "metadata"
)

// View changes nothing.
func (c *Core) View(now time.Time) View {
	oldest := func(chosen func(*Batch) bool) *BatchView {
		if i := slices.IndexFunc(c.batches, chosen); i >= 0 {
			return new(c.viewOf(c.batches[i]))
		}
		return nil
	}
	v := View{
		Totals: c.totals, Paused: c.operator.paused, Seeking: len(c.operator.seeks) > 0,
		Running: len(c.batches), WindowUsed: c.commits.WindowUsed(), Bytes: c.buffer.Bytes(),

		Oldest:     oldest(func(*Batch) bool { return true }),
		Stalled:    oldest(func(b *Batch) bool { return b.worked(now) >= c.cfg.StallTimeout }),
		Hung:       oldest(func(b *Batch) bool { return b.inUserCode() && now.Sub(b.step.since) >= c.cfg.StallTimeout }),
		OverLimit:  oldest((*Batch).overLimit),
		Partitions: make([]PartitionView, len(c.partitions)),
	}
	for i, p := range c.partitions {
		v.Partitions[i] = PartitionView{Partition: p.id, Committed: p.commit.Committed(), Paused: p.paused, Commit: p.commit.Fault(), Progress: p.progress()}
	}
	viewOf := func(p *partition) *PartitionView {
		i, _ := slices.BinarySearchFunc(c.partitions, p, byID)
		return &v.Partitions[i]
	}
	for _, b := range c.batches {
		b.eachUnfinished(func(p *partition, u Unfinished) { viewOf(p).add(u) })
	}
	c.eachHeld(now, func(p *partition, h Held) {
		if view := viewOf(p); view.Held == nil {
			view.Held = &h
		}
	})
	return v
}

// viewOf gives the sink's pause as the error of a batch that waits for that, whichever call asked for it.
func (c *Core) viewOf(b *Batch) BatchView {
	v := BatchView{b, b.calls, b.step.cancelled, b.err}
	if limits := &c.calls.limits; limits.HoldCause != nil && !b.hasProcessor() {
		v.Err = &throttledUntil{limits.HoldUntil, limits.HoldCause}
	}
	return v
}

// throttledUntil makes its text only when asked, because that calls the user's error.
type throttledUntil struct {
	until time.Time
	cause error
}

func (e *throttledUntil) Error() string {
	return fmt.Sprintf("the sink has asked for a pause until %s: %v", e.until.Format(time.RFC3339), e.cause)
}

func (b *Batch) overLimit() bool { return b.retry != nil && b.retry.OverLimit() }

// eachHeld yields the reasons for which partitions are held, those of the oldest batch first.
func (c *Core) eachHeld(now time.Time, yield func(*partition, Held)) {
	for _, b := range c.batches {
		cause, holds := b.holdCause(now)
		if !holds {
			continue
		}
		for i := range b.parts {
			p := b.parts[i].partition
			if !b.parts[i].live() || p.state == ended || p.paused && cause != SlowCall {
				continue
			}
			held := Held{p.id, p.offsets.Watermark(), b.Started, cause, b.err}
			if u := b.unhandled(i); u != nil && cause == Retrying {
				held.Cause = NoHandler
				held.Err = u
			}
			yield(p, held)
		}
	}
	if since := c.search.waitingSince; !since.IsZero() && now.Sub(since) >= asideAge {
		for _, p := range c.search.suspects {
			if p.state != ended && p.crashes.Isolated() && p.sched.Active() > 0 {
				yield(p, Held{p.id, p.offsets.Watermark(), since, CrashSearch, nil})
			}
		}
	}
	for _, p := range c.partitions {
		if r := p.refusal; r != nil {
			yield(p, Held{p.id, p.commit.Committed(), r.Since, Metadata, r.Err})
		}
		if fault := p.commit.Fault(); fault.Err != nil {
			yield(p, Held{p.id, p.commit.Committed(), fault.Since, CommitFailed, fault.Err})
		}
	}
}

func (b *Batch) holdCause(now time.Time) (_ Cause, holds bool) {
	switch {
	case b.retry != nil && b.retry.Refused():
		return DeadLetters, true
	case b.overLimit():
		return OverLimit, true
	case b.step.overdue && now.Sub(b.step.since) >= heldAge:
		return SlowCall, true
	}
	return Retrying, b.err != nil && now.Sub(b.Started) >= asideAge
}
