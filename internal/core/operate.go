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
	// Stored says, once the seek is in Ready.Sought, that the broker has acknowledged the
	// position. Otherwise the lease has ended first, or a later seek has taken over.
	Stored bool

	lease  *lease
	offset int64
	cutoff time.Time // of the running calls
	moved  bool      // lease is the new one
}

// SetPaused stops or resumes the start of new batches.
func (c *Core) SetPaused(paused bool) { c.paused = paused }

// Suspend says for which partitions no call starts, not even a retry, from now on.
func (c *Core) Suspend(suspended func(record.Partition) bool) {
	c.suspended = suspended
	for _, l := range c.leases {
		if l.suspended = suspended(l.id); l.suspended {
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
func (c *Core) Seek(now time.Time, id record.Partition, offset int64) *Seek {
	l := c.byID[id]
	if l == nil || l.leaving {
		return nil
	}
	c.endSeeks(func(s *Seek) bool { return s.lease == l })
	s := &Seek{lease: l, offset: offset, cutoff: now.Add(c.cfg.DrainTimeout)}
	l.seeking, c.seeks = true, append(c.seeks, s)
	c.stir(l)
	return s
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
		s.lease, s.moved = c.replace(now, l, source.Position{Partition: l.id, TopicID: l.topicID, Offset: s.offset, Epoch: record.NoEpoch}), true
		return false
	})
}
