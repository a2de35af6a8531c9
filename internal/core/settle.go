package core

import (
	"time"

	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/offsets"
	"github.com/kqbatch/kqbatch/internal/retry"
	"github.com/kqbatch/kqbatch/internal/source"
)

// This file is the only one that dispatches, acknowledges or skips offsets, and so with package offsets it is
// the whole argument that no commit passes an unsettled message:
//
//   - A commit has the tracker's watermark (position), which passes only what ack or skip has given it.
//   - ack gives it the messages in part.settled. Only Returned and GaveUp put any there: those that a
//     call has written, and those that a dead-letter function or an error handler has taken.
//   - A step that we have cancelled settles nothing, whatever its result is.
//   - skip gives it stretches of the log that have no message, or that an earlier owner has settled.
//     Only ack tells the next owner of those, in the metadata.
//
// Other files open partitions, and call SetAside, which changes only which partitions wait for a batch.

// An Outcome is how a call has ended. The zero value settles nothing.
type Outcome int

// The outcomes.
const (
	NotCalled Outcome = iota // a pause or a cancellation came first
	Succeeded                // for every message
	Failed                   // for every message, or for those that Each names
	Fatal                    // it settles nothing, and the limiter has been halted
)

// A Result is what a call came to.
type Result struct {
	Outcome Outcome
	retry.Answer
	Hold time.Duration // of every call, if the answer or any of Each is Throttled
}

// wrote reports whether the processor has vouched for the message at a position in the call.
func (r Result) wrote(position int) bool {
	return r.Outcome == Succeeded || r.Outcome == Failed && r.Each != nil && r.Each[position].Err == nil
}

// track hands a new batch's offsets to the tracker.
func (c *Core) track(b *Batch) {
	ranges := b.inline.ranges[:0]
	memory := b.inline.offsets[:0]
	for i := range b.parts {
		part := &b.parts[i]
		ranges = append(ranges, offsets.Range{Partition: part.partition.offsets, Offsets: buffer.Covers(memory, part.Runs)})
		memory = nil
	}
	b.offsets = c.tracker.Dispatch(ranges)
}

// Returned takes the result of a Call.
func (c *Core) Returned(now time.Time, b *Batch, res Result) {
	c.releasePermit(b, b.sinkOutcome(now, res))
	if c.cfg.Repeatable {
		res = res.allOrNothing()
	}
	c.update(b, func() {
		switch {
		case res.Outcome == NotCalled:
			b.calls--
			c.itemize(b)
		case res.Outcome == Fatal:
			b.err = res.Err
			c.itemize(b)
		case b.step.cancelled:
			c.itemize(b)
		case res.Outcome == Succeeded && b.retry == nil: // the call had the whole batch
			c.recordSuccess(now, b)
			for i := range b.parts {
				b.parts[i].settled = b.parts[i].Runs
			}
		default:
			// Package retry may have a message that was written run again, to keep its lane in order.
			for _, position := range c.applyResult(now, b, res) {
				if res.wrote(position) {
					b.markSettled(position)
				}
			}
		}
		c.proceed(now, b)
	})
}

// GaveUp takes the result of a GiveUp: the positions of the messages that something has taken and,
// unless that is all of them, why.
func (c *Core) GaveUp(now time.Time, b *Batch, taken []int, err error) {
	c.update(b, func() {
		if !b.step.cancelled {
			for _, position := range taken {
				b.markSettled(position)
			}
			c.recordGiveUp(b, taken, err)
		}
		c.proceed(now, b)
	})
}

// markSettled notes the message at a position in the step that has just ended.
func (b *Batch) markSettled(position int) {
	m := b.messages[b.step.messages[position]]
	b.parts[m.part].settled = append(b.parts[m.part].settled, m.Run)
}

// ack acknowledges the messages that are marked as settled, and frees their memory.
func (c *Core) ack(b *Batch) {
	for i := range b.parts {
		part := &b.parts[i]
		if len(part.settled) == 0 {
			continue
		}
		p := part.partition
		c.scratch = buffer.Covers(c.scratch, part.settled)
		c.tracker.Ack(b.offsets, i, c.scratch)
		c.advance(p)
		if p.finished != nil { // SkipFinished lists them in the commit's metadata
			p.finished.Add(c.scratch)
			c.commits.MarkDirty(p.commit)
		}
		settled := buffer.Count(part.settled)
		if b.Range != nil {
			c.finishCut(b, settled)
		}
		c.totals.Messages += int64(settled)
		c.buffer.Release(&part.Part, part.settled)
		part.settled = nil
	}
}

// finishCut has a range recorded as finished, once the last of its messages is settled.
func (c *Core) finishCut(b *Batch, settled int) {
	b.Range.unsettled -= settled
	if p := b.parts[0].partition; b.Range.unsettled == 0 && p.state != ended {
		b.cutOf().Finished = true
		c.commits.MarkDirty(p.commit)
	}
}

// skip passes over a stretch of the log that the buffer has found nothing to deliver in.
func (c *Core) skip(s buffer.Skip) {
	p := c.byID[s.Partition.ID()]
	c.tracker.Skip(p.offsets, s.Span)
	if p.finished != nil && !s.Expired {
		p.finished.Add(append(c.scratch[:0], s.Span))
	}
}

// rewind has a partition give back what it has not dispatched. That is fetched again later.
func (c *Core) rewind(p *partition) {
	c.invalidate(p)
	from, again := c.buffer.Rewind(p.buffer)
	if !again {
		return
	}
	c.tracker.Rewind(p.offsets, from)
	if p.finished != nil {
		p.finished.Rewind(from)
	}
}

// collectReleased has the partitions committed whose watermark the ordered queue has moved.
func (c *Core) collectReleased() {
	c.setAsideBlockers()
	for _, moved := range c.tracker.CollectReleased() {
		if p := c.byID[moved.ID()]; p != nil {
			c.advance(p)
		}
	}
}

// advance has p committed if its watermark has moved. Only a commit makes room for more cuts, so a
// partition that has none left does not wait for the lazy interval.
func (c *Core) advance(p *partition) {
	moved := c.commits.Advance(p.commit, p.offsets.Watermark())
	if moved && c.outOfRoom(p) {
		c.commits.Barrier(p.commit)
	}
}

// position returns what a commit of the partition stores now.
func (c *Core) position(p *partition) source.Position {
	pos := p.buffer.Position(p.offsets.Watermark())
	pos.Metadata = c.metadata(p, pos.Offset)
	return pos
}
