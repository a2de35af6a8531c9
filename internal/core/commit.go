package core

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/commit"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/source"
)

// commit sends the next commit, if one is due. Each offset and its metadata are one snapshot.
func (c *Core) commit(now time.Time) {
	urgent := c.drain.begun || c.operator.atEnds() || c.search.trial.partition != nil
	// Once a drain is out of time, a commit would race the release of its partitions.
	for _, due := range c.commits.Due(now, urgent, c.drain.expired(now)) {
		pos := c.position(c.byID[due.ID()])
		news := c.commits.Sent(now, due, pos)
		c.ready.Commit = append(c.ready.Commit, pos)
		c.ready.CommitHasNews = c.ready.CommitHasNews || news
	}
}

// Committed takes the result for each position of the commit in flight.
func (c *Core) Committed(now time.Time, results []source.CommitResult) {
	limit := c.commits.MetadataLimit()
	answered, stored := c.commits.Answered(now, results)
	for _, p := range answered {
		c.invalidate(c.byID[p.ID()])
		if c.drain.begun {
			c.commits.DelayResend(now, p)
		}
	}
	if stored {
		c.totals.Commits++
	}
	if lowered := c.commits.MetadataLimit(); lowered < limit {
		c.notify(MetadataLimited{lowered})
		c.fitCuts(now)
	}
}

// commitBeforeDelivery admits nothing more of p until its position and metadata are stored,
// because what the broker has now must not outlast a delivery.
func (c *Core) commitBeforeDelivery(p *partition) {
	p.barrier = c.commits.Barrier(p.commit)
	c.invalidate(p)
}

// metadata writes the sections of a commit at an offset. A new section is added here and in
// readMetadata, and its codec goes into package resume.
func (c *Core) metadata(p *partition, offset int64) string {
	if p.refusal != nil {
		return p.refusal.metadata
	}
	var sections []commit.Section
	if p.cuts != nil {
		sections = append(sections, commit.Section{Required: true, Encode: func(int) string { return p.cuts.Encode(offset) }})
	}
	if p.crashes != nil {
		sections = append(sections, commit.Section{Encode: func(room int) string {
			return p.crashes.Marker().EncodeWithin(p.id.Topic, p.id.ID, room)
		}})
	}
	if p.finished != nil {
		sections = append(sections, commit.Section{Encode: func(room int) string {
			return p.finished.Encode(offset, p.buffer.Epochs(), room)
		}})
	}
	return c.commits.Metadata(sections...)
}

// readMetadata takes in the sections with which a partition starts, in the order in which they are written.
func (c *Core) readMetadata(now time.Time, p *partition, start source.Start) {
	if c.inheritCuts(now, p, start) {
		return
	}
	marker, ranges := resume.CutMarker(p.id.Topic, p.id.ID, start.Metadata)
	if p.crashes != nil {
		c.inheritCrashes(p, marker, start)
	}
	if p.finished != nil && ranges != "" {
		settled, err := p.finished.Inherit(ranges, start.Offset, start.LogEnd)
		if err == nil {
			p.buffer.SkipSettled(settled)
			return
		}
		c.notify(IgnoredMetadata{p.id, start.Offset, err})
	}
	// Ranges that this member will replay must be erased first. If it crashed half way, the next
	// owner would skip the newer message of a key whose older one was the last to be written.
	if resume.Ours(ranges) {
		c.commitBeforeDelivery(p)
	}
}

// setAsideBlockers sets aside the batches that keep finished ones from being committed, when that
// matters: in a drain, and once half of the window is in use.
func (c *Core) setAsideBlockers() {
	if !c.drain.begun && !c.commits.HalfFull() {
		return
	}
	for _, b := range c.batches {
		switch {
		case c.cfg.Clamped:
			// The drain does not wait for the rest of this batch, so its settled part must be committed alone.
			if !b.leaving() && slices.ContainsFunc(b.parts, func(part part) bool { return part.partition.state == draining }) {
				c.tracker.SetAside(b.offsets)
			}
		case c.drain.begun, c.tracker.Overtaken(b.offsets):
			c.tracker.SetAside(b.offsets)
		default:
			return
		}
	}
}
