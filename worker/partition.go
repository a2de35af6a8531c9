package worker

import (
	"iter"
	"math"
	"slices"

	"github.com/segmentio/kafka-go"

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

// A message refers to a record. The worker moves these, and builds a
// kafka.Message only for a call.
type message struct {
	block *block
	index int
}

func (m message) offset() int64 { return m.block.Offset(m.index) }
func (m message) bytes() int    { return m.block.Bytes(m.index) }

// A run is consecutive records of one block.
type run struct {
	block    *block
	from, to int
}

func (r run) cover() spans.Span { return r.block.Cover(r.from, r.to) }

func runs(messages []message) iter.Seq[run] {
	return func(yield func(run) bool) {
		for rest := messages; len(rest) > 0; {
			first, n := rest[0], 1
			for n < len(rest) && rest[n] == (message{first.block, first.index + n}) {
				n++
			}
			if !yield(run{first.block, first.index, first.index + n}) {
				return
			}
			rest = rest[n:]
		}
	}
}

// An extent is the first and last offset that a batch has of one partition.
type extent struct {
	partition   *partition
	first, last int64
}

func extend(extents []extent, r run) []extent {
	p, last := r.block.partition, r.block.Offset(r.to-1)
	if i := slices.IndexFunc(extents, func(e extent) bool { return e.partition == p }); i >= 0 {
		extents[i].last = last
		return extents
	}
	return append(extents, extent{p, r.block.Offset(r.from), last})
}

func extentsOf(messages []message) (extents []extent) {
	for r := range runs(messages) {
		extents = extend(extents, r)
	}
	return extents
}

// materialize returns a new slice, which the receiver may keep or change.
func materialize(messages []message) []kafka.Message {
	out := make([]kafka.Message, len(messages))
	rest := out
	for r := range runs(messages) {
		r.block.Fill(rest[:r.to-r.from], r.from)
		rest = rest[r.to-r.from:]
	}
	return out
}
