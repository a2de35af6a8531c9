package core

import (
	"maps"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/commit"
	"github.com/kqbatch/kqbatch/internal/cuts"
	"github.com/kqbatch/kqbatch/internal/offsets"
	"github.com/kqbatch/kqbatch/internal/quarantine"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/sched"
	"github.com/kqbatch/kqbatch/internal/source"
)

// A partitionState only ever moves forwards. DESIGN.md has the diagram.
type partitionState int

const (
	consuming partitionState = iota
	draining                 // it fetches nothing more, and is released once its work is committed
	ended
)

// A partition is one ownership of one partition's log. A revocation, a loss, a seek and a truncation
// each end it, and it is never used again. What comes back for it then frees its processor, its
// lanes and its memory, and is not committed.
type partition struct {
	id    record.Partition
	state partitionState

	offsets  *offsets.Partition
	commit   *commit.Partition
	buffer   *buffer.Partition
	sched    *sched.Partition
	crashes  *quarantine.Partition // nil without CrashLimit
	finished *resume.Finished      // nil without SkipFinished
	cuts     *cuts.Partition       // nil without Repeatable
	refusal  *refusal              // nil unless its metadata holds it

	barrier   commit.Barrier // nothing more is admitted until it is passed
	paused    bool           // by PauseTopic
	seeking   bool
	stale     bool // it is in Core.stale
	announced bool // as held
}

// stopped reports whether no call may start with a message of p.
func (p *partition) stopped() bool { return p.paused || p.seeking || p.refusal != nil }

// stuck reports whether p may keep what it is given for a long time.
func (c *Core) stuck(p *partition) bool {
	sinkTrouble := p.sched.HasFailedBatch() || c.calls.hung[p.id] > 0
	return sinkTrouble || p.commitFailing() || p.stopped()
}

// degraded reports whether p is stuck or isolated. Only one that is stuck may be denied room: an
// isolated one recovers by new batches.
func (c *Core) degraded(p *partition) bool { return c.stuck(p) || p.crashes.Isolated() }

func (p *partition) commitFailing() bool { return p.commit.Fault().Err != nil }

func byID(a, b *partition) int { return a.id.Compare(b.id) }

// Open begins to consume a partition from its committed position.
func (c *Core) Open(now time.Time, start source.Start) {
	c.sched.ExpectFetches(now)
	p := c.open(start.Position, c.commits.Open(now, start))
	c.readMetadata(now, p, start)
}

func (c *Core) open(pos source.Position, commits *commit.Partition) *partition {
	id := pos.Partition
	p := &partition{id: id, commit: commits, paused: c.operator.isPaused(id)}
	p.offsets = c.tracker.Open(id, pos.Offset)
	p.buffer = c.buffer.Open(pos, c.operator.stopAt(id))
	p.buffer.WaitingSince(c.calls.waitingSince)
	p.sched = c.sched.Open(id)
	if c.cfg.SkipFinished {
		p.finished = resume.NewFinished(id, c.cfg.Order)
	}
	if c.cfg.Repeatable {
		p.cuts = cuts.Open(id, pos.TopicID, c.cfg.Random())
	}
	if c.cfg.CrashLimit > 0 {
		p.crashes = quarantine.Open(c.searchConfig(), resume.CrashMarker{}, c.progress(p), -1)
	}
	i, _ := slices.BinarySearchFunc(c.partitions, p, byID)
	c.partitions = slices.Insert(c.partitions, i, p)
	c.byID[id] = p
	c.operator.awaitEnd(p)
	c.invalidate(p)
	return p
}

// Owns reports whether a partition is open.
func (c *Core) Owns(id record.Partition) bool { return c.byID[id] != nil }

// Owned returns the partitions that are open.
func (c *Core) Owned() []record.Partition { return slices.Collect(maps.Keys(c.byID)) }

// Fetched takes the next block of a stream.
func (c *Core) Fetched(now time.Time, block *record.Block) {
	p := c.byID[block.Partition]
	if p == nil || !p.buffer.Expects(block) {
		c.buffer.Discard(block)
		return
	}
	if block.Reset && block.Span.From == block.Span.To {
		c.restart(now, p, source.Position{Partition: p.id, TopicID: block.TopicID, Offset: block.Span.To, Epoch: block.LeaderEpoch})
		return
	}
	c.invalidate(p)
	kept, expired := c.buffer.Add(now, p.buffer, block)
	c.totals.Expired += expired
	if !kept || p.finished == nil {
		return
	}
	if err := p.finished.Check(block); err != nil {
		p.buffer.SkipSettled(nil)
		c.notify(IgnoredMetadata{p.id, p.commit.Committed(), err})
		c.commitBeforeDelivery(p)
	}
}

// LogEnds takes what Session.Ends has given.
func (c *Core) LogEnds(ends []source.End) {
	for _, end := range ends {
		if p := c.byID[end.Partition]; p != nil {
			c.buffer.SetEnd(p.buffer, end)
		}
	}
}

// restart replaces p after its log has been cut back to a position, or created again. What p had
// not settled of the part that is left must still be read.
func (c *Core) restart(now time.Time, p *partition, pos source.Position) {
	c.collectReleased()
	intact := pos.Offset
	if watermark := p.offsets.Watermark(); watermark < pos.Offset {
		pos.Offset = watermark
		pos.Epoch = p.buffer.Epochs().Before(watermark)
	}
	c.replace(now, p, pos, intact)
}

// replace ends p, whose checkpoints would undo the move, and returns its successor at a position.
// That keeps the cuts up to keepCuts.
func (c *Core) replace(now time.Time, p *partition, pos source.Position, keepCuts int64) *partition {
	c.end(p)
	successor := c.open(pos, c.commits.Reopen(now, p.commit, pos))
	c.takeOverCuts(successor, p, keepCuts)
	c.commitBeforeDelivery(successor)
	return successor
}

// end ends partitions. Their calls go on unless they are cancelled.
func (c *Core) end(partitions ...*partition) {
	var (
		buffers []*buffer.Partition
		commits []*commit.Partition
	)
	for _, p := range partitions {
		p.state = ended
		delete(c.byID, p.id)
		c.sched.Close(p.sched)
		buffers = append(buffers, p.buffer)
		commits = append(commits, p.commit)
	}
	c.buffer.Close(buffers...)
	c.commits.Close(commits...)
	c.partitions = slices.DeleteFunc(c.partitions, func(p *partition) bool { return p.state == ended })
	c.pruneIdle()
}

// invalidate notes that something has changed which p's status is made of.
func (c *Core) invalidate(p *partition) {
	if !p.stale {
		p.stale = true
		c.stale = append(c.stale, p)
	}
}

// refresh gives the buffer and the scheduler the status of each partition that has changed.
func (c *Core) refresh() {
	for _, p := range c.stale {
		p.stale = false
		if p.state == ended {
			continue
		}
		degraded := c.degraded(p)
		blocked := !p.barrier.Passed() || c.followsCall(p)
		c.buffer.SetStatus(p.buffer, buffer.Status{Stuck: c.stuck(p), Stopped: p.stopped(), Blocked: blocked})
		c.sched.Update(p.sched, c.status(p, degraded))
		if !degraded {
			c.announceMoving(p)
		}
	}
	c.stale = emptied(c.stale)
}

func (c *Core) status(p *partition, degraded bool) sched.Status {
	offer, flushAt := p.buffer.Offer()
	if c.outOfRoom(p) {
		offer.Count = 0
	}
	return sched.Status{
		Count: offer.Count, Bytes: offer.Bytes, Full: offer.Full, FlushAt: flushAt,

		Waiting:  p.buffer.Waiting(),
		Inbox:    p.buffer.HasInbox(),
		Lagging:  p.buffer.Lagging(),
		Complete: p.buffer.Exhausted() && !p.buffer.HasInbox(),

		Draining:      p.state == draining,
		Stopped:       p.stopped(),
		Isolated:      p.crashes.Isolated(),
		Degraded:      degraded,
		CommitFailing: p.commitFailing(),

		Slots:  p.commit.Slots(),
		Jammed: p.jammed(),
	}
}

// jammed reports whether all is committed up to a message that waits below dispatched ones.
func (p *partition) jammed() bool {
	next := p.offsets.NextToDispatch()
	leftBehind := next < p.buffer.CutEnd()
	return leftBehind && p.buffer.PartsOut() == 0 && p.offsets.Watermark() == next && p.commit.Idle()
}
