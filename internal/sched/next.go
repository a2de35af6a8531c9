package sched

import "iter"

// A Reason is why a batch is cut.
type Reason int

// The reasons.
const (
	Full       Reason = iota + 1 // the partition has a whole batch
	Jammed                       // see Status.Jammed
	FlushDue                     // its partial batch is due, or several make a whole one together
	BufferFull                   // as a last resort: its partial batch has no room to grow
)

// Next returns the partition from which a batch should be cut now, or nil.
func (s *Scheduler) Next(c *Conditions) (best *Partition, why Reason) {
	s.refile(c.Now)
	consider := func(p *Partition, reason Reason) {
		if p != nil && (best == nil || byClaim(p, best) < 0) {
			best = p
			why = reason
		}
	}
	if c.FreeSlots >= 0 {
		consider(s.jammed.first(func(p *Partition) bool { return s.mayBegin(p, c) && !s.hasSlot(p, c) }), Jammed)
	}
	if c.FreeSlots <= 0 {
		return best, why
	}

	eligible := func(p *Partition) bool { return s.eligible(p, c) }
	if p := s.ready.first(eligible); p != nil && p.status.Full {
		consider(p, Full)
	} else {
		consider(p, FlushDue)
	}
	for _, pl := range s.fullPools {
		consider(s.seedOf(pl, c), FlushDue)
	}
	if best != nil {
		return best, why
	}

	consider(s.cramped.first(func(p *Partition) bool { return s.squeezed(p, c) && eligible(p) }), BufferFull)
	if c.HealthyFull {
		consider(s.filling.first(eligible), BufferFull)
	}
	return best, why
}

// seedOf returns the first eligible member of a pool, if the eligible ones make a batch.
func (s *Scheduler) seedOf(pl *pool, c *Conditions) (seed *Partition) {
	var count, bytes int
	for _, p := range pl.members.partitions {
		if !s.eligible(p, c) {
			continue
		}
		if seed == nil {
			seed = p
		}
		count += p.status.Count
		bytes += p.status.Bytes
		if s.makesBatch(count, bytes) {
			return seed
		}
	}
	return nil
}

// squeezed reports whether the partial batch of a cramped partition should go for lack of room.
// No other partition tops up that of a degraded one, so beside others it must be nearly whole.
func (s *Scheduler) squeezed(p *Partition, c *Conditions) bool {
	status := &p.status
	nearlyWhole := 10*status.Count >= 9*s.cfg.ChunkSize
	switch {
	case s.awaitsAdmission(p):
		return true
	case status.Isolated && c.HealthyFull: // whose room it shares
		return true
	case status.Degraded && s.partitions > 1 && !nearlyWhole:
		return false
	}
	return status.Inbox || c.StuckFull
}

// TopUps yields, best first, the partitions that may fill up the batch that Next has just given.
// Nothing may be changed in the scheduler meanwhile.
func (s *Scheduler) TopUps(seed *Partition, why Reason, c *Conditions) iter.Seq[*Partition] {
	return func(yield func(*Partition) bool) {
		if seed.pool == nil || seed.status.Degraded || why == Full || why == Jammed {
			return
		}
		candidates := [][]*Partition{seed.pool.members.partitions, nil}
		if why == BufferFull {
			candidates[1] = seed.pool.growing.partitions
		}
		for _, partitions := range candidates {
			for _, p := range partitions {
				if p != seed && s.eligible(p, c) && !yield(p) {
					return
				}
			}
		}
	}
}
