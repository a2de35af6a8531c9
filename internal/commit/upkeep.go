package commit

import (
	"time"

	"github.com/kqbatch/kqbatch/internal/alarm"
)

// An offset is sent again, though it has not moved, for two reasons. A commit that got no answer
// can land late and set the stored offset back. And under KIP-848 a commit expires by its own age.
const (
	// After a commit with an unknown outcome, the offset is sent each resendPeriod for unknownPeriod.
	resendPeriod  = time.Second
	unknownPeriod = time.Minute
	// No commit grows older than twice renewPeriod. A broker can be set to expire one after a minute.
	renewPeriod = 10 * time.Second
)

// upkeep is a partition's part of that.
type upkeep struct {
	fresh        bool      // it has been committed since the last renewal
	unknownUntil time.Time // an earlier commit may land until then
	renewalLost  time.Time // when a renewal last failed
}

func (p *Partition) mayLandLate(now time.Time) bool {
	return p.inFlight || now.Before(p.unknownUntil) || now.Sub(p.renewalLost) < unknownPeriod
}

// markUnknown starts the period in which a commit of p may land late.
func (c *Committer) markUnknown(now time.Time, p *Partition) {
	p.unknownUntil = now.Add(unknownPeriod)
	c.resendAt = alarm.Earliest(c.resendAt, now.Add(resendPeriod))
}

// Resend lists every partition that has a commit with an unknown outcome.
func (c *Committer) Resend(now time.Time) {
	c.resendAt = time.Time{}
	for _, p := range c.partitions {
		if now.Before(p.unknownUntil) {
			c.resendAt = now.Add(resendPeriod)
			c.MarkDirty(p)
		}
	}
}

// DelayResend counts the next resend from now, if p has just had one. A drain calls it after each
// answer: if commits are slow, there would otherwise always be one more to wait for.
func (c *Committer) DelayResend(now time.Time, p *Partition) {
	if now.Before(p.unknownUntil) {
		c.resendAt = now.Add(resendPeriod)
	}
}

// listUpkeep lists the partitions whose resend or renewal is due.
func (c *Committer) listUpkeep(now time.Time) {
	if !c.resendAt.IsZero() && c.alarm.Due(now, c.resendAt) {
		c.Resend(now)
	}
	if !now.Before(c.renewAt) {
		c.renewAt = now.Add(renewPeriod)
		for _, p := range c.partitions {
			if !p.fresh {
				c.list(p)
			}
			p.fresh = false
		}
	}
	if len(c.partitions) > 0 {
		c.alarm.Set(c.renewAt)
	}
}
