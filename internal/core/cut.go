package core

import (
	"math"
	"time"

	"github.com/kqbatch/kqbatch/accumulator"
	"github.com/kqbatch/kqbatch/internal/record"
)

// An offer is what a lease could put into a batch now.
type offer struct {
	accumulator.Load
	known bool
	due   time.Time // of its oldest message
}

// A pool is the leases whose remainders may share a batch.
type pool struct {
	members      []*lease // that could join one now
	count, bytes int      // of those that are not waiting for more
}

// A reason is why a batch is cut. Each lease has the first that applies.
type reason int

const (
	notYet    reason = iota
	unjamming        // alone, with its oldest messages
	filled           // alone
	ripe             // with other remainders: it is due, or they make a batch together
	squeezed         // the same, as a last resort: a bound keeps it from growing
)

// poolFor returns the pool of the lease that goes at index i of c.leases.
func (c *Core) poolFor(id record.Partition, i int) *pool {
	for _, l := range c.leases[max(i-1, 0):min(i+1, len(c.leases))] {
		if c.cfg.Scope == Mixed || c.cfg.Scope == PerTopic && l.id.Topic == id.Topic {
			return l.pool
		}
	}
	return &pool{}
}

func (l *lanes) look() *offer {
	if !l.offer.known {
		l.offer = offer{Load: l.Peek(), known: true}
		l.offer.due, _ = l.Deadline()
	}
	return &l.offer
}

// growing reports whether l's remainder is only the start of a backlog.
func (l *lease) growing() bool { return !l.leaving && (l.lagging || len(l.inbox) > 0) }

// nextFresh returns the lease from which a batch should be cut first, if any.
func (c *Core) nextFresh(now time.Time, mayProbe bool) (best *lease, why reason) {
	if c.paused || !mayProbe {
		return nil, notYet
	}
	for _, l := range c.queued {
		*l.pool = pool{members: l.pool.members[:0]}
	}
	consider := func(l *lease, r reason) {
		if r != notYet && (best == nil || why == squeezed && r != squeezed || (why == squeezed) == (r == squeezed) && l.before(best)) {
			best = l
			why = r
		}
	}
	for _, l := range c.queued {
		if !c.mayBegin(now, l) || l.lanes.look().Count == 0 {
			continue
		}
		switch o := &l.lanes.offer; {
		case !c.hasSlot(l):
			if c.jammed(l) {
				consider(l, unjamming)
			}
		case o.Full:
			consider(l, filled)
		default:
			consider(l, c.remainder(now, l))
			if p := l.pool; !l.troubled() {
				p.members = append(p.members, l)
				if !l.growing() {
					p.count += o.Count
					p.bytes += o.Bytes
				}
				if p.count >= c.cfg.ChunkSize || c.cfg.ChunkBytes > 0 && p.bytes >= c.cfg.ChunkBytes {
					consider(p.neediest(), ripe)
				}
			}
		}
	}
	return best, why
}

func (p *pool) neediest() (best *lease) {
	for _, l := range p.members {
		if !l.growing() && (best == nil || l.before(best)) {
			best = l
		}
	}
	return best
}

// remainder says whether l's partial batch should go.
func (c *Core) remainder(now time.Time, l *lease) reason {
	awaitsRoom := len(l.inbox) > 0 && l.lanes.Len() < c.cfg.ChunkSize // it is next in turn for admission
	switch {
	case l.leaving, l.exhausted() && len(l.inbox) == 0, !awaitsRoom && c.due(now, l.lanes.offer.due):
		return ripe
	case !awaitsRoom && l.troubled() && len(c.leases) > 1 && 10*l.lanes.offer.Count < 9*c.cfg.ChunkSize: // it cannot be topped up
	case len(l.inbox) > 0, *c.admittedBeside(l) >= c.cfg.BufferLen, c.memoryTier() >= c.ceiling(l):
		return squeezed
	}
	return notYet
}

// cut makes a batch from seed, and from other leases of its pool.
func (c *Core) cut(now time.Time, seed *lease, why reason) *Batch {
	b := &Batch{Started: now}
	room := accumulator.Load{Count: c.cfg.ChunkSize, Bytes: math.MaxInt}
	if c.cfg.ChunkBytes > 0 {
		room.Bytes = c.cfg.ChunkBytes
	}
	if why == filled && !seed.leaving && !seed.hunted {
		taken, _ := seed.lanes.Cut(now)
		b.add(seed, taken)
	} else {
		taken, _ := seed.lanes.Flush()
		b.add(seed, taken)
	}
	if why >= ripe && !seed.troubled() {
		room.Count -= seed.lanes.offer.Count
		room.Bytes -= seed.lanes.offer.Bytes
		for _, l := range seed.pool.members {
			if l == seed || l.growing() && why != squeezed {
				continue
			}
			if taken, load := l.lanes.Take(room.Count, room.Bytes); load.Count > 0 {
				room.Count -= load.Count
				room.Bytes -= load.Bytes
				b.add(l, taken)
			}
		}
	}
	if why == squeezed && !c.warned && b.Size < c.cfg.ChunkSize {
		c.warned = true
		c.notify(ShortBatch{b.Size, c.bytes})
	}
	c.enter(b)
	c.batches = append(c.batches, b)
	c.tally(b, +1)
	return b
}
