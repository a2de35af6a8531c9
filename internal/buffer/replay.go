package buffer

import (
	"math"
	"sort"
	"time"

	"github.com/kqbatch/kqbatch/internal/spans"
)

// A Range is a batch that an earlier owner has cut under Repeatable. It begins where the one before it ends.
//
// A partition that has ranges admits one at a time, whatever ChunkSize and ChunkBytes are, and
// offers it only when it is whole. One that is finished is read whole too, before it is skipped:
// only its last record shows that the log still has what was written.
type Range struct {
	To       int64
	Epoch    int32 // of the leader that wrote its last record
	Finished bool
}

// contradicts reports whether some of a range's offsets now have other records than when it was cut.
func (r Range) contradicts(run Run) bool {
	epoch := run.block.LeaderEpoch
	return epoch > r.Epoch || epoch != r.Epoch && run.Last() == r.To-1
}

// A Truncation says that a partition's log has been written again inside a range. That range and
// the later ones are dropped, and their messages are offered like any others.
type Truncation struct {
	Partition *Partition
	Range     Range
}

// Replay has a partition that has just been opened offer ranges first.
func (b *Buffer) Replay(p *Partition, ranges []Range) {
	p.ranges = ranges
	if len(ranges) > 0 {
		p.rangesEnd = ranges[len(ranges)-1].To
	}
	for i, r := range ranges {
		begun := p.next < p.stopAt && (i == 0 || ranges[i-1].To < p.stopAt)
		if begun && r.To >= p.stopAt { // a range is never delivered in part
			p.stopAt = r.To
			return
		}
	}
}

// Replaying reports whether p's next batch is a Range.
func (p *Partition) Replaying() bool { return len(p.ranges) > 0 }

// CutRange takes the range that p offers, and returns its end.
func (b *Buffer) CutRange(p *Partition) (_ Part, to int64) {
	to = p.ranges[0].To
	taken, _ := p.lanes.Take(math.MaxInt, math.MaxInt)
	p.ranges = p.ranges[1:]
	for p.Replaying() && p.rangeAdmitted() { // which has no message left
		p.ranges = p.ranges[1:]
	}
	return b.part(p, taken), to
}

// rangeAdmitted reports whether no message of p's first range is still to be fetched or admitted.
func (p *Partition) rangeAdmitted() bool {
	to := p.ranges[0].To
	if len(p.inbox) == 0 {
		return p.next >= to
	}
	first := p.inbox[0]
	return first.Len() > 0 && first.Offset(first.admitted) >= to
}

// admitRanges admits up to the end of the first range that has something to deliver.
func (b *Buffer) admitRanges(now time.Time, p *Partition, done *Admission) {
	for p.Replaying() {
		r := p.ranges[0]
		switch {
		case p.rangeAdmitted() && (r.Finished || p.Waiting() == 0):
			b.skipWaiting(p, done)
			p.ranges = p.ranges[1:]
		case p.rangeAdmitted(), len(p.inbox) == 0:
			return
		default:
			first := p.inbox[0]
			end := sort.Search(first.Len(), func(i int) bool { return first.Offset(i) >= r.To })
			if run := (Run{first, first.admitted, end}); run.Len() > 0 && r.contradicts(run) {
				done.Truncations = append(done.Truncations, Truncation{p, r})
				p.ranges = nil
				return
			}
			b.admitRun(now, p, end-first.admitted, done)
		}
	}
}

// skipEmptied skips what the ranges have of the gap that p's first block begins with. That would
// otherwise go with the block's first record, which cannot be cut while they fill the metadata.
func (p *Partition) skipEmptied(done *Admission) {
	first := p.inbox[0]
	if first.Span.From >= p.rangesEnd || first.admitted > 0 || first.Len() == 0 {
		return
	}
	gap := spans.Span{From: first.Span.From, To: min(first.Offset(0), p.rangesEnd)}
	if gap.From < gap.To {
		done.Skips = append(done.Skips, Skip{Partition: p, Span: gap})
		first.Span.From = gap.To
	}
}

func (b *Buffer) skipWaiting(p *Partition, done *Admission) {
	p.lanes.DeleteFunc(func(r Run) bool {
		done.Skips = append(done.Skips, Skip{Partition: p, Span: r.Cover()})
		b.free(r)
		return true
	})
}
