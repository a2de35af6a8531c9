package buffer

import (
	"container/list"
	"math"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/alarm"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/spans"
)

// A class is the healthy partitions or the stuck ones. Each class has BufferLen to itself, so
// that a partition which is stuck does not take the room of the others.
type class struct {
	line     list.List // of the partitions whose inbox may be admitted, the next in turn first
	admitted int       // messages that wait for a batch
}

func (b *Buffer) classOf(p *Partition) *class {
	if p.status.Stuck {
		return &b.stuck
	}
	return &b.healthy
}

// changeClass takes p out of its class, just before its status changes.
func (b *Buffer) changeClass(p *Partition) {
	b.leaveLine(p)
	moved := p.counted
	if p.status.Stuck {
		moved = -moved
		p.shed = false
		b.stuckOnes = slices.DeleteFunc(b.stuckOnes, func(other *Partition) bool { return other == p })
	} else {
		b.stuckOnes = append(b.stuckOnes, p)
	}
	b.healthy.admitted -= moved
	b.stuck.admitted += moved
}

// recount follows a change of p's admitted messages.
func (b *Buffer) recount(p *Partition) {
	b.classOf(p).admitted += p.Waiting() - p.counted
	p.counted = p.Waiting()
	b.markChanged(p)
}

func (b *Buffer) joinLine(p *Partition, first bool) {
	line := &b.classOf(p).line
	switch {
	case p.turn != nil, p.status.Blocked, len(p.inbox) == 0:
	case first:
		p.turn = line.PushFront(p)
	default:
		p.turn = line.PushBack(p)
	}
}

func (b *Buffer) leaveLine(p *Partition) {
	if p.turn != nil {
		b.classOf(p).line.Remove(p.turn)
		p.turn = nil
	}
}

func (b *Buffer) inboxEmptied(p *Partition) {
	b.inboxes--
	b.leaveLine(p)
	b.markChanged(p)
}

// A Skip is a stretch of a log that has nothing to deliver.
type Skip struct {
	Partition *Partition
	Span      spans.Span
	Expired   bool // retention has deleted it, or some of it
}

// An Admission is what Admit has done.
type Admission struct {
	Partitions  []*Partition // whose inbox has shrunk, or whose offer has changed; one may be listed twice
	Skips       []Skip
	Truncations []Truncation
}

// Admit moves messages from the inboxes to the lanes: a batch's worth for each partition in turn,
// and up to an equal share of BufferLen. It fills in done, whose memory it reuses.
func (b *Buffer) Admit(now time.Time, done *Admission) {
	done.Partitions = done.Partitions[:0]
	done.Skips = done.Skips[:0]
	done.Truncations = done.Truncations[:0]
	b.admitClass(now, &b.healthy, done)
	b.admitClass(now, &b.stuck, done)
	if b.cfg.PerPartition {
		b.reviewFills(now, done)
	}
}

// roomIn returns how many more messages a class may have admitted.
func (b *Buffer) roomIn(c *class) int {
	if b.cfg.PerPartition {
		return math.MaxInt
	}
	return b.cfg.BufferLen - c.admitted
}

func (b *Buffer) admitClass(now time.Time, c *class, done *Admission) {
	for turn := c.line.Front(); turn != nil && b.roomIn(c) > 0; {
		p := turn.Value.(*Partition)
		next := turn.Next()
		if p.Replaying() {
			b.admitRanges(now, p, done)
			b.recount(p)
			done.Partitions = append(done.Partitions, p)
			if len(p.inbox) == 0 {
				b.inboxEmptied(p)
				turn = next
				continue
			}
		}
		wanted := b.nextSlice(p)
		quota := min(wanted, b.roomIn(c))
		if quota <= 0 {
			if b.cfg.PerPartition { // until its next cut, or a long line would be walked for every batch
				b.leaveLine(p)
			}
			turn = next
			continue
		}
		for left := quota; left > 0 && len(p.inbox) > 0; {
			left -= b.admitRun(now, p, left, done)
		}
		b.recount(p)
		done.Partitions = append(done.Partitions, p)
		switch {
		case len(p.inbox) == 0:
			b.inboxEmptied(p)
			turn = next
		case quota == wanted && next != nil: // or else it keeps its turn, for the rest of its batch
			c.line.MoveToBack(turn)
			turn = next
		}
	}
}

// nextSlice returns how many messages p may have admitted in one turn.
func (b *Buffer) nextSlice(p *Partition) int {
	if p.Replaying() {
		return 0
	}
	share := max(b.cfg.ChunkSize, b.cfg.BufferLen/b.inboxes)
	if b.cfg.ByPartition { // more would only take the room of a partition that can run
		share = b.cfg.ChunkSize
	}
	slice := b.cfg.ChunkSize
	if p.Waiting() < slice {
		slice -= p.Waiting()
	}
	return min(slice, share-p.Waiting())
}

// admitRun takes the next run of p's first block, and returns how many messages it has admitted.
func (b *Buffer) admitRun(now time.Time, p *Partition, quota int, done *Admission) int {
	p.skipEmptied(done)
	first := p.inbox[0]
	r, settled := Run{first, first.admitted, min(first.admitted+quota, first.Len())}.splitAt(p.settled)
	first.admitted = r.to
	p.inboxed -= r.Len()
	if first.admitted == first.Len() {
		p.inbox = slices.Delete(p.inbox, 0, 1)
	}
	if r.Len() == 0 || settled {
		done.Skips = append(done.Skips, Skip{p, r.Cover(), first.Reset})
		b.freeRecords(first, r.Len())
		return 0
	}
	since := alarm.Earliest(first.since, now)
	if b.cfg.KeyHash != nil || b.cfg.ChunkBytes > 0 { // each message has its own lane or size
		for m := range r.Singles {
			p.lanes.Add(since, m)
		}
	} else {
		p.lanes.Add(since, r)
	}
	b.charge(p, r.Len()*record.MessageSize)
	return r.Len()
}

// splitAt returns the start of r whose records are all in a set, or all not.
func (r Run) splitAt(set spans.Set) (start Run, inSet bool) {
	if len(set) == 0 || r.Len() == 0 {
		return r, false
	}
	inSet = set.Contains(r.First())
	to := r.from + 1
	for to < r.to && set.Contains(r.block.Offset(to)) == inSet {
		to++
	}
	return Run{r.block, r.from, to}, inSet
}
