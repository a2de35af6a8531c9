package retry

import (
	"cmp"
	"slices"
)

// A Failure is a message that is to be given up on.
type Failure struct {
	Message
	Fault
	Index int // in the batch
	Calls int // that it was in
}

func (it item) failure() Failure { return Failure{it.Message, it.Fault, it.index, it.calls} }

// GivingUp reports whether the next step is to give up on messages. A nil Batch has had no call.
func (b *Batch) GivingUp() bool { return b != nil && len(b.giveUp) > 0 }

// Failures yields the messages to give up on, in order.
func (b *Batch) Failures(yield func(Failure) bool) {
	for _, it := range b.giveUp {
		if !yield(it.failure()) {
			return
		}
	}
}

// Poison has the message that is Alone given up on without a call, as one that was in so many.
func (b *Batch) Poison(err error, calls int) {
	it := b.pieces[0][0]
	it.Fault = Fault{Err: err, Permanent: true}
	it.calls = calls
	b.pieces = b.pieces[1:]
	b.giveUp = []item{it}
	b.poison = true
	b.allowed = false
}

// NeedsAllowance returns how many failures the dead-letter limit has yet to agree to.
func (b *Batch) NeedsAllowance() int {
	if !b.GivingUp() || b.allowed {
		return 0
	}
	return len(b.giveUp)
}

// Allow says that the dead-letter limit agrees to the first n failures. The others run again after
// a pause, in case the sink has been mended. Only a poison message stays, and must be asked for again.
func (b *Batch) Allow(n int) {
	b.overLimit = n < len(b.giveUp)
	b.allowed = n > 0
	if !b.overLimit || b.poison {
		return
	}
	denied := b.giveUp[n:]
	b.giveUp = b.giveUp[:n:n]
	if b.foundBad {
		b.bad -= len(denied)
	}
	for _, it := range denied {
		b.pause = max(b.pause, it.failures, 1)
	}
	others, ofTheSameCall := divide(b.pieces, func(it item) bool { return it.round == b.round })
	again := slices.Concat(append(ofTheSameCall, denied)...)
	slices.SortFunc(again, func(a, b item) int { return cmp.Compare(a.index, b.index) })
	b.pieces = others
	b.putBack(again)
}

// OverLimit reports whether only the dead-letter limit keeps some message from being given up on.
func (b *Batch) OverLimit() bool { return b.overLimit }

// GaveUp takes the positions, among the Failures, of the messages that are now settled. The others
// are tried again after a pause.
func (b *Batch) GaveUp(positions []int) {
	const taken = -1
	for _, position := range positions {
		b.giveUp[position].index = taken
	}
	b.giveUp = slices.DeleteFunc(b.giveUp, func(it item) bool { return it.index == taken })
	b.refusals++
	if !b.GivingUp() {
		b.refusals = 0
	}
}

// Refused reports whether the last try at giving up has left some messages.
func (b *Batch) Refused() bool { return b.refusals > 0 }

// Unhandled returns a partition's first message that would be given up on, if anything took it.
func (b *Batch) Unhandled(partition int) (Failure, bool) {
	f, ok := b.unhandled[partition]
	return f, ok
}

func (b *Batch) noteUnhandled(it item) {
	if b.unhandled == nil {
		b.unhandled = map[int]Failure{}
	}
	if _, noted := b.unhandled[it.Partition]; !noted {
		b.unhandled[it.Partition] = it.failure()
	}
}
