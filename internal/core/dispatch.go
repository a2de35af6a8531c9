package core

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/resume"
)

// The dispatcher shares out the processors and the window. Every step that needs
// a processor, whether a first call, a retry or a giving up, starts in dispatch,
// and the lease with the fewest running goes first.
type dispatcher struct {
	resting []*Batch // waiting for their time, or for a processor
	busy    int      // processors in use
	stale   int      // of those, by cancelled steps
	steps   uint64   // started so far

	rivals    int       // leases that have work
	warmUntil time.Time // until then every lease counts as a rival: its first fetch may be on its way

	// spenders counts the batches that have failed whole, and spent an attempt,
	// since any call last succeeded. Once they are as many as may run, the sink is
	// taken to be down, and other batches only probe it: singly, at no attempt.
	spenders  int
	successes uint64

	warned bool // of a batch that went short
}

const warmUp = time.Second

func (c *Core) dispatch(now time.Time) {
	gated := c.gated
	c.gated = false
	for _, b := range c.resting {
		if c.spends(b) && len(b.giveUp) == 0 && b.first() == nil { // it is paused, and can show nothing of the sink
			b.spentAt = 0
			c.spenders--
		}
	}
	for c.admit(now); c.busy < c.cfg.Processors && c.step(now); {
		c.admit(now)
	}
	if gated && !c.gated {
		c.seat.Withdraw()
	}
}

// step starts the step that has the best claim to a processor, if any may start.
func (c *Core) step(now time.Time) bool {
	for _, l := range c.stirred {
		c.countRival(l)
	}
	mayProbe := c.mayProbe()
	b := c.nextResting(now, mayProbe)
	if b != nil && len(b.giveUp) > 0 {
		c.giveUp(now, b)
		return true
	}
	l, why := c.nextFresh(now, mayProbe)
	if b != nil && (l == nil || b.first().running <= l.running) {
		l = b.first()
		why = notYet
	}
	if l == nil {
		return false
	}
	if why != notYet && l.hunted {
		c.arrest(now, c.cut(now, l, why))
		return true
	}
	pass, ok := c.askGate(now, l)
	if !ok {
		return false
	}
	if why == notYet {
		c.unrest(b)
		b.sideline()
	} else {
		b = c.cut(now, l, why)
	}
	c.change(b, func() { c.start(now, b, pass) })
	return true
}

func (c *Core) countRival(l *lease) {
	rival := !l.ended && !l.stopped() && (l.lagging && !l.leaving || len(l.inbox) > 0 || l.lanes.Len() > 0)
	c.rivals += count(rival) - count(l.rival)
	l.rival = rival
}

func count(yes bool) int {
	if yes {
		return 1
	}
	return 0
}

func (c *Core) outage() bool { return c.spenders >= c.width() }

func (c *Core) spends(b *Batch) bool { return b.spentAt == c.successes+1 }

// mayProbe reports whether a call may start for a batch that is not a spender.
func (c *Core) mayProbe() bool {
	return !c.outage() || !slices.ContainsFunc(c.batches, func(b *Batch) bool {
		return b.state >= limiting && b.state <= calling && !c.spends(b) && !b.overdue && !b.cancelled
	})
}

// mayCall reports whether l is within its share of the processors. Beside rivals
// it earns more than an equal share only by finishing calls, and leaves each of them
// one, so that a partition that begins to hang does not take every processor that falls
// idle for a moment. A remainder that the others may join takes nothing from them, and
// needs to earn nothing.
func (c *Core) mayCall(now time.Time, l *lease) bool {
	rivals := c.rivals + count(!l.rival)
	reach := l.reach
	width := c.width()
	if c.cfg.Scope == Mixed && !l.troubled() && !l.growing() && !l.lanes.look().Full {
		reach = width
	}
	switch {
	case l.stopped():
		return false
	case l.hunted:
		return c.mayTry(now, l)
	case l.failing:
		return l.running < max(1, width/len(c.leases))
	case l.running < min(reach, width-(rivals-1)):
		return true
	case l.running*rivals >= width:
		return false
	}
	return l.running*len(c.leases) < width || c.due(now, c.warmUntil)
}

// nextResting returns the batch that should take its next step first, if any.
func (c *Core) nextResting(now time.Time, mayProbe bool) (best *Batch) {
	for _, b := range c.resting {
		if !c.due(now, b.restUntil) || b.attempts == 0 && c.paused {
			continue
		}
		if len(b.giveUp) > 0 {
			if c.withinLimit(now, b) {
				return b
			}
			continue
		}
		if l := b.first(); l != nil && (mayProbe || c.spends(b)) && c.mayCall(now, l) && (best == nil || l.before(best.first())) {
			best = b
		}
	}
	return best
}

// before reports whether l has the better claim to a processor.
func (l *lease) before(other *lease) bool {
	return l.running < other.running || l.running == other.running && l.served < other.served
}

// mayBegin reports whether l may be in one more batch, the window aside.
func (c *Core) mayBegin(now time.Time, l *lease) bool {
	most := c.cfg.Processors // so with one processor, no message overtakes another
	if l.hunted {
		most = 1
	} else if l.failing && c.cfg.Order != resume.ByKey { // there, it may be only some keys that fail
		most = min(most, max(2, most/len(c.leases)))
	}
	return l.active < most && (!c.outage() || l.troubles == 0) && (!l.leaving || c.hasTime(now) && !c.drain.shut && !l.hunted) && c.mayCall(now, l)
}

// hasSlot reports whether l may take a slot of the window. Beside other leases,
// the slots that it keeps for finished batches must leave some free: as many again
// if it has a rival, and a quarter of the window if it is troubled.
func (c *Core) hasSlot(l *lease) bool {
	free := c.cfg.Window - len(c.window)
	kept := l.slots - l.active
	switch {
	case free <= 0:
		return false
	case len(c.leases) == 1:
		return true
	case l.troubled() && free <= c.cfg.Window/4:
		return false
	case c.rivals > count(l.rival):
		return kept < free
	}
	return kept < 8*free
}

// jammed reports whether only a waiting message of l holds its commit back, so
// that running it is what frees the window. The window may go one over for that.
func (c *Core) jammed(l *lease) bool {
	return l.frontier < l.top && l.lanes.batches == 0 && l.due == l.frontier && l.quiet() && len(c.window) <= c.cfg.Window
}
