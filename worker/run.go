package worker

import (
	"slices"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/spans"
)

// A run is consecutive records of one block. The worker moves these, and builds
// a kafka.Message only for a call.
type run struct {
	block    *block
	from, to int
}

func (r run) len() int          { return r.to - r.from }
func (r run) first() int64      { return r.block.Offset(r.from) }
func (r run) last() int64       { return r.block.Offset(r.to - 1) }
func (r run) cover() spans.Span { return r.block.Cover(r.from, r.to) }

func (r run) bytes() (n int) {
	for i := r.from; i < r.to; i++ {
		n += r.block.Bytes(i)
	}
	return n
}

func (r run) split(n int) (head, rest run) {
	return run{r.block, r.from, r.from + n}, run{r.block, r.from + n, r.to}
}

// singles yields a run for each record.
func (r run) singles(yield func(run) bool) {
	for i := r.from; i < r.to; i++ {
		if !yield(run{r.block, i, i + 1}) {
			return
		}
	}
}

// joined merges the runs that follow on from each other, in place.
func joined(runs []run) []run {
	out := runs[:0]
	for _, r := range runs {
		if n := len(out); n > 0 && out[n-1].block == r.block && out[n-1].to == r.from {
			out[n-1].to = r.to
		} else {
			out = append(out, r)
		}
	}
	return out
}

func count(runs []run) (n int) {
	for _, r := range runs {
		n += r.len()
	}
	return n
}

// materialize returns a new slice, which the receiver may keep or change.
func materialize(runs []run) []kafka.Message {
	out := make([]kafka.Message, count(runs))
	rest := out
	for _, r := range runs {
		r.block.Fill(rest[:r.len()], r.from)
		rest = rest[r.len():]
	}
	return out
}

// An extent is the first and last offset that a batch has of one partition.
type extent struct {
	partition   *partition
	first, last int64
}

func extentsOf(runs []run) (extents []extent) {
	for _, r := range runs {
		p := r.block.partition
		if i := slices.IndexFunc(extents, func(e extent) bool { return e.partition == p }); i >= 0 {
			extents[i].last = r.last()
		} else {
			extents = append(extents, extent{p, r.first(), r.last()})
		}
	}
	return extents
}
