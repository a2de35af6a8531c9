package worker

import (
	"math"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/spans"
)

// A partition is the state of one partition in one generation.
//
// committed ≤ due ≤ frontier, and everything below due is settled.
type partition struct {
	id   record.Partition
	lane uint64

	inbox   []*block // received, and not wholly admitted
	waiting int      // messages in the accumulator

	frontier   int64     // the lowest offset that is neither dispatched nor known to need no work
	dispatched spans.Set // what is so above the frontier
	top        int64     // the end of the highest message dispatched

	due       int64 // released by the ordered queue
	committed int64 // acknowledged by the broker
	dirty     bool  // listed for the next commit
	// pinning holds back admission until the broker has acknowledged a commit,
	// because what it has stored must not survive a delivery.
	pinning bool
	// void says that the position was reset backwards, and a new partition has
	// taken this one's place. Its checkpoints would undo the reset.
	void bool

	finished *finished // nil without SkipFinished
}

// cover notes that the offsets of span are dispatched or need no work.
func (p *partition) cover(span spans.Span) {
	p.dispatched.Add(span)
	p.frontier = p.dispatched.Next(p.frontier)
	p.dispatched.Clip(spans.Span{From: p.frontier, To: math.MaxInt64})
}

// A block is a record.Block that the worker holds.
type block struct {
	*record.Block
	partition *partition
	admitted  int // records before this index have left the inbox
	unsettled int // the block's memory is held until this is 0
}
