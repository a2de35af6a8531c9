package core

import (
	"time"

	"github.com/kqbatch/kqbatch/internal/alarm"
)

const (
	watchPeriod = 250 * time.Millisecond
	// asideAge is when a batch is set aside, and the least age of an overdue step.
	asideAge = time.Second
	// heldAge is how long a partition is held before that is announced.
	heldAge = 3 * time.Second
	// fullWindowAge is how old the oldest batch gets, beside a full window, before that is announced.
	fullWindowAge = 5 * time.Second
)

// The watcher looks at the batches that have grown old.
type watcher struct {
	next time.Time
	pace pace
}

// A pace is the smoothed time of the calls that succeed, as TCP has its round trip.
type pace struct{ mean, deviation time.Duration }

func (p *pace) observe(d time.Duration) {
	if p.mean == 0 {
		p.mean = d
	}
	p.deviation += ((d - p.mean).Abs() - p.deviation) / 4
	p.mean += (d - p.mean) / 8
}

// high is a time within which most calls end.
func (p *pace) high() time.Duration { return p.mean + 2*p.deviation }

func (c *Core) watch(now time.Time) {
	if now.Before(c.watcher.next) {
		return
	}
	c.watcher.next = now.Add(watchPeriod)
	overdueAge := max(asideAge, 4*c.watcher.pace.mean)
	for _, b := range c.batches {
		if now.Sub(b.Started) < asideAge {
			break
		}
		if !c.cfg.Clamped {
			c.tracker.SetAside(b.offsets)
		}
		if b.inUserCode() && !b.step.overdue && now.Sub(b.step.since) >= overdueAge {
			c.reportHung(b)
			c.update(b, func() { b.step.overdue = true })
		}
	}
	c.eachHeld(now, func(p *partition, h Held) {
		if !p.announced && now.Sub(h.Since) >= heldAge {
			p.announced = true
			c.notify(h)
		}
	})
	c.announceStall(now)
}

func (c *Core) announceMoving(p *partition) {
	if p.announced && p.state == consuming {
		c.notify(Moving{p.id})
	}
	p.announced = false
}

func (c *Core) announceStall(now time.Time) {
	if len(c.batches) == 0 {
		return
	}
	oldest := c.batches[0]
	used := c.commits.WindowUsed()
	patience := c.cfg.StallTimeout
	if c.cfg.Window > 1 && used >= c.cfg.Window {
		patience = min(patience, fullWindowAge)
	}
	if !oldest.stalled && oldest.worked(now) >= patience {
		oldest.stalled = true
		c.notify(Stalled{c.viewOf(oldest), used})
	}
}

// An age is how long a batch has been at work, without the time for which the user's own settings
// have kept it waiting.
type age struct {
	excused      time.Duration
	excusedSince time.Time // zero while its clock runs
}

func (a *age) excuse(now time.Time, waiting bool) {
	if !a.excusedSince.IsZero() {
		a.excused += now.Sub(a.excusedSince)
	}
	a.excusedSince = time.Time{}
	if waiting {
		a.excusedSince = now
	}
}

func (b *Batch) worked(now time.Time) time.Duration {
	return alarm.Earliest(b.age.excusedSince, now).Sub(b.Started) - b.age.excused
}

// excuseWaiting stops the clocks of the batches that only a pause or the rate limiter keeps from
// their calls, and of those that were cut ahead.
func (c *Core) excuseWaiting(now time.Time) {
	for _, b := range c.calls.waiting {
		behindLimiter := c.calls.rateLimited != nil && !now.Before(b.retryAt)
		b.age.excuse(now, behindLimiter || b.claimant() == nil || b.state == awaitingRecord)
	}
}
