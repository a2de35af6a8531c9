package core

import (
	"slices"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/sched"
	"github.com/kqbatch/kqbatch/internal/source"
)

// checkStart sees a batch when it gets its permit. Its call may come later, after a wait for the
// rate limiter or a commit, and the edge then looks again for a pause or a hold.
func (w *world) checkStart(b *Batch) {
	firstCall := b.calls == count(b.state == calling)
	switch {
	case firstCall && w.core.operator.paused:
		broken("batches", "a batch starts during a pause")
	case w.halted || w.now.Before(w.heldUntil):
		broken("bounds", "a call starts during a hold, or after a fatal error")
	case b.step.permit.Alone && len(w.neighbours) > 0:
		broken("bounds", "a trial starts beside another worker's call")
	}
	for _, r := range b.callRuns() {
		if id := r.Partition(); w.suspended>>id.ID&1 == 1 || r.Last() >= w.end(id) {
			broken("batches", "%v is paused, or offset %d is past its end", id, r.Last())
		}
	}
}

func (w *world) checkCall(call Call, s *pending) {
	if n := len(s.messages); n == 0 || n > w.ChunkSize || w.ChunkBytes > 0 && n > w.ChunkBytes {
		broken("batches", "a call has %d messages", n)
	}
	if r := call.Batch.Range; r != nil {
		isIt := func(cut resume.Cut) bool {
			return cut.From == r.From && cut.To == r.To && cut.Millis == r.Time.UnixMilli()
		}
		if !slices.ContainsFunc(cutsOf(w.stored[s.messages[0].id.ID]), isIt) {
			broken("one id for each offset", "%+v is called, and is not stored", r)
		}
	}
	first, calls, permit := s.messages[0], 0, call.Batch.step.permit
	for _, other := range w.steps {
		calls += count(other.kind == calling || other.kind == givingUp)
	}
	if calls > w.Processors || permit.Alone && !permit.BesideHung && w.calls(first.id.ID) > 1 {
		broken("bounds", "%d calls at once", calls)
	}
	for _, m := range s.messages {
		if w.Scope == sched.PerTopic && m.id.Topic != first.id.Topic || w.Scope == sched.PerPartition && m.id != first.id {
			broken("batches", "%v shares a batch with %v", m.id, first.id)
		}
		m.begun[m.offset] = true
		l, ordered := m.lane(w.Order)
		sameLane := func(other delivery) bool { o, _ := other.lane(w.Order); return ordered && o == l }
		for offset := m.committed; offset < m.offset; offset++ {
			before := delivery{m.tenure, offset}
			if !m.settled[offset] && (sameLane(before) || w.Processors == 1) && !slices.Contains(s.messages, before) {
				broken("lane order", "%v offset %d began before offset %d was settled", m.id, m.offset, offset)
			}
		}
		for _, other := range w.steps {
			if other != s && slices.ContainsFunc(other.messages, sameLane) {
				broken("lane overlap", "%v offset %d began while another call had its lane", m.id, m.offset)
			}
		}
	}
	open := 0
	for _, t := range w.tenures {
		for _, begun := range t.begun[t.committed:] {
			open += count(begun && t.live)
		}
	}
	if open > (w.Window+count(w.Order == resume.ByKey))*w.ChunkSize {
		broken("bounds", "%d messages are begun and not committed", open)
	}
}

func (w *world) checkCommit(positions []source.Position) {
	if w.commit != nil {
		broken("no regression", "two commits are in flight")
	}
	for _, pos := range positions {
		t := w.tenures[pos.Partition.ID]
		if !t.live || pos.Offset < t.sent || slices.Contains(w.senders, t) {
			broken("no regression", "the commit %v follows one of %d; its partition is live: %v", pos, t.sent, t.live)
		}
		payload := ranges(pos)
		for offset, settled := range t.settled {
			if !settled && (int64(offset) < pos.Offset || payload.Settled.Contains(int64(offset))) {
				broken("no loss", "the commit %v passes or lists offset %d, which is not settled", pos, offset)
			}
		}
		t.sent, w.senders = pos.Offset, append(w.senders, t)
		w.note(int64(t.id.ID), pos.Offset)
	}
	w.commit = positions
}

// checkProgress has the view look at every message that it may, and report none as settled that is not.
func (w *world) checkProgress() {
	for i, view := range w.core.View(w.now).Partitions {
		settled := w.tenures[view.Partition.ID].settled
		most := 0
		for _, is := range settled[min(int(view.Committed), len(settled)):] {
			most += count(is)
		}
		p := w.core.partitions[i]
		dropsWork := p.state != consuming || p.seeking
		if view.Settled < 0 || view.Settled > int64(most) && !dropsWork {
			broken("progress", "%v reports %d settled above its commit, of %d", view.Partition, view.Settled, most)
		}
	}
}

// checkState compares the core's own data with the model.
func (w *world) checkState() {
	w.checkProgress()
	bytes := 0
	for block, t := range w.blocks {
		bytes += count(t.live) * block.Size()
	}
	for _, p := range w.core.partitions {
		bytes += p.buffer.Waiting() * record.MessageSize
		w.checkCounts(p)
		watermark := p.offsets.Watermark()
		if owed := slices.Index(w.tenures[p.id.ID].settled, false); owed >= 0 && int64(owed) < watermark {
			broken("no loss", "%v has the watermark %d, and offset %d is not settled", p.id, watermark, owed)
		}
		if watermark < p.commit.Committed() {
			broken("no regression", "%v has the watermark %d, below its commit", p.id, watermark)
		}
	}
	for _, b := range w.core.batches {
		whole := w.Clamped && w.CrashLimit == 0 && !sharedWithALeaver(b)
		for i, part := range b.parts {
			bytes += count(part.partition.state != ended) * part.Left() * record.MessageSize
			if whole && part.partition.offsets.Watermark() > b.Extents[i].First {
				broken("bounds", "clamped mode commits inside the batch %v", b.Extents)
			}
		}
	}
	// The world does not see the blocks that Compact makes. The buffer's own model does.
	copies := w.Order == resume.ByKey && w.BufferBytes < plenty
	if counted := w.core.buffer.Bytes(); counted < bytes || counted > bytes && !copies {
		broken("bounds", "the partitions hold %d bytes, and the buffer counts %d", bytes, w.core.buffer.Bytes())
	}
}

func (w *world) checkCounts(p *partition) {
	active, running, failed := 0, 0, 0
	for _, b := range w.core.batches {
		if b.has(func(other *partition) bool { return other == p }) {
			active, running, failed = active+1, running+count(b.hasProcessor()), failed+count(b.err != nil)
		}
	}
	if active != p.sched.Active() || running != p.sched.Running() || failed > 0 != p.sched.HasFailedBatch() {
		broken("isolation", "%v has %d batches, %d running and %d failed, and the scheduler counts %+v", p.id, active, running, failed, *p.sched)
	}
}

func sharedWithALeaver(b *Batch) bool {
	return slices.ContainsFunc(b.parts, func(p part) bool { return p.partition.state != consuming || p.partition.seeking })
}
