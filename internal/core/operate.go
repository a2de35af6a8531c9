package core

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// The operator's part of the state: which partitions are paused, and which are being moved.
type operator struct {
	paused    bool // no new batch of any partition
	suspended func(record.Partition) bool
	seeks     []*Seek
}

// A Seek moves a partition. Its lease starts no call, and when the running ones have ended
// it is replaced by one that is pinned at the new position.
type Seek struct {
	SeekResult // once it is in Ready.Sought

	lease     *lease
	direction Direction
	cutoff    time.Time // of the running calls
	moved     bool      // lease is the new one
}

// A SeekResult is how a seek has ended.
type SeekResult struct {
	// Stored says that the broker has acknowledged Offset. Otherwise the lease has ended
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

// SetPaused stops or resumes the start of new batches.
func (c *Core) SetPaused(paused bool) { c.paused = paused }

// Suspend says for which partitions no call starts, not even a retry, from now on.
func (c *Core) Suspend(suspended func(record.Partition) bool) {
	c.suspended = suspended
	for _, l := range c.leases {
		l.suspended = suspended(l.id)
		if l.suspended {
			c.rewind(l)
		}
		c.stir(l)
	}
}

// stopped reports whether no call may start with a message of l.
func (l *lease) stopped() bool { return l.suspended || l.seeking }

// sideline moves the messages of stopped leases behind all the others of a resting batch.
// Each lease's messages keep their order.
func (b *Batch) sideline() {
	if !slices.ContainsFunc(b.parts, func(p part) bool { return p.live() && p.lease.stopped() }) {
		return
	}
	b.pieces = slices.Concat(divide(b.pieces, (*lease).stopped))
}

// Seek begins to move a partition to an offset. It returns nil unless the partition has
// a lease that is not being drained.
func (c *Core) Seek(now time.Time, id record.Partition, offset int64, direction Direction) *Seek {
	l := c.byID[id]
	if l == nil || l.leaving {
		return nil
	}
	if !l.seeking && !l.pinning && l.needsNoSeek(offset, direction) {
		s := &Seek{SeekResult: SeekResult{Stored: true, Offset: l.committed}, lease: l}
		c.ready.Sought = append(c.ready.Sought, s)
		return s
	}
	c.endSeeks(func(s *Seek) bool { return s.lease == l })
	s := &Seek{SeekResult: SeekResult{Offset: offset}, lease: l, direction: direction, cutoff: now.Add(c.cfg.DrainTimeout)}
	l.seeking = true
	c.seeks = append(c.seeks, s)
	c.stir(l)
	return s
}

// needsNoSeek reports whether l is past a skip to offset, or has yet to deliver all that a replay from there would.
func (l *lease) needsNoSeek(offset int64, direction Direction) bool {
	if direction == Forwards {
		return offset <= l.committed
	}
	skipsSome := l.finished != nil && len(l.finished.inherited)+len(l.finished.settled) > 0
	return direction == Backwards && offset >= max(l.top, l.frontier) && !skipsSome
}

func (c *Core) endSeeks(over func(*Seek) bool) {
	c.seeks = slices.DeleteFunc(c.seeks, func(s *Seek) bool {
		if !over(s) {
			return false
		}
		c.ready.Sought = append(c.ready.Sought, s)
		return true
	})
}

func (c *Core) steerSeeks(now time.Time) {
	c.endSeeks(func(s *Seek) bool {
		l := s.lease
		switch {
		case s.moved:
			s.Stored = !l.pinning
			return s.Stored || l.ended
		case l.ended || l.leaving:
			return true
		}
		late := l.running > 0 && c.due(now, s.cutoff)
		for _, b := range c.batches {
			if b.hasProcessor() && !b.cancelled && (late || b.state < calling) && slices.ContainsFunc(b.parts, func(p part) bool { return p.live() && p.lease == l }) {
				c.cancel(b)
			}
		}
		if l.running > 0 && !late {
			return false
		}
		c.move(now, s)
		return false
	})
}

// move replaces the lease of a seek whose calls have ended.
func (c *Core) move(now time.Time, s *Seek) {
	l := s.lease
	c.absorb()
	pos := source.Position{Partition: l.id, TopicID: l.topicID, Offset: s.Offset, Epoch: record.NoEpoch}
	wrongWay := s.direction == Backwards && s.Offset > l.due || s.direction == Forwards && s.Offset < l.due
	if wrongWay {
		pos.Offset = l.due
		pos.Epoch = l.epochs.Before(l.due)
	}
	s.Offset = pos.Offset
	s.lease = c.replace(now, l, pos)
	s.moved = true
}
