// Package retry follows the messages of one batch that has not gone through in a single call. It
// takes each call's answer, and says what is written, what runs again and what is given up on.
//
// It knows a message only by its index in the batch. Each unsettled message is either in a piece,
// which is the messages of one call to come, or in the list to give up on. That list goes first.
package retry

import "slices"

// Policy is validated.
type Policy struct {
	MaxRetry     int // negative for no limit
	MaxBad       int // 0 for no bisection
	PanicAsError bool
	// CanGiveUp says that something takes the messages that are given up on. Without that,
	// they are retried for ever.
	CanGiveUp bool
	// Whole says that a call which fails as a whole may have written everything. Unless the failure is
	// permanent, the same call is then made again, whatever MaxRetry is. MaxBad must be 0.
	Whole bool
	// TooManyBad turns a permanent error into the ordinary one for a batch that is past MaxBad.
	TooManyBad func(error) error
}

// A Message is what must be known of a message to keep its order.
type Message struct {
	Partition int    // any number that tells the batch's partitions apart
	Lane      uint64 // messages of one partition and lane keep their order; 0 is no lane
}

type item struct {
	Message
	Fault        // in its last call
	index    int // in the batch
	calls    int // that it was in
	failures int // those that count against MaxRetry
	round    int // the last answer that was about it
}

// A Batch is the attempts of one batch. It is not safe for concurrent use.
type Batch struct {
	policy *Policy
	pieces [][]item
	giveUp []item

	round    int // counts the answers
	pause    int // if positive, the attempt after which the next call must wait
	refusals int // the same for the next try at giving up
	panics   int
	bad      int // messages that bisection has found

	foundBad  bool // the last answer has added giveUp to bad
	poison    bool // giveUp has a message that must not be called again
	allowed   bool // the dead-letter limit has agreed to giveUp
	overLimit bool
	unhandled map[int]Failure // by partition
}

// New returns a batch whose next call has all of its messages.
func New(policy *Policy, messages []Message) *Batch {
	piece := make([]item, len(messages))
	for i, m := range messages {
		piece[i] = item{Message: m, index: i}
	}
	return &Batch{policy: policy, pieces: [][]item{piece}}
}

// Done reports whether no message is left.
func (b *Batch) Done() bool { return len(b.pieces) == 0 && len(b.giveUp) == 0 }

// Left yields the messages that are left, in no order.
func (b *Batch) Left(yield func(index int) bool) {
	for _, piece := range append(slices.Clip(b.pieces), b.giveUp) {
		for _, it := range piece {
			if !yield(it.index) {
				return
			}
		}
	}
}

// Next returns the messages of the next call. There must be none to give up on.
func (b *Batch) Next() []int {
	indexes := make([]int, len(b.pieces[0]))
	for i, it := range b.pieces[0] {
		indexes[i] = it.index
	}
	return indexes
}

// Pause returns the number of the attempt after which the next step must wait, or 0 if it need not.
func (b *Batch) Pause() int {
	if b.GivingUp() {
		return b.refusals
	}
	return b.pause
}

// Begin says that the next call starts, and reports whether it follows a pause.
func (b *Batch) Begin() (paused bool) {
	paused = b.pause > 0
	b.pause = 0
	return paused
}

// Split divides the next call into calls of the given sizes, which add up to it.
func (b *Batch) Split(sizes []int) {
	rest := b.pieces[0]
	var pieces [][]item
	for _, size := range sizes {
		pieces = append(pieces, rest[:size:size])
		rest = rest[size:]
	}
	b.pieces = slices.Replace(b.pieces, 0, 1, pieces...)
}

// Alone returns the message of the next call, if that has only one and nothing is to be given up
// on first. fresh says that the message has not come back from a call yet.
func (b *Batch) Alone() (index int, fresh, ok bool) {
	if b.GivingUp() || len(b.pieces) == 0 || len(b.pieces[0]) > 1 {
		return 0, false, false
	}
	it := b.pieces[0][0]
	return it.index, it.calls == 0, true
}

// Drop takes out the messages of the chosen partitions, and returns them. They are not settled.
func (b *Batch) Drop(chosen func(partition int) bool) (dropped []int) {
	drop := func(it item) bool {
		if chosen(it.Partition) {
			dropped = append(dropped, it.index)
			delete(b.unhandled, it.Partition)
			return true
		}
		return false
	}
	b.giveUp = slices.DeleteFunc(b.giveUp, drop)
	for i, piece := range b.pieces {
		b.pieces[i] = slices.DeleteFunc(piece, drop)
	}
	b.pieces = slices.DeleteFunc(b.pieces, empty)
	return dropped
}

// Postpone moves the messages of the chosen partitions behind all the others. Each partition's
// messages keep their order.
func (b *Batch) Postpone(chosen func(partition int) bool) {
	b.pieces = slices.Concat(divide(b.pieces, func(it item) bool { return chosen(it.Partition) }))
}

// putBack has messages run again, before the rest of their partitions. What bisection has left of
// other partitions goes first, or a piece that keeps failing would hold those too.
func (b *Batch) putBack(again []item) {
	failing := map[int]bool{}
	for _, it := range again {
		failing[it.Partition] = true
	}
	others, own := divide(b.pieces, func(it item) bool { return failing[it.Partition] })
	b.pieces = slices.Concat(others, [][]item{again}, own)
}

// divide takes the chosen messages out of pieces. Both results keep their order, and have no empty piece.
func divide(pieces [][]item, chosen func(item) bool) (others, own [][]item) {
	for _, piece := range pieces {
		others = append(others, slices.DeleteFunc(slices.Clone(piece), chosen))
		own = append(own, slices.DeleteFunc(piece, func(it item) bool { return !chosen(it) }))
	}
	return slices.DeleteFunc(others, empty), slices.DeleteFunc(own, empty)
}

func empty(piece []item) bool { return len(piece) == 0 }
