package core

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/alarm"
	"github.com/kqbatch/kqbatch/internal/commit"
	"github.com/kqbatch/kqbatch/internal/flow"
	"github.com/kqbatch/kqbatch/internal/quarantine"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/source"
)

// The search makes the commits and the calls that CrashLimit needs. Package quarantine has the method.
type search struct {
	suspects []*partition // those with crashes that are not forgiven
	trial    trial

	waitingSince   time.Time // for the other calls to end, before a trial; zero if none waits
	impatientUntil time.Time // until then, a trial does not wait for calls that hang
}

// A trial is one call that runs alone in the process. It waits for the commit that blames it, and
// the other calls then wait for the commit that clears it.
type trial struct {
	partition *partition // nil if there is no trial
	batch     *Batch
	barrier   commit.Barrier
	cleared   bool
}

const (
	// trialTime is how long a call is blamed. One that hangs is more likely to be killed than to kill.
	trialTime = 10 * time.Second
	// No other call starts while a trial waits for the running ones. So once a trial has waited
	// trialPatience behind a call that hangs, trials run beside such calls for impatientTime.
	trialPatience = 30 * time.Second
	impatientTime = 5 * time.Minute
)

// awaitTrial notes that a trial is about to ask for its permit, and reports whether it may run beside calls that hang.
func (c *Core) awaitTrial(now time.Time) (besideHung bool) {
	s := &c.search
	s.waitingSince = alarm.Earliest(s.waitingSince, now)
	if c.calls.limits.Hung > 0 && c.alarm.Due(now, s.waitingSince.Add(trialPatience)) {
		s.impatientUntil = now.Add(impatientTime)
	}
	return now.Before(s.impatientUntil)
}

func (c *Core) searchConfig() quarantine.Config {
	return quarantine.Config{CrashLimit: c.cfg.CrashLimit, Window: c.cfg.Window}
}

func (c *Core) progress(p *partition) quarantine.Progress {
	return quarantine.Progress{Watermark: p.offsets.Watermark(), Batches: c.totals.Batches, Poisons: c.calls.limits.Poisons}
}

// inheritCrashes takes in the marker with which a partition starts, and has one more crash stored.
func (c *Core) inheritCrashes(p *partition, marker resume.CrashMarker, start source.Start) {
	p.crashes = quarantine.Open(c.searchConfig(), marker, c.progress(p), start.LogEnd)
	c.commitBeforeDelivery(p)
	if p.crashes.Suspected() {
		c.search.suspects = append(c.search.suspects, p)
	}
	if p.crashes.Isolated() {
		c.notify(Isolated{p.id, start.Offset, marker})
	}
}

// isolate has a new batch of an isolated partition wait, in the pieces that are to be tried. It is
// set aside, so that the commit follows each piece.
func (c *Core) isolate(now time.Time, b *Batch) {
	c.itemize(b)
	c.tracker.SetAside(b.offsets)
	offsets := make([]int64, len(b.messages))
	for i, m := range b.messages {
		offsets[i] = m.First()
	}
	b.retry.Split(b.parts[0].partition.crashes.Pieces(offsets))
	c.update(b, func() { c.enqueue(b, now) })
}

// checkForPoison turns b's next call into a giving up, if it is of a message that ends the process.
func (c *Core) checkForPoison(b *Batch) {
	index, _, alone := b.retry.Alone()
	if !alone || !b.partitionOf(index).crashes.Isolated() {
		return
	}
	p := b.partitionOf(index)
	offset := b.messages[index].First()
	if strikes, poison := p.crashes.Poison(offset); poison {
		b.retry.Poison(c.cfg.ErrCrashed, strikes)
		b.err = c.cfg.ErrCrashed
		c.report(flow.Report{Event: flow.FoundPoison})
		c.notify(PoisonFound{p.id, offset})
	}
}

// beginTrial has b's next call blamed.
func (c *Core) beginTrial(now time.Time, b *Batch) {
	last := b.step.messages[len(b.step.messages)-1]
	p := b.partitionOf(last)
	_, fresh, _ := b.retry.Alone()
	p.crashes.Blame(b.messages[b.step.messages[0]].First(), b.messages[last].First(), fresh)
	c.enter(now, b, awaitingCommit)
	c.search.waitingSince = time.Time{}
	c.search.trial = trial{partition: p, batch: b, barrier: c.commits.Barrier(p.commit)}
}

func (c *Core) steerTrial(now time.Time) {
	t := &c.search.trial
	if t.partition == nil {
		return
	}
	if !t.cleared && !c.stillBlamed(now, t) {
		t.cleared = true
		t.partition.crashes.Clear()
		t.barrier = c.commits.Barrier(t.partition.commit)
	}
	cannotCommit := t.partition.state == ended || t.partition.commitFailing()
	if t.cleared && (t.barrier.Passed() || cannotCommit) {
		*t = trial{}
		c.report(flow.Report{Event: flow.Shared})
	}
}

// stillBlamed makes the trial's call once its blame is stored. It reports false when that call is
// over, has had its time, or cannot be made.
func (c *Core) stillBlamed(now time.Time, t *trial) bool {
	b := t.batch
	cutShort := b.step.cancelled || t.partition.state == ended
	switch {
	case b.state == calling:
		return !cutShort && !c.alarm.Due(now, b.step.since.Add(trialTime))
	case b.state != awaitingCommit:
		if b.err == nil { // a batch of many trials is no stall
			b.age = age{excused: now.Sub(b.Started)}
		}
		return false
	case cutShort || t.partition.commitFailing():
		c.update(b, func() { c.abandon(now, b) })
		return false
	case t.barrier.Passed():
		c.update(b, func() { c.call(now, b) })
		c.alarm.Set(now.Add(trialTime))
	}
	return true
}

// forgive clears the partitions that have passed what could have caused their crashes.
func (c *Core) forgive() {
	c.search.suspects = slices.DeleteFunc(c.search.suspects, func(p *partition) bool {
		if p.state == ended {
			return true
		}
		wasIsolated := p.crashes.Isolated()
		if c.search.trial.partition == p || !p.crashes.Forgive(c.progress(p)) {
			return false
		}
		if wasIsolated {
			c.notify(Forgiven{p.id})
		}
		c.commits.MarkDirty(p.commit)
		c.invalidate(p)
		return true
	})
}
