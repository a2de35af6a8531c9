package retry

import "slices"

// A Fault is an error, and what kind it is. The zero value is no fault.
type Fault struct {
	Err       error
	Permanent bool // no retry can mend it
	Throttled bool // the sink asks for a pause; that costs no attempt
	// NotAttempted says that the call left the message out. That costs no attempt either.
	NotAttempted bool
	// Canceled says that a context of the program's own has ended, as one does before a stop.
	Canceled bool
}

// refused reports whether the message was tried and has failed.
func (f Fault) refused() bool { return f.Err != nil && !f.Throttled && !f.NotAttempted }

// Ordinary reports whether f is a failure that may pass, and counts as an attempt.
func (f Fault) Ordinary() bool { return f.refused() && !f.Permanent }

// An Answer is what the processor has said of a call.
type Answer struct {
	Fault
	// Each, if it is set, has a fault or none for each message of the call, in order.
	Each     []Fault
	Panicked bool
}

// Of returns the fault of the message at a position in the call.
func (a Answer) Of(position int) Fault {
	if a.Each != nil {
		return a.Each[position]
	}
	return a.Fault
}

// A Call is the circumstances of an answer.
type Call struct {
	Number int // among the calls of the batch, from 1
	// Probe says that the sink is down, and that this call does not count against MaxRetry.
	Probe bool
	// Draining reports whether a partition is being given up. An ordinary failure is then left
	// to its next owner, because the stop itself may be the cause.
	Draining func(partition int) bool
}

// FailsWhole reports whether an answer looks like an outage: it writes nothing, and may pass.
func (b *Batch) FailsWhole(a Answer) bool {
	if a.Each == nil {
		return a.Ordinary() || b.bisects(a) && b.bad == b.policy.MaxBad
	}
	wroteSome := slices.ContainsFunc(a.Each, func(f Fault) bool { return f.Err == nil })
	return !wroteSome && slices.ContainsFunc(a.Each, Fault.Ordinary)
}

func (b *Batch) bisects(a Answer) bool { return a.Each == nil && a.Permanent && b.policy.MaxBad > 0 }

// Apply takes the answer to the call that Next gave. It returns the positions in that call of the
// messages that are written and need not run again, and the error to report for the batch.
func (b *Batch) Apply(a Answer, call Call) (written []int, err error) {
	piece := b.pieces[0]
	b.pieces = b.pieces[1:]
	b.round++
	for i := range piece {
		it := &piece[i]
		it.Fault = a.Of(i)
		if !it.NotAttempted {
			it.calls++
		}
		delete(b.unhandled, it.Partition)
	}

	err = a.Err
	b.foundBad = false
	switch {
	case a.Panicked && !b.policy.PanicAsError:
		b.panics++
		b.pause = b.panics
		b.putBack(piece)
	case b.policy.Whole && a.Each == nil && a.Ordinary():
		b.pause = call.Number
		b.putBack(piece)
	case !b.bisects(a):
		written = b.splitByOutcome(piece, call)
	case b.bad == b.policy.MaxBad:
		err = b.policy.TooManyBad(err)
		b.failTheRest(piece, err, call)
	case len(piece) == 1:
		b.splitByOutcome(piece, call)
		b.bad += len(b.giveUp)
		b.foundBad = true
	default:
		half := len(piece) / 2
		b.pieces = slices.Insert(b.pieces, 0, piece[:half:half], piece[half:])
	}
	b.overLimit = b.overLimit && b.GivingUp()
	return written, err
}

// failTheRest ends a bisection, with an ordinary failure for every message that is left.
func (b *Batch) failTheRest(piece []item, err error, call Call) {
	rest := slices.Concat(slices.Insert(b.pieces, 0, piece)...)
	b.pieces = nil
	for i := range rest {
		rest[i].Fault = Fault{Err: err}
	}
	b.splitByOutcome(rest, call)
}

// splitByOutcome sorts a piece by the faults of its messages. Once a message of a lane has failed,
// the later ones run again after it, and none is given up on before its turn.
func (b *Batch) splitByOutcome(piece []item, call Call) (written []int) {
	var again []item
	failed := map[Message]bool{}    // lanes in which a message has failed
	runsAgain := map[Message]bool{} // lanes in which one will run again
	tried := false
	b.allowed = false
	b.poison = false
	for position, it := range piece {
		it.round = b.round
		tried = tried || it.refused() || it.Throttled
		if it.Err != nil && it.Lane != 0 {
			failed[it.Message] = true
		}
		if it.refused() && !call.Probe {
			it.failures++
		}
		switch spent := b.spent(it); {
		case it.Err == nil && !failed[it.Message]:
			written = append(written, position)
			continue
		case spent && runsAgain[it.Message]: // it waits for its turn, and asks for no pause
		case spent && b.mayGiveUp(it, call):
			b.giveUp = append(b.giveUp, it)
			continue
		case it.refused() && call.Probe:
			b.pause = call.Number // so that probes back off too
		case it.refused():
			b.pause = max(b.pause, it.failures)
		}
		again = append(again, it)
		if it.Lane != 0 {
			runsAgain[it.Message] = true
		}
	}
	if len(again) == len(piece) && !tried { // the call only left messages out, and would do so again at once
		b.pause = call.Number
	}
	if len(again) > 0 {
		b.putBack(again)
	}
	return written
}

// spent reports whether a message has failed, and is owed no retry.
func (b *Batch) spent(it item) bool {
	outOfRetries := b.policy.MaxRetry >= 0 && it.failures > b.policy.MaxRetry
	return it.refused() && (it.Permanent || outOfRetries)
}

func (b *Batch) mayGiveUp(it item, call Call) bool {
	if !it.Permanent && call.Draining(it.Partition) {
		return false
	}
	if !b.policy.CanGiveUp {
		b.noteUnhandled(it)
		return false
	}
	return true
}
