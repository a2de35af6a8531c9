package core

import (
	"fmt"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/record"
)

// A Fault is an error, and whether a retry could mend it.
type Fault struct {
	Err       error
	Permanent bool
	Throttled bool // it costs no attempt, and the hold is its pause
	// NotAttempted says that the call left the message out. That costs no attempt either.
	NotAttempted bool
	// Canceled says that a context of the program's own has ended, as one does before a stop.
	Canceled bool
}

// refused reports whether the message was tried and has failed.
func (f Fault) refused() bool { return f.Err != nil && !f.Throttled && !f.NotAttempted }

// ordinary reports whether f is a failure that may pass, and counts as an attempt.
func (f Fault) ordinary() bool { return f.refused() && !f.Permanent }

// A Result is what a call came to. The zero value is success.
type Result struct {
	Fault
	// Each, if set, has a fault or none for each message of the call, in order.
	Each      []Fault
	Hold      time.Duration // if it, or any of Each, is Throttled
	Panicked  bool
	Fatal     bool // it settles nothing, and the gate has been halted
	NotCalled bool // a pause or a cancellation came first
}

// An item is a message of a batch that has not gone through in one call.
type item struct {
	Run          // of one record
	Fault        // in the last call
	attempts int // calls that it was in
	failures int // those that count against MaxRetry
}

// Unhandled is the error of a message that is retried only because nothing takes it.
type Unhandled struct {
	Partition record.Partition
	Offset    int64
	Err       error
}

func (u *Unhandled) Unwrap() error { return u.Err }

func (u *Unhandled) Error() string {
	return fmt.Sprintf("%s/%d offset %d has failed, and is retried because nothing takes failed messages; "+
		"if it can never be written, set WithDeadLetterTopic or WithErrorHandler, or Seek past it: %v", u.Partition.Topic, u.Partition.ID, u.Offset, u.Err)
}

// judge takes the piece that was called off b's list. It puts back what must run
// again, and leaves what succeeded in b.runs.
func (c *Core) judge(now time.Time, b *Batch, res Result) {
	c.itemize(b)
	piece := b.pieces[0]
	for i := range piece {
		it := &piece[i]
		b.part(it.block.lease).unhandled = nil
		it.Fault = res.Fault
		if res.Each != nil {
			it.Fault = res.Each[i]
		}
		if !it.NotAttempted {
			it.attempts++
		}
	}
	if res.Err != nil {
		b.err = res.Err
		if !c.cfg.Clamped {
			c.setAside(b)
		}
	}
	c.weigh(now, b, piece)
	b.pieces = b.pieces[1:]
	b.overLimit = false

	switch bisect := res.Each == nil && res.Permanent && c.cfg.MaxBad > 0; {
	case res.Panicked && !c.cfg.PanicAsError:
		c.spend(b)
		b.panics++
		b.retry = b.panics
		b.putBack(piece)
	case !bisect:
		c.sift(now, b, piece)
	case b.bad == c.cfg.MaxBad:
		rest := slices.Concat(slices.Insert(b.pieces, 0, piece)...)
		b.pieces, b.err = nil, c.cfg.TooManyBad(res.Err)
		for i := range rest {
			rest[i].Fault = Fault{Err: b.err}
		}
		c.sift(now, b, rest)
	case len(piece) == 1:
		c.sift(now, b, piece)
		b.bad += len(b.giveUp)
	default:
		half := len(piece) / 2
		b.pieces = slices.Insert(b.pieces, 0, piece[:half:half], piece[half:])
	}
}

// weigh notes what a call says about the sink and about each lease.
func (c *Core) weigh(now time.Time, b *Batch, piece []item) {
	var written []Run
	for _, it := range piece {
		if it.Err == nil {
			written = append(written, it.Run)
		} else if l := it.block.lease; b.attempts == 1 && it.ordinary() {
			l.failing = true
			l.reach = 0
		}
	}
	if written != nil {
		c.succeeded(now, b, written)
	}
}

// succeeded notes that the sink has taken messages in b's call.
func (c *Core) succeeded(now time.Time, b *Batch, written []Run) {
	c.successes++
	c.spenders = 0
	c.pace.observe(now.Sub(b.since))
	for _, r := range written {
		l := r.block.lease
		// change has taken b out of the count
		l.failing = false
		l.reach = l.running + 2
	}
}

// spend reports whether a call of b that failed whole costs an attempt.
func (c *Core) spend(b *Batch) bool {
	if !c.spends(b) && !c.outage() {
		b.spentAt = c.successes + 1
		c.spenders++
	}
	return c.spends(b)
}

// sift sorts a piece by its items' faults. Once a message of a lane has failed,
// the later ones run again after it, and none is given up on before its turn.
func (c *Core) sift(now time.Time, b *Batch, piece []item) {
	var (
		again            []item
		failed, unsolved = map[laneID]bool{}, map[laneID]bool{}
		refused          = slices.ContainsFunc(piece, func(it item) bool { return it.ordinary() })
		counts           = !refused || slices.ContainsFunc(piece, func(it item) bool { return it.Err == nil }) || c.spend(b)
	)
	for _, it := range piece {
		id := c.laneOf(it.Run)
		hopeless := false
		if it.Err != nil {
			failed[id] = id.lane != 0
		}
		if it.refused() {
			it.failures += count(counts)
			hopeless = it.Permanent || c.cfg.MaxRetry >= 0 && it.failures > c.cfg.MaxRetry
			if hopeless && !unsolved[id] {
				hopeless = c.mayGiveUp(now, b, it)
			}
			if !hopeless && counts {
				b.retry = max(b.retry, it.failures)
			} else if !hopeless {
				b.retry = b.attempts // so that probes back off too
			}
		}
		switch {
		case hopeless && !unsolved[id]:
			b.giveUp = append(b.giveUp, it)
		case it.Err != nil || failed[id]:
			again = append(again, it)
			unsolved[id] = id.lane != 0
		default:
			b.runs = append(b.runs, it.Run)
		}
	}
	stalled := len(again) == len(piece) && !slices.ContainsFunc(piece, func(it item) bool { return it.refused() || it.Throttled })
	if stalled { // the call only left messages out, and would do so again at once
		b.retry = b.attempts
	}
	if len(again) > 0 {
		b.putBack(again)
	}
}

// mayGiveUp reports whether a message that no retry is owed may be given up on now. If not,
// it notes why on b.
func (c *Core) mayGiveUp(now time.Time, b *Batch, it item) bool {
	if it.block.lease.leaving && !it.Permanent {
		return false // the stop itself may be the cause, so the next owner tries again
	}
	if !c.cfg.CanGiveUp {
		if p := b.part(it.block.lease); p.unhandled == nil {
			p.unhandled = &Unhandled{it.Partition(), it.first(), it.Err}
		}
		return false
	}
	if !c.seat.GiveUp(now) {
		b.overLimit = true
		return false
	}
	return true
}

// putBack has messages run again, before the rest of their partitions. What bisection has
// left of other partitions goes first, or a piece that keeps failing would hold those too.
func (b *Batch) putBack(again []item) {
	failing := map[*lease]bool{}
	for _, it := range again {
		failing[it.block.lease] = true
	}
	others, own := divide(b.pieces, func(l *lease) bool { return failing[l] })
	b.pieces = slices.Concat(others, [][]item{again}, own)
}

// divide takes the messages of the chosen leases out of pieces. Both results keep their order, and have no empty piece.
func divide(pieces [][]item, chosen func(*lease) bool) (others, own [][]item) {
	for _, piece := range pieces {
		others = append(others, slices.DeleteFunc(slices.Clone(piece), func(it item) bool { return chosen(it.block.lease) }))
		own = append(own, slices.DeleteFunc(piece, func(it item) bool { return !chosen(it.block.lease) }))
	}
	empty := func(piece []item) bool { return len(piece) == 0 }
	return slices.DeleteFunc(others, empty), slices.DeleteFunc(own, empty)
}

func runsOf(items []item) []Run {
	runs := make([]Run, len(items))
	for i, it := range items {
		runs[i] = it.Run
	}
	return joined(runs)
}
