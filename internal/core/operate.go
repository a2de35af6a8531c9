package core

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// The operator's part of the state: pauses, seeks, and where to stop.
type operator struct {
	paused           bool // no new batch of any partition starts
	pausedPartitions func(record.Partition) bool
	seeks            []*Seek

	ends        map[record.Partition]int64 // nil unless the worker is to stop at them
	shortOfEnds []*partition               // and some that have got there since
}

// SetPaused stops or resumes the start of new batches.
func (c *Core) SetPaused(paused bool) { c.operator.paused = paused }

// PausePartitions says for which partitions no call starts, not even a retry, from now on.
func (c *Core) PausePartitions(paused func(record.Partition) bool) {
	c.operator.pausedPartitions = paused
	for _, p := range c.partitions {
		p.paused = paused(p.id)
		if p.paused {
			c.rewind(p)
		}
		c.invalidate(p)
	}
}

func (o *operator) isPaused(id record.Partition) bool {
	return o.pausedPartitions != nil && o.pausedPartitions(id)
}

// SetEnds has each partition read only below its end, and one that has none not at all. Call it before Open.
func (c *Core) SetEnds(ends map[record.Partition]int64) { c.operator.ends = ends }

func (o *operator) stopAt(id record.Partition) int64 {
	if o.ends == nil {
		return buffer.NoEnd
	}
	return o.ends[id]
}

func (o *operator) awaitEnd(p *partition) {
	if o.ends != nil {
		o.shortOfEnds = append(o.shortOfEnds, p)
	}
}

// atEnds reports whether the worker has nothing left to do but commit.
func (o *operator) atEnds() bool {
	for len(o.shortOfEnds) > 0 {
		p := o.shortOfEnds[0]
		if p.state != ended && p.offsets.Watermark() < p.buffer.StopAt() {
			return false
		}
		o.shortOfEnds = o.shortOfEnds[1:]
	}
	return o.ends != nil
}

// A Seek moves a partition. That starts no call, and when the running ones have ended it is
// replaced by one that commits the new position before it delivers anything.
type Seek struct {
	SeekResult // once it is in Ready.Sought

	partition *partition
	direction Direction
	cutoff    time.Time // of the running calls
	moved     bool      // partition is the new one
}

// A SeekResult is how a seek has ended.
type SeekResult struct {
	// Stored says that the broker has acknowledged Offset. Otherwise the partition has ended
	// first, or a later seek has taken over.
	Stored bool
	Offset int64
}

// A Direction is the way in which a seek may move a partition from its lowest unsettled message.
type Direction int

// The directions.
const (
	EitherWay Direction = iota
	Backwards
	Forwards
)

// Seek begins to move a partition to an offset. It returns nil unless the worker is consuming that partition.
func (c *Core) Seek(now time.Time, id record.Partition, offset int64, direction Direction) *Seek {
	p := c.byID[id]
	if p == nil || p.state != consuming {
		return nil
	}
	if !p.seeking && p.refusal == nil && p.barrier.Passed() && p.needsNoSeek(offset, direction) {
		s := &Seek{SeekResult: SeekResult{Stored: true, Offset: p.commit.Committed()}, partition: p}
		c.ready.Sought = append(c.ready.Sought, s)
		return s
	}
	c.endSeeks(func(s *Seek) bool { return s.partition == p })
	s := &Seek{SeekResult: SeekResult{Offset: offset}, partition: p, direction: direction, cutoff: now.Add(c.cfg.DrainTimeout)}
	c.operator.seeks = append(c.operator.seeks, s)
	p.seeking = true
	c.invalidate(p)
	return s
}

// needsNoSeek reports whether p is past a skip to offset, or has yet to deliver all that a replay from there would.
func (p *partition) needsNoSeek(offset int64, direction Direction) bool {
	if direction == Forwards {
		return offset <= p.commit.Committed()
	}
	skipsSome := p.finished != nil && !p.finished.Empty() || p.cuts != nil && p.cuts.EndsAfter(offset)
	undelivered := max(p.buffer.CutEnd(), p.offsets.NextToDispatch())
	return direction == Backwards && offset >= undelivered && !skipsSome
}

func (c *Core) endSeeks(isOver func(*Seek) bool) {
	c.operator.seeks = slices.DeleteFunc(c.operator.seeks, func(s *Seek) bool {
		if !isOver(s) {
			return false
		}
		c.ready.Sought = append(c.ready.Sought, s)
		return true
	})
}

func (c *Core) steerSeeks(now time.Time) {
	c.endSeeks(func(s *Seek) bool {
		p := s.partition
		switch {
		case s.moved:
			s.Stored = p.barrier.Passed()
			return s.Stored || p.state == ended
		case p.state != consuming:
			return true
		}
		if c.awaitCalls(now, s) {
			c.move(now, s)
		}
		return false
	})
}

// awaitCalls reports whether the calls of a seek's partition have ended, or have had their time.
// It cancels those, and the ones that have yet to begin.
func (c *Core) awaitCalls(now time.Time, s *Seek) bool {
	p := s.partition
	if p.sched.Running() == 0 {
		return true
	}
	late := c.alarm.Due(now, s.cutoff)
	for _, b := range c.batches {
		cancellable := b.hasProcessor() && !b.step.cancelled && (late || b.state < calling)
		if cancellable && b.has(func(other *partition) bool { return other == p }) {
			c.cancel(b)
		}
	}
	return late
}

// move replaces the partition of a seek whose calls have ended.
func (c *Core) move(now time.Time, s *Seek) {
	c.collectReleased()
	p := s.partition
	watermark := p.offsets.Watermark()
	pos := p.buffer.Position(watermark)
	wrongWay := s.direction == Backwards && s.Offset > watermark || s.direction == Forwards && s.Offset < watermark
	if !wrongWay {
		pos = source.Position{Partition: p.id, TopicID: pos.TopicID, Offset: s.Offset, Epoch: record.NoEpoch}
	}
	// What a seek goes back for is written again, under new ids.
	keepCuts := int64(buffer.NoEnd)
	if s.direction == Backwards || pos.Offset < watermark {
		keepCuts = s.Offset
	}
	s.Offset = pos.Offset
	s.partition = c.replace(now, p, pos, keepCuts)
	s.moved = true
	if p.crashes.Suspected() && p.buffer.CutEnd() == 0 { // a program that seeks at each start must still count its crashes
		s.partition.crashes = p.crashes.Moved(c.progress(s.partition))
		c.search.suspects = append(c.search.suspects, s.partition)
	}
}
