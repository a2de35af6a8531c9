package core

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/commit"
	"github.com/kqbatch/kqbatch/internal/cuts"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/retry"
	"github.com/kqbatch/kqbatch/internal/source"
)

// This file makes the commits that Repeatable needs. Package cuts has the method, and
// docs/repeatable.md the rules.

// A Range is a batch as a cut. Its exported fields never change.
type Range struct {
	ID        string
	From, To  int64
	Time      time.Time
	Inherited bool // an earlier ownership may have called it

	recorded  commit.Barrier
	unsettled int // messages
}

// cutAhead cuts a batch, if there is one, and has it wait until its bounds are stored. That takes no
// processor, so one commit records many batches while others run.
func (c *Core) cutAhead(now time.Time) bool {
	if c.operator.paused {
		return false
	}
	next, why := c.sched.Next(c.conditions(now))
	if next == nil {
		return false
	}
	p := c.byID[next.ID()]
	b := c.cut(now, choice{partition: p, why: why})
	if b.Range == nil {
		last := b.parts[0].Runs[len(b.parts[0].Runs)-1]
		b.Range = rangeOf(p.cuts.Add(now, p.offsets.Watermark(), last.Last()+1, last.Epoch()), b.Size)
		b.Range.recorded = c.commits.Barrier(p.commit)
	}
	b.state = awaitingRecord
	c.calls.waiting = append(c.calls.waiting, b)
	return true
}

func rangeOf(cut cuts.Cut, messages int) *Range {
	return &Range{ID: cut.ID(), From: cut.From, To: cut.To, Time: time.UnixMilli(cut.Millis).UTC(), Inherited: cut.Called, unsettled: messages}
}

// cutInherited makes b of the range that p is replaying.
func (c *Core) cutInherited(b *Batch, p *partition) {
	part, to := c.buffer.CutRange(p.buffer)
	b.add(p, part)
	b.Range = rangeOf(*p.cuts.EndingAt(to), b.Size)
}

// unrecorded reports whether b must not be called yet.
func (b *Batch) unrecorded() bool { return b.Range != nil && !b.Range.recorded.Passed() }

// cutOf returns the cut of a batch whose partition has not ended.
func (b *Batch) cutOf() *cuts.Cut { return b.parts[0].partition.cuts.EndingAt(b.Range.To) }

// outOfRoom reports whether p must cut no batch, because the metadata could not record it.
func (c *Core) outOfRoom(p *partition) bool {
	return p.cuts != nil && !p.buffer.Replaying() && !p.cuts.HasRoom(c.commits.MetadataLimit())
}

var errLeftOut = errors.New("another message of the batch has failed")

// allOrNothing reads an answer that names messages as one that has written none of the others.
func (r Result) allOrNothing() Result {
	r.Each = slices.Clone(r.Each)
	for i, f := range r.Each {
		if f.Err == nil {
			r.Each[i] = retry.Fault{Err: errLeftOut, NotAttempted: true}
		}
	}
	return r
}

var errHasCuts = errors.New("its commit has open batches of a Repeatable consumer, which this one would erase")

// inheritCuts takes in the cuts with which a partition starts. It reports whether the metadata is
// dealt with, or must be left as it is.
func (c *Core) inheritCuts(now time.Time, p *partition, start source.Start) bool {
	switch {
	case p.cuts == nil && resume.HasCuts(start.Metadata):
		c.refuse(now, p, start, fmt.Errorf("%w; set Repeatable until they are done, or Seek to drop them", errHasCuts))
		return true
	case p.cuts == nil, !resume.HasCuts(start.Metadata) && !resume.FromLaterRelease(start.Metadata):
		return false
	}
	stored, err := resume.DecodeCuts(p.id.Topic, p.id.ID, start.Metadata)
	if err != nil {
		c.refuse(now, p, start, fmt.Errorf("its commit metadata cannot be read, so its open batches are unknown; Seek to go on under new ids: %w", err))
		return true
	}
	if void := p.cuts.Inherit(stored, start.Offset, start.LogEnd); void > 0 {
		c.notify(CutsDropped{p.id})
		c.commitBeforeDelivery(p)
	}
	c.replayCuts(p)
	return true
}

// A refusal is why a partition delivers nothing. Its commits keep the metadata that it began with.
type refusal struct {
	source.Fault
	metadata string
}

func (c *Core) refuse(now time.Time, p *partition, start source.Start, why error) {
	p.refusal = &refusal{source.Fault{Err: why, Since: now}, start.Metadata}
	p.announced = true
	c.notify(Held{p.id, start.Offset, now, Metadata, why})
}

func (c *Core) replayCuts(p *partition) {
	var ranges []buffer.Range
	for _, cut := range p.cuts.Open() {
		ranges = append(ranges, buffer.Range{To: cut.To, Epoch: cut.Epoch, Finished: cut.Finished})
	}
	c.buffer.Replay(p.buffer, ranges)
}

// takeOverCuts has a successor deliver the cuts again that p has called, if they end no later than upTo.
func (c *Core) takeOverCuts(successor, p *partition, upTo int64) {
	if p.cuts != nil {
		successor.cuts.TakeOver(p.cuts, successor.offsets.Watermark(), min(upTo, p.cuts.CalledUpTo()))
		c.replayCuts(successor)
	}
}

// followsCall reports whether p is to replay ranges while the ownership before it still has a call.
// A repeat could overtake that call, so p waits until it has ended or is overdue.
func (c *Core) followsCall(p *partition) bool {
	if !p.buffer.Replaying() || p.buffer.CutEnd() > 0 || p.buffer.PartsOut() == 0 {
		return false
	}
	return slices.ContainsFunc(c.batches, func(b *Batch) bool {
		return b.state == calling && !b.step.overdue && !b.step.cancelled && b.parts[0].partition.id == p.id
	})
}

// dropTruncated drops the cuts whose messages the log no longer has.
func (c *Core) dropTruncated(t buffer.Truncation) {
	p := c.byID[t.Partition.ID()]
	p.cuts.DropAfter(t.Range.To - 1)
	c.commits.MarkDirty(p.commit)
	c.notify(CutsDropped{p.id})
}

// dropUncalled drops the cuts that a drain has left without a call, and reports whether there were any.
// So a clean drain leaves no cut, and any consumer can follow it.
func (p *partition) dropUncalled() bool {
	if p.cuts == nil || !p.cuts.HasUncalled() {
		return false
	}
	p.cuts.DropAfter(p.cuts.CalledUpTo())
	return true
}

// fitCuts follows a fall of the metadata's limit. A partition that has cut more than fits begins
// again with the cuts that it has called. Those are stored, so they wait for no commit: the broker
// may take none until some of them are done.
func (c *Core) fitCuts(now time.Time) {
	for _, p := range slices.Clone(c.partitions) {
		if p.state == consuming && p.cuts != nil && p.cuts.HasUncalled() && !p.cuts.HasRoom(c.commits.MetadataLimit()) {
			c.collectReleased()
			successor := c.replace(now, p, p.buffer.Position(p.offsets.Watermark()), buffer.NoEnd)
			successor.barrier = commit.Barrier{}
		}
	}
}
