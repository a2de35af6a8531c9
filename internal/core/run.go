package core

import (
	"iter"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/spans"
)

// A Run is consecutive records of one block. The worker moves these, and builds
// a kafka.Message only for a call. Any goroutine may use the exported functions.
type Run struct {
	block    *block
	from, to int
}

// Len returns the number of records.
func (r Run) Len() int { return r.to - r.from }

// Partition returns that of the records.
func (r Run) Partition() record.Partition { return r.block.Partition }

func (r Run) first() int64      { return r.block.Offset(r.from) }
func (r Run) last() int64       { return r.block.Offset(r.to - 1) }
func (r Run) cover() spans.Span { return r.block.Cover(r.from, r.to) }

func (r Run) bytes() (n int) {
	for i := r.from; i < r.to; i++ {
		n += r.block.Bytes(i)
	}
	return n
}

func (r Run) split(n int) (head, rest Run) {
	return Run{r.block, r.from, r.from + n}, Run{r.block, r.from + n, r.to}
}

// singles yields a run for each record.
func (r Run) singles(yield func(Run) bool) {
	for i := r.from; i < r.to; i++ {
		if !yield(Run{r.block, i, i + 1}) {
			return
		}
	}
}

// joined merges the runs that follow on from each other, in place.
func joined(runs []Run) []Run {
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

// Count returns the number of records in runs.
func Count(runs []Run) (n int) {
	for _, r := range runs {
		n += r.Len()
	}
	return n
}

// Messages returns a new slice, which the receiver may keep or change.
func Messages(runs []Run) []kafka.Message {
	out := make([]kafka.Message, Count(runs))
	Fill(out, runs)
	return out
}

// Fill sets msgs, which must be zero, to the records of runs.
func Fill(msgs []kafka.Message, runs []Run) {
	for _, r := range runs {
		r.block.Fill(msgs[:r.Len()], r.from)
		msgs = msgs[r.Len():]
	}
}

// Checksum covers the bytes of the records in runs.
func Checksum(runs []Run) (sum uint32) {
	for _, r := range runs {
		for i := r.from; i < r.to; i++ {
			sum = r.block.Checksum(sum, i)
		}
	}
	return sum
}

// Places yields the partition and offset of each record in runs.
func Places(runs []Run) iter.Seq2[record.Partition, int64] {
	return func(yield func(record.Partition, int64) bool) {
		for _, r := range runs {
			for i := r.from; i < r.to; i++ {
				if !yield(r.block.Partition, r.block.Offset(i)) {
					return
				}
			}
		}
	}
}

// An Extent is the first and last offset that a batch has of one partition.
type Extent struct {
	Partition   record.Partition
	First, Last int64
}

// Extents returns those of runs that come partition by partition.
func Extents(runs []Run) (extents []Extent) {
	for _, r := range runs {
		if n := len(extents); n > 0 && extents[n-1].Partition == r.block.Partition {
			extents[n-1].Last = r.last()
		} else {
			extents = append(extents, Extent{r.block.Partition, r.first(), r.last()})
		}
	}
	return extents
}
