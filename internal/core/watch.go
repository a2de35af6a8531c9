package core

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

const (
	watchPeriod = 250 * time.Millisecond
	// asideAge is when a batch is set aside, and the least age of an overdue step.
	asideAge = time.Second
	// heldAge is how long a partition is held before that is announced.
	heldAge = 3 * time.Second
	// fullWindowAge is how old the oldest batch gets, beside a full window, before that is announced.
	fullWindowAge = 5 * time.Second
)

// A Notice is something that an operator should hear of.
type Notice interface{ notice() }

type (
	// IgnoredMetadata says that the ranges stored with a commit will not be skipped.
	IgnoredMetadata struct {
		Partition record.Partition
		Offset    int64
		Why       error
	}
	// MetadataLimited says that the broker has refused a commit's metadata, which is now kept to Limit bytes.
	MetadataLimited struct{ Limit int }
	// ShortBatch is the first batch that a bound of the buffer cut before its time.
	ShortBatch struct{ Size, BufferedBytes int }
	// Stalled is the oldest batch, once it has held the commit back for too long.
	Stalled struct {
		BatchView
		WindowUsed int
	}
	// StallEnded says that a batch that was Stalled is over.
	StallEnded struct{ Extents []Extent }
	// DrainTimedOut counts the batches that were cancelled at a drain's cutoff.
	DrainTimedOut struct{ Batches int }
	// Moving says that a partition that was announced as Held is no longer.
	Moving struct{ Partition record.Partition }
	// Held describes a partition whose commit is not moving.
	Held struct {
		Partition record.Partition
		Offset    int64
		Since     time.Time
		Cause     Cause
		Err       error
	}
)

func (IgnoredMetadata) notice() {}
func (MetadataLimited) notice() {}
func (ShortBatch) notice()      {}
func (Stalled) notice()         {}
func (StallEnded) notice()      {}
func (DrainTimedOut) notice()   {}
func (Moving) notice()          {}
func (Held) notice()            {}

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
)

// A pace is the smoothed time of the calls that succeed, as TCP has its round trip.
type pace struct{ mean, deviation time.Duration }

func (p *pace) observe(d time.Duration) {
	if p.mean == 0 {
		p.mean = d
	}
	p.deviation += ((d - p.mean).Abs() - p.deviation) / 4
	p.mean += (d - p.mean) / 8
}

// high is a time within which most calls end.
func (p *pace) high() time.Duration { return p.mean + 2*p.deviation }

// watch looks at the batches that have grown old.
func (c *Core) watch(now time.Time) {
	if now.Before(c.watchAt) {
		return
	}
	c.watchAt = now.Add(watchPeriod)
	for _, b := range c.batches {
		if now.Sub(b.Started) < asideAge {
			break
		}
		if !c.cfg.Clamped {
			c.setAside(b)
		}
		if (b.state == calling || b.state == givingUp) && !b.overdue && now.Sub(b.since) >= max(asideAge, 4*c.pace.mean) {
			c.seat.Hang(&b.pass)
			c.change(b, func() { b.overdue = true })
		}
	}
	c.eachHeld(now, func(l *lease, h Held) {
		if !l.announced && now.Sub(h.Since) >= heldAge {
			l.announced = true
			c.notify(h)
		}
	})
	if len(c.batches) == 0 {
		return
	}
	b := c.batches[0]
	patience := c.cfg.StallTimeout
	if c.cfg.Window > 1 && len(c.window) >= c.cfg.Window {
		patience = min(patience, fullWindowAge)
	}
	if !b.stalled && b.worked(now) >= patience {
		b.stalled = true
		c.notify(Stalled{b.view(), len(c.window)})
	}
}

// eachHeld yields the reasons for which live leases are held, the oldest batch first.
func (c *Core) eachHeld(now time.Time, yield func(*lease, Held)) {
	for _, b := range c.batches {
		cause := Retrying
		switch {
		case b.refusals > 0:
			cause = DeadLetters
		case b.overLimit:
			cause = OverLimit
		case b.overdue && now.Sub(b.since) >= heldAge:
			cause = SlowCall
		case b.err == nil || now.Sub(b.Started) < asideAge:
			continue
		}
		for _, p := range b.parts {
			l := p.lease
			if !p.live() || l.ended || l.suspended && cause != SlowCall {
				continue
			}
			held := Held{l.id, l.due, b.Started, cause, b.err}
			if cause == Retrying && p.unhandled != nil {
				held.Cause = NoHandler
				held.Err = p.unhandled
			}
			yield(l, held)
		}
	}
	for _, l := range c.leases {
		if fault := l.commitFault; fault.Err != nil {
			yield(l, Held{l.id, l.committed, fault.Since, CommitFailed, fault.Err})
		}
	}
}

// A View is a copy of what the core knows.
type View struct {
	Totals
	Paused            bool
	Running           int // batches, with those that wait to retry
	WindowUsed, Bytes int
	Oldest            *BatchView
	Stalled           *BatchView  // the oldest that has been at work for StallTimeout
	OverLimit         *BatchView  // the oldest that the dead-letter limit holds
	Leases            []LeaseView // by topic and partition
}

// A BatchView describes a batch that is not over.
type BatchView struct {
	*Batch
	Attempts  int
	Cancelled bool
	Err       error
}

// A LeaseView describes a live lease.
type LeaseView struct {
	Partition record.Partition
	Committed int64
	Suspended bool
	Held      *Held
	Commit    source.Fault
}

func (b *Batch) view() BatchView { return BatchView{b, b.attempts, b.cancelled, b.err} }

// View changes nothing.
func (c *Core) View(now time.Time) View {
	v := View{Totals: c.totals, Paused: c.paused, Running: len(c.batches), WindowUsed: len(c.window), Bytes: c.bytes}
	oldest := func(chosen func(*Batch) bool) *BatchView {
		if i := slices.IndexFunc(c.batches, chosen); i >= 0 {
			return new(c.batches[i].view())
		}
		return nil
	}
	v.Oldest = oldest(func(*Batch) bool { return true })
	v.Stalled = oldest(func(b *Batch) bool { return b.worked(now) >= c.cfg.StallTimeout })
	v.OverLimit = oldest(func(b *Batch) bool { return b.overLimit })
	for _, l := range c.leases {
		v.Leases = append(v.Leases, LeaseView{Partition: l.id, Committed: l.committed, Suspended: l.suspended, Commit: l.commitFault})
	}
	c.eachHeld(now, func(l *lease, h Held) {
		if i, _ := slices.BinarySearchFunc(c.leases, l, byPartition); v.Leases[i].Held == nil {
			v.Leases[i].Held = &h
		}
	})
	return v
}
