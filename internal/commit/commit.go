// Package commit decides when a worker commits, and follows what the broker has stored. It never
// chooses an offset: the caller gives it each partition's watermark.
//
// One commit is in flight at a time, so commits do not overtake each other. Whatever changes
// meanwhile goes into the next. The caller asks Due for the partitions of a commit, passes the
// position of each to Sent, and gives the broker's answer to Answered.
package commit

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/alarm"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

const (
	// lazyInterval is the time between commits that nothing waits for, unless Config.CommitAtOnce is set.
	lazyInterval = time.Second
	retryPause   = 200 * time.Millisecond
)

// Config is validated.
type Config struct {
	CommitAtOnce  bool          // commit as soon as a watermark moves
	Interval      time.Duration // the least time between commits that are not urgent
	Window        int           // the most batches that are dispatched and not committed
	MetadataLimit int           // until the broker shows that its own is lower
	PaceBarriers  bool          // barriers are frequent, so they wait for Interval too
}

// A Committer makes the commits of one worker. It is not safe for concurrent use.
type Committer struct {
	cfg   Config
	alarm *alarm.Alarm

	partitions []*Partition
	dirty      []*Partition // for the next commit
	barriers   int          // how many partitions have a barrier that is not passed
	windowUsed int

	inFlight []entry
	lastSent time.Time
	resendAt time.Time // zero unless some commit has an unknown outcome
	renewAt  time.Time
}

// An entry is a partition's part of the commit in flight.
type entry struct {
	partition *Partition
	offset    int64
	barrier   uint64 // the last that was set before it was sent
	renewal   bool   // it only repeats what is stored
	length    int    // of its metadata
	limit     int    // on that length, at the time
}

// New returns a committer that sets wake for the time at which Due will have more.
func New(cfg Config, wake *alarm.Alarm) *Committer { return &Committer{cfg: cfg, alarm: wake} }

// A Partition is what is known of the commits of one ownership of a partition.
type Partition struct {
	id        record.Partition
	watermark int64
	committed int64 // acknowledged by the broker
	slots     []claim

	dirty    bool // it is listed for the next commit
	changed  bool // and not only for a renewal
	inFlight bool
	draining bool
	closed   bool

	lastBarrier, passedBarrier uint64
	atBarrier                  bool // it counts in Committer.barriers

	fault     source.Fault
	notBefore time.Time // of the next commit, after a failure
	refused   bool      // for its own sake, during its drain
	upkeep
}

// Open begins to commit a partition, from its stored offset.
func (c *Committer) Open(now time.Time, start source.Start) *Partition {
	if len(c.partitions) == 0 {
		c.lastSent = now
	}
	p := c.open(start.Position)
	p.fresh = start.JustCommitted
	if !p.fresh { // the commit may be about to expire
		c.list(p)
	}
	if start.CommitUnknown {
		c.markUnknown(now, p)
	}
	return p
}

// Reopen follows a closed partition with one at another position, which is yet to be stored.
func (c *Committer) Reopen(now time.Time, old *Partition, pos source.Position) *Partition {
	p := c.open(pos)
	p.committed = min(old.committed, pos.Offset)
	if old.mayLandLate(now) {
		c.markUnknown(now, p)
	}
	return p
}

func (c *Committer) open(pos source.Position) *Partition {
	p := &Partition{id: pos.Partition, watermark: pos.Offset, committed: pos.Offset}
	c.partitions = append(c.partitions, p)
	return p
}

// Close ends partitions. No commit follows for them, and an answer for them is ignored.
func (c *Committer) Close(partitions ...*Partition) {
	for _, p := range partitions {
		p.closed = true
		c.passBarrier(p, p.passedBarrier)
		c.freeSlots(p)
	}
	closed := func(p *Partition) bool { return p.closed }
	c.partitions = slices.DeleteFunc(c.partitions, closed)
	c.dirty = slices.DeleteFunc(c.dirty, closed)
}

// ID returns the partition's name.
func (p *Partition) ID() record.Partition { return p.id }

// Committed returns the last offset that the broker has acknowledged.
func (p *Partition) Committed() int64 { return p.committed }

// Fault returns why its commits fail, if they do.
func (p *Partition) Fault() source.Fault { return p.fault }

// Idle reports whether all that can be committed has been.
func (p *Partition) Idle() bool { return !p.dirty && !p.inFlight }

// Pending reports whether a commit is still to come that is worth a wait.
func (p *Partition) Pending() bool { return !p.Idle() && !p.refused }

// Drain says that the partition is being given up.
func (p *Partition) Drain() { p.draining = true }

// Advance has p committed again if its watermark has moved, and reports whether it has.
func (c *Committer) Advance(p *Partition, watermark int64) (moved bool) {
	if watermark == p.watermark {
		return false
	}
	p.watermark = watermark
	c.MarkDirty(p)
	return true
}

// MarkDirty has p committed again, because its metadata has changed.
func (c *Committer) MarkDirty(p *Partition) {
	p.changed = true
	c.list(p)
}

func (c *Committer) list(p *Partition) {
	if !p.dirty && !p.closed {
		p.dirty = true
		c.dirty = append(c.dirty, p)
	}
}

// Due returns the partitions to commit now, by topic and number. With urgent, it waits for no
// interval. With skipDraining, it leaves out those that are being given up.
func (c *Committer) Due(now time.Time, urgent, skipDraining bool) (due []*Partition) {
	if c.inFlight != nil {
		return nil
	}
	c.listUpkeep(now)
	if len(c.dirty) == 0 || !c.alarm.Due(now, c.lastSent.Add(c.interval(urgent))) {
		return nil
	}
	c.dirty = slices.DeleteFunc(c.dirty, func(p *Partition) bool {
		if skipDraining && p.draining || !c.alarm.Due(now, p.notBefore) {
			return false
		}
		p.dirty = false
		due = append(due, p)
		return true
	})
	slices.SortFunc(due, func(a, b *Partition) int { return a.id.Compare(b.id) })
	return due
}

func (c *Committer) interval(urgent bool) time.Duration {
	switch {
	case urgent, c.barriers > 0 && !c.cfg.PaceBarriers:
		return 0
	case c.cfg.CommitAtOnce, c.HalfFull(), c.barriers > 0:
		return c.cfg.Interval
	}
	return max(c.cfg.Interval, lazyInterval)
}

// Sent takes the position of each partition that Due has returned, in that order. It reports
// whether the position is news, and does not only renew what is stored.
func (c *Committer) Sent(now time.Time, p *Partition, pos source.Position) (news bool) {
	news = p.changed
	c.inFlight = append(c.inFlight, entry{
		partition: p, offset: pos.Offset, barrier: p.lastBarrier, renewal: !news,
		length: len(pos.Metadata), limit: c.cfg.MetadataLimit,
	})
	c.lastSent = now
	p.changed = false
	p.inFlight = true
	return news
}

// InFlight reports whether a commit is unanswered that has a chosen partition, of any ownership.
func (c *Committer) InFlight(chosen func(record.Partition) bool) bool {
	return slices.ContainsFunc(c.inFlight, func(e entry) bool { return chosen(e.partition.id) })
}

// Answered takes the broker's result for each position in flight. It returns the partitions that
// are still open, and whether the broker has stored any news.
func (c *Committer) Answered(now time.Time, results []source.CommitResult) (partitions []*Partition, stored bool) {
	for i, e := range c.inFlight {
		if e.partition.closed {
			continue
		}
		c.apply(now, e, results[i])
		partitions = append(partitions, e.partition)
		stored = stored || results[i].Err == nil && !e.renewal
	}
	c.inFlight = nil
	return partitions, stored
}

func (c *Committer) apply(now time.Time, e entry, result source.CommitResult) {
	p := e.partition
	p.inFlight = false
	// Metadata that was above our own limit has only required sections, so a lower limit cannot help.
	if result.TooLarge && e.length <= e.limit {
		c.lowerMetadataLimit(e.length)
		c.MarkDirty(p)
		return
	}
	// Nothing waits for a renewal. But one that has failed may land after the next commit.
	if result.Err != nil && e.renewal {
		p.renewalLost = now
		return
	}
	if !e.renewal && now.Sub(p.renewalLost) < unknownPeriod {
		p.renewalLost = time.Time{}
		c.markUnknown(now, p)
	}
	p.fault.Observe(now, result.Err)
	if result.Err != nil {
		p.notBefore = now.Add(retryPause)
		p.refused = p.draining && result.Refused
		c.MarkDirty(p)
		c.markUnknown(now, p)
		return
	}
	p.committed = e.offset
	p.fresh = true
	c.passBarrier(p, e.barrier)
	c.freeSlots(p)
}
