package sched

import "cmp"

// Before reports whether p has the better claim to a processor: it has fewer calls running, or as
// many and has waited longer.
func (p *Partition) Before(other *Partition) bool {
	return p.running < other.running || p.running == other.running && p.served < other.served
}

// byClaim is the order of Before. Among equals, the one whose messages came first goes first.
func byClaim(a, b *Partition) int {
	return cmp.Or(cmp.Compare(a.running, b.running), cmp.Compare(a.served, b.served), cmp.Compare(a.arrival, b.arrival))
}

// othersWithWork returns how many partitions compete with p.
func (s *Scheduler) othersWithWork(p *Partition) int {
	if p.hasWork {
		return s.withWork - 1
	}
	return s.withWork
}

// MayCall reports whether p is within its share of the processors.
//
// Beside other partitions that have work, it earns more than an equal share only by finishing
// calls, and it leaves each of them one processor. So a partition that begins to hang does not take
// every processor that falls idle for a moment.
func (s *Scheduler) MayCall(p *Partition, c *Conditions) bool {
	status := &p.status
	others := s.othersWithWork(p)
	earned := p.concurrencyCap
	sharesBatch := s.cfg.Scope == Mixed && !status.Full && !status.Degraded && !status.growing()
	if sharesBatch { // the others may join it, so it takes nothing from them
		earned = c.Width
	}
	switch {
	case status.Stopped:
		return false
	case status.Isolated:
		return !status.CommitFailing
	case p.failing:
		return p.running < max(1, c.Width/s.partitions)
	case p.running < min(earned, c.Width-others):
		return true
	case p.running*(others+1) >= c.Width:
		return false
	}
	return p.running*s.partitions < c.Width || s.alarm.Due(c.Now, s.warmUntil)
}

// mayBegin reports whether p may be in one more batch, the window aside.
func (s *Scheduler) mayBegin(p *Partition, c *Conditions) bool {
	switch {
	case s.cutsAhead(p, c):
		share := max(p.running, c.Width/max(s.withWork, 1), 1)
		return p.active-p.running < s.cfg.Ahead*share
	case s.cfg.Ahead > 0 && c.AllBusy: // a partial batch goes on growing
		return false
	case p.active >= s.maxActive(p):
		return false
	case p.failed > 0 && s.Down(c.Width):
		return false
	case p.status.Draining && (!c.DrainOpen || p.status.Isolated):
		return false
	}
	return s.MayCall(p, c)
}

// cutsAhead reports whether p's next batch need not wait for a processor. With only one, it would overtake
// a retry. Such batches leave half of the window free, in case their partition gets stuck.
func (s *Scheduler) cutsAhead(p *Partition, c *Conditions) bool {
	status := &p.status
	healthy := !status.Draining && !status.Degraded && !p.failing
	return s.cfg.Ahead > 0 && s.cfg.Processors > 1 && status.Full && healthy && 2*c.FreeSlots > s.cfg.Window
}

// maxActive returns the most batches that p may have at once. It is never above Processors, so
// with one processor no message overtakes another.
func (s *Scheduler) maxActive(p *Partition) int {
	switch {
	case p.status.Isolated:
		return 1
	case p.failing && !s.cfg.ByKey: // under ByKey, it may be only some keys that fail
		return min(s.cfg.Processors, max(2, s.cfg.Processors/s.partitions))
	}
	return s.cfg.Processors
}

// hasSlot reports whether p may take a slot of the window. A partition whose commit is blocked may
// fill about half of the window, or 8/9 of it if no other partition has work. One that is degraded
// also leaves a quarter free, unless it is isolated: it then has only one batch, and needs that to recover.
func (s *Scheduler) hasSlot(p *Partition, c *Conditions) bool {
	finished := p.status.Slots - p.active
	switch {
	case c.FreeSlots <= 0:
		return false
	case s.partitions == 1:
		return true
	case p.status.Degraded && !p.status.Isolated && c.FreeSlots <= s.cfg.Window/4:
		return false
	case s.othersWithWork(p) > 0:
		return finished < c.FreeSlots
	}
	return finished <= 8*(c.FreeSlots-1) // which leaves the last slot of a small window too
}

// eligible reports whether p may be in the next batch.
func (s *Scheduler) eligible(p *Partition, c *Conditions) bool {
	return s.mayBegin(p, c) && s.hasSlot(p, c)
}
