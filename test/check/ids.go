package check

import (
	"slices"
	"time"
)

// A Batch is what a Repeatable consumer says of a call.
type Batch struct {
	ID        string
	Partition Partition
	From, To  int64
	Time      time.Time
	Repeat    bool
}

// ids is the replay's part of Repeatable.
type ids struct {
	batches map[string]Batch      // as each was first seen
	of      map[*message][]string // that a message has come under
	written map[*message]int
}

// Identified records the batch of a call.
func (h *History) Identified(b Batch, refs []Ref) { h.add(func(r *replay) { r.identified(b, refs) }) }

// Inserted records a write to a sink that knows only ids: it settles messages unless it has had the id.
func (h *History) Inserted(id string, refs []Ref, cutShort bool) {
	h.mu.Lock()
	if h.inserted == nil {
		h.inserted = map[string]bool{}
	}
	known := h.inserted[id]
	h.inserted[id] = true
	h.mu.Unlock()
	if known {
		h.add(func(r *replay) { r.Ignored++ })
		return
	}
	h.add(func(r *replay) { r.inserted(refs) })
	h.Settled(refs, cutShort)
}

// Deleted records that retention or compaction may have removed the chosen messages, of those
// that the partition has by now. They need not be delivered.
func (h *History) Deleted(id Partition, chosen func(offset int64) bool) {
	h.add(func(r *replay) {
		for _, m := range r.partition(id).log {
			m.skipped = m.skipped || chosen(m.offset)
		}
	})
}

func (r *replay) identified(b Batch, refs []Ref) {
	first, seen := r.ids.batches[b.ID]
	if !seen {
		first = b
		r.ids.batches[b.ID] = b
	}
	if first.Partition != b.Partition || first.From != b.From || first.To != b.To || !first.Time.Equal(b.Time) {
		r.violate(OneRange, "%+v has the id of %+v", b, first)
	}
	if seen && !b.Repeat && !r.rules.Frozen {
		r.violate(OneRange, "%+v is not marked as a repeat", b)
	}
	for _, ref := range refs {
		m := r.messages[ref]
		switch {
		case m == nil: // began judges it
		case ref.Partition != b.Partition || ref.Offset < b.From || ref.Offset >= b.To:
			r.violate(OneRange, "%v is outside %+v", ref, b)
		case ref.Life > 0 && r.written[ref].Sub(b.Time) >= time.Millisecond:
			r.violate(OneRange, "%v was written after %+v was cut, to another log", ref, b)
		case !slices.Contains(r.ids.of[m], b.ID):
			r.ids.of[m] = append(r.ids.of[m], b.ID)
			if len(r.ids.of[m]) > 1+r.renewals(ref, m) {
				r.violate(OneID, "%v has come under the ids %v", ref, r.ids.of[m])
			}
		}
	}
}

// renewals counts the events so far after which a message may come under a new id: a seek to it or
// below, an erased commit, and a truncation below the end of one of its ranges.
func (r *replay) renewals(ref Ref, m *message) int {
	p := r.partition(ref.Partition)
	end := ref.Offset + 1
	for _, id := range r.ids.of[m] {
		end = max(end, r.ids.batches[id].To)
	}
	n := p.erasures
	for _, offset := range p.seeks {
		if offset <= ref.Offset {
			n++
		}
	}
	for _, c := range r.changes {
		if c.Partition == ref.Partition && c.Offset < end && c.Life > ref.Life {
			n++
		}
	}
	return n
}

func (r *replay) inserted(refs []Ref) {
	for _, ref := range refs {
		m := r.messages[ref]
		if m == nil {
			continue
		}
		r.ids.written[m]++
		if r.ids.written[m] > 1+r.renewals(ref, m) {
			r.violate(Once, "%v was written %d times", ref, r.ids.written[m])
		}
	}
}
