package core

import (
	"slices"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/source"
)

func (w *world) checkCall(call Call, s *step) {
	direct := !w.Limited && !call.Batch.pass.Alone // after a wait for a permit or a commit, the edge looks again
	if n := len(s.messages); n == 0 || n > w.ChunkSize || w.ChunkBytes > 0 && n > w.ChunkBytes || call.Attempt == 1 && w.core.paused && direct {
		broken("batches", "a call has %d messages; paused: %v", n, w.core.paused)
	}
	if w.now.Before(w.heldUntil) && !w.Limited {
		broken("bounds", "a call starts during a hold")
	}
	first, calls := s.messages[0], 0
	for _, other := range w.steps {
		calls += count(other.state == calling || other.state == givingUp)
	}
	if calls > w.Processors || call.Batch.pass.Alone && w.calls(first.id.ID) > 1 {
		broken("bounds", "%d calls at once", calls)
	}
	for _, m := range s.messages {
		if w.Scope == PerTopic && m.id.Topic != first.id.Topic || w.Scope == PerPartition && m.id != first.id {
			broken("batches", "%v shares a batch with %v", m.id, first.id)
		}
		if w.suspended>>m.id.ID&1 == 1 && direct {
			broken("batches", "%v is paused", m.id)
		}
		m.begun[m.offset] = true
		l, ordered := m.lane(w.Order)
		sameLane := func(other message) bool { o, _ := other.lane(w.Order); return ordered && o == l }
		for offset := m.committed; offset < m.offset; offset++ {
			before := message{m.tenure, offset}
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
			broken("no regression", "the commit %v follows one of %d; its lease is live: %v", pos, t.sent, t.live)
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

// checkState compares the core's own data with the model.
func (w *world) checkState() {
	c, bytes := w.core, 0
	for _, l := range c.leases {
		t := w.tenures[l.id.ID]
		bytes += l.bytes
		if l.committed > l.due || l.due > l.released || l.released > l.frontier || len(l.holds) > 0 && l.due > l.holds[0].From {
			broken("no loss", "%v: committed %d, due %d, released %d, holds %v, frontier %d", l.id, l.committed, l.due, l.released, l.holds, l.frontier)
		}
		if l.leaving { // it drops messages
			continue
		}
		if w.Clamped && w.CrashLimit == 0 && len(l.holds) > 0 && !slices.ContainsFunc(c.batches, sharedWithALeaver) {
			broken("bounds", "clamped mode has the holds %v", l.holds)
		}
		w.checkPlaces(l, t)
	}
	if bytes != c.bytes {
		broken("bounds", "the leases have %d bytes, and the core %d", bytes, c.bytes)
	}
}

func sharedWithALeaver(b *Batch) bool {
	return slices.ContainsFunc(b.parts, func(p part) bool { return p.lease.leaving || p.lease.ended || p.lease.seeking })
}

// checkPlaces finds each unsettled message that l has received in exactly one place.
func (w *world) checkPlaces(l *lease, t *tenure) {
	var (
		places [64]int
		blocks []*block
		bytes  int
	)
	see := func(r Run, admitted, held bool) {
		if r.block.lease != l {
			return
		}
		if !slices.Contains(blocks, r.block) {
			blocks, bytes = append(blocks, r.block), bytes+r.block.Size()
		}
		bytes += count(admitted) * r.Len() * record.MessageSize
		for i := r.from; i < r.to; i++ {
			offset := r.block.Offset(i)
			places[offset]++
			if l.holds.Contains(offset) != held {
				broken("no loss", "%v offset %d is set aside: %v; but the holds are %v", l.id, offset, held, l.holds)
			}
		}
	}
	for _, b := range l.inbox {
		see(Run{b, b.admitted, b.Len()}, false, false)
	}
	l.lanes.DeleteFunc(func(r Run) bool { see(r, true, false); return false })
	for _, b := range w.core.batches {
		for r := range b.unsettled {
			see(r, true, b.ticket == nil)
		}
	}
	for offset := l.committed; offset < l.next; offset++ {
		if places[offset] > 1 || places[offset] == 0 && !t.settled[offset] {
			broken("progress", "%v offset %d is in %d places", l.id, offset, places[offset])
		}
	}
	if bytes != l.bytes {
		broken("bounds", "%v holds %d bytes, and counts %d", l.id, bytes, l.bytes)
	}
}
