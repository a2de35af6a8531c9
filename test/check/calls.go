package check

import (
	"slices"
	"time"
)

// How a replay judges the calls to the sink.

func (r *replay) began(call *Call) {
	if len(call.refs) == 0 {
		r.violate(Batches, "a batch is empty")
	}
	highest, inCall := map[Partition]int64{}, map[*message]bool{}
	for _, ref := range call.refs {
		if before, ok := highest[ref.Partition]; ok && ref.Offset <= before {
			r.violate(Batches, "%v follows offset %d in a batch", ref, before)
		}
		highest[ref.Partition] = ref.Offset
		if p := r.partition(ref.Partition); p.storedAt == 0 && p.erasures == 0 && !r.rules.Shared {
			r.violate(Pinned, "%v was delivered before its partition had a commit", ref)
		}
		if t := r.holders[holding{call.consumer, ref.Partition}]; t != nil && t.begun[ref.Partition] != nil && !t.begun[ref.Partition][ref.Offset] {
			t.begun[ref.Partition][ref.Offset] = true
			t.open++
			r.WidestWindow = max(r.WidestWindow, t.window())
			if r.rules.Window > 0 && t.window() > r.rules.Window {
				r.violate(Bounds, "with %v a member has begun %d uncommitted messages; the bound is %d", ref, t.window(), r.rules.Window)
			}
		}
		m := r.messages[ref]
		if p := r.partition(ref.Partition); m == nil && p.erasures > 0 && ref.Offset < r.rules.Older[ref.Partition] {
			continue
		}
		if m == nil {
			r.violate(Batches, "%v should not have been delivered", ref)
			continue
		}
		inCall[m] = true
		if m.lane != nil {
			r.enterLane(call, ref, m, inCall)
		}
	}
}

func (r *replay) enterLane(call *Call, ref Ref, m *message, inCall map[*message]bool) {
	if m.before != nil && m.before.owed() && !m.before.erased && !inCall[m.before] {
		r.violate(LaneOrder, "%v began before offset %d of its lane was settled", ref, m.before.offset)
	}
	if !call.whole {
		return
	}
	// To a ServerSide group, a re-created topic's partitions are new ones, which need not wait for the old.
	ofAFormerLog := func(held Ref) bool {
		o := r.messages[held]
		return o != nil && o.lane == m.lane && o.erased && o.life < m.life
	}
	if other := m.lane.calls[call.consumer]; other != nil && other != call && !slices.ContainsFunc(other.refs, ofAFormerLog) {
		r.violate(LaneOverlap, "%v began while another call had its lane", ref)
	}
	m.lane.calls[call.consumer] = call
}

func (r *replay) ended(call *Call) {
	for _, ref := range call.refs {
		if m := r.messages[ref]; m != nil && m.lane != nil && m.lane.calls[call.consumer] == call {
			delete(m.lane.calls, call.consumer)
		}
	}
}

func (r *replay) settle(refs []Ref, cutShort bool) {
	for _, ref := range refs {
		m := r.messages[ref]
		if m == nil {
			continue // began has reported it
		}
		p := r.partitions[ref.Partition]
		since := r.written[ref]
		if p.lastSettle.After(since) {
			since = p.lastSettle
		}
		if r.now.Sub(since) >= time.Second {
			r.Stalls = append(r.Stalls, Stall{ref.Partition, since, r.now})
		}
		p.lastSettle = r.now
		m.settled++
		if m.settled > 1 {
			r.Repeated++
			if r.rules.Graceful {
				r.violate(HandOver, "%v was settled twice", ref)
			}
		}
		if m.lane != nil && !cutShort && !m.erased {
			m.lane.lastWritten = m
		}
	}
}
