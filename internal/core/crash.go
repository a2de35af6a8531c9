package core

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/source"
)

// CrashLimit finds a message that ends the process. A process cannot say that it has
// died, so each commit has the trail as it should read if the process died now:
//
//  1. A lease is pinned with one crash more than it found. The last commit of a drain takes that back.
//  2. From CrashLimit crashes on, the lease is hunted. It has one batch at a time, and each
//     call is a trial: it runs alone in the process, between a commit that blames it
//     and one that clears it.
//  3. A blamed call of many messages sets Until, and the messages below that are then called singly.
//  4. A blamed call of one is a strike. At two, the message is given up on without a call.
type hunter struct {
	suspects []*lease // those whose trail is not zero
	trial    trial
}

const (
	strikesToConvict = 2
	// trialTime is how long a call is blamed. One that hangs is more likely to be killed than to kill.
	trialTime = 10 * time.Second
)

// A suspicion is a lease's part of the hunt.
type suspicion struct {
	trail  resume.CrashMarker
	hunted bool
	closed bool // its drain is complete

	// What clears it, as of its start.
	from, logEnd int64
	batches      int64
	convictions  int

	stored  resume.CrashMarker // the last that was encoded,
	encoded string             // and as what
}

type trial struct {
	lease   *lease // nil if there is no trial
	batch   *Batch
	blame   resume.CrashMarker
	cleared bool
}

type (
	// Hunting says that a partition begins with CrashLimit crashes or more.
	Hunting struct {
		Partition record.Partition
		Offset    int64
		resume.CrashMarker
	}
	// Convicted says that a message is given up on for ending the process.
	Convicted struct {
		Partition record.Partition
		Offset    int64
	}
	// Acquitted says that a partition that was Hunting runs at full speed again.
	Acquitted struct{ Partition record.Partition }
)

func (Hunting) notice()   {}
func (Convicted) notice() {}
func (Acquitted) notice() {}

// suspect takes in the trail with which a lease starts.
func (c *Core) suspect(now time.Time, l *lease, start source.Start, trail resume.CrashMarker) {
	c.pin(l)
	if trail == (resume.CrashMarker{}) || start.LogEnd >= 0 && start.Offset >= start.LogEnd {
		return
	}
	l.suspicion = suspicion{
		trail: trail, hunted: trail.Crashes >= int64(c.cfg.CrashLimit),
		from: start.Offset, logEnd: start.LogEnd, batches: c.totals.Batches, convictions: c.seat.State(now).Poisons,
	}
	c.suspects = append(c.suspects, l)
	if l.hunted {
		c.notify(Hunting{l.id, start.Offset, trail})
	}
}

// will returns the beginning of l's metadata.
func (c *Core) will(l *lease) string {
	if c.cfg.CrashLimit == 0 {
		return ""
	}
	trail := l.trail
	if c.trial.lease == l && !c.trial.cleared {
		trail = c.trial.blame
	}
	trail.Crashes += int64(count(!l.closed))
	if trail != l.stored {
		l.stored, l.encoded = trail, trail.Encode(l.id.Topic, l.id.ID)
	}
	return l.encoded
}

// closeTrails lists the leaving leases for a commit that counts no crash, and reports whether it had yet to.
func (c *Core) closeTrails() (listed bool) {
	for _, l := range c.leases {
		if c.cfg.CrashLimit > 0 && l.leaving && !l.closed {
			l.closed = true
			listed = true
			c.touch(l)
		}
	}
	return listed
}

// arrest has a new batch of a hunted lease rest, in the pieces that are to be tried. It is set
// aside so that the commit follows each piece.
func (c *Core) arrest(now time.Time, b *Batch) {
	c.itemize(b)
	c.setAside(b)
	items := b.pieces[0]
	until := b.parts[0].lease.trail.Until
	singles := len(items)
	if i := slices.IndexFunc(items, func(it item) bool { return it.first() >= until }); i >= 0 {
		singles = i
	}
	b.pieces = slices.Collect(slices.Chunk(items[:singles], 1))
	if singles < len(items) {
		b.pieces = append(b.pieces, items[singles:])
	}
	c.rest(b, now)
}

// convict turns b's next call into a giving up, if it is of a message that has its strikes.
func (c *Core) convict(b *Batch) {
	if len(b.giveUp) > 0 || len(b.pieces) == 0 {
		return
	}
	it := b.pieces[0][0]
	if l := it.block.lease; l.hunted && l.trail.Strikes >= strikesToConvict && it.first() == l.trail.Suspect && len(b.pieces[0]) == 1 {
		it.Fault = Fault{Err: c.cfg.ErrCrashed, Permanent: true}
		it.attempts = int(l.trail.Strikes)
		b.pieces = b.pieces[1:]
		b.giveUp = []item{it}
		b.err = it.Err
		b.overLimit = true // until withinLimit says otherwise
		b.uncounted = true
		c.seat.FoundPoison()
		c.notify(Convicted{l.id, it.first()})
	}
}

// withinLimit reports whether a resting batch may give up on its messages now. Those that a call
// has failed are counted towards the dead-letter limit already. A deadly one waits here, uncalled.
func (c *Core) withinLimit(now time.Time, b *Batch) bool {
	if !b.uncounted {
		return true
	}
	if !c.seat.GiveUp(now) {
		c.wakeAt(now.Add(watchPeriod))
		return false
	}
	b.uncounted = false
	b.overLimit = false
	return true
}

// mayTry reports whether a trial could begin without keeping the others waiting for long.
func (c *Core) mayTry(now time.Time, l *lease) bool {
	if c.gate.Hung > 0 {
		c.wakeAt(now.Add(watchPeriod))
	}
	return c.gate.Hung == 0 && l.commitFault.Err == nil
}

// accuse begins the trial of b's next call. A message that has come back from a call takes
// no strike: its retries fill the time in which a stalled process is killed.
func (c *Core) accuse(now time.Time, b *Batch) {
	piece := b.pieces[0]
	l := piece[0].block.lease
	blame := l.trail
	blame.Until = max(blame.Until, piece[len(piece)-1].first()+1)
	if it := piece[0]; len(piece) == 1 && it.attempts == 0 {
		blame.Suspect = it.first()
		blame.Strikes = 1
		if l.trail.Suspect == it.first() {
			blame.Strikes += l.trail.Strikes
		}
	}
	c.take(now, b, accused)
	c.trial = trial{lease: l, batch: b, blame: blame}
	c.touch(l)
}

func (c *Core) steerTrial(now time.Time) {
	t := &c.trial
	b := t.batch
	l := t.lease
	switch {
	case l == nil:
	case t.cleared:
		if l.quiet() || l.ended || l.commitFault.Err != nil {
			*t = trial{}
			c.seat.Share()
		}
	case b.state == calling && !l.ended && !b.cancelled && !c.due(now, b.since.Add(trialTime)):
	case b.state != accused:
		if b.state != calling && b.err == nil { // a batch of many trials is no stall
			b.age = age{excused: now.Sub(b.Started)}
		}
		c.exonerate(now)
	case b.cancelled || l.ended || l.commitFault.Err != nil:
		c.change(b, func() { c.abandon(now, b) })
		c.exonerate(now)
	case l.quiet():
		c.change(b, func() { c.call(now, b) })
		c.wakeAt(now.Add(trialTime))
	}
}

func (c *Core) exonerate(now time.Time) {
	c.trial.cleared = true
	c.touch(c.trial.lease)
	c.steerTrial(now)
}

// acquit forgets the crashes of the leases that have passed what could have caused them: the end
// of the log, or twice the batches that a window holds. A conviction elsewhere explains them too.
func (c *Core) acquit() {
	c.suspects = slices.DeleteFunc(c.suspects, func(l *lease) bool {
		if l.ended {
			return true
		}
		explained := c.gate.Poisons > l.convictions || l.due > l.from && c.totals.Batches-l.batches >= 2*int64(c.cfg.Window)
		passed := explained && l.due >= l.trail.Until || l.logEnd >= 0 && l.due >= l.logEnd
		if c.trial.lease == l || !passed {
			return false
		}
		if l.hunted {
			c.notify(Acquitted{l.id})
		}
		l.trail = resume.CrashMarker{}
		l.hunted = false
		c.touch(l)
		c.stir(l)
		return true
	})
}
