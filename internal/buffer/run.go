package buffer

import (
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/spans"
)

// A Run is consecutive records of one block. The worker moves these, and builds
// a kafka.Message only for a call. Any goroutine may use a Run until it is released.
type Run struct {
	block    *block
	from, to int
}

// Len returns the number of records.
func (r Run) Len() int { return r.to - r.from }

// Partition returns that of the records.
func (r Run) Partition() record.Partition { return r.block.Partition }

// First returns the offset of the first record.
func (r Run) First() int64 { return r.block.Offset(r.from) }

// Last returns the offset of the last record.
func (r Run) Last() int64 { return r.block.Offset(r.to - 1) }

// Time returns the timestamp of the first record.
func (r Run) Time() time.Time { return r.block.Time(r.from) }

// Epoch returns that of the leader that wrote the records.
func (r Run) Epoch() int32 { return r.block.LeaderEpoch }

// Cover returns the offsets of the records, with the gaps beside them. The covers of a partition's
// runs tile its log, so nothing ever has to compute "the last offset + 1".
func (r Run) Cover() spans.Span { return r.block.Cover(r.from, r.to) }

// Covers returns the Cover of each of runs, as a set. It reuses the memory of set.
func Covers(set spans.Set, runs []Run) spans.Set {
	set = slices.Grow(set[:0], len(runs))
	for _, r := range runs {
		set = append(set, r.Cover())
	}
	return spans.Of(set)
}

func (r Run) bytes() (n int) {
	for i := r.from; i < r.to; i++ {
		n += r.block.Bytes(i)
	}
	return n
}

func (r Run) split(n int) (head, rest Run) {
	return Run{r.block, r.from, r.from + n}, Run{r.block, r.from + n, r.to}
}

// Singles yields a run for each record.
func (r Run) Singles(yield func(Run) bool) {
	for i := r.from; i < r.to; i++ {
		if !yield(Run{r.block, i, i + 1}) {
			return
		}
	}
}

// Singles yields a run for each record of runs.
func Singles(runs []Run) iter.Seq[Run] {
	return func(yield func(Run) bool) {
		for _, r := range runs {
			for m := range r.Singles {
				if !yield(m) {
					return
				}
			}
		}
	}
}

// Join merges the runs that follow on from each other, in place.
func Join(runs []Run) []Run {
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

// An Extent is the first and last offset that a batch has of one partition.
type Extent struct {
	Partition   record.Partition
	First, Last int64
}

// Extents are those of one batch.
type Extents []Extent

// String is for a log line: "orders/3 100-299, orders/4 0-9".
func (extents Extents) String() string {
	parts := make([]string, len(extents))
	for i, e := range extents {
		parts[i] = fmt.Sprintf("%s/%d %d-%d", e.Partition.Topic, e.Partition.ID, e.First, e.Last)
	}
	return strings.Join(parts, ", ")
}

// ExtentsOf returns those of runs that come partition by partition.
func ExtentsOf(runs []Run) (extents Extents) {
	for _, r := range runs {
		if n := len(extents); n > 0 && extents[n-1].Partition == r.block.Partition {
			extents[n-1].Last = r.Last()
		} else {
			extents = append(extents, Extent{r.block.Partition, r.First(), r.Last()})
		}
	}
	return extents
}
