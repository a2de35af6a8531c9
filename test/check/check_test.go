package check

import (
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
)

var (
	part  = Partition{"t", 0}
	first = Generation{"a", 1}
)

func refs(offsets ...int64) (out []Ref) {
	for _, offset := range offsets {
		out = append(out, Ref{Partition: part, Offset: offset})
	}
	return out
}

func commit(h *History, g Generation, offset int64) {
	c := &Commit{Generation: g, Ref: Ref{Partition: part, Offset: offset}}
	h.Sent(c)
	h.Stored(c)
}

func write(h *History, offsets ...int64) {
	call := h.Began("c", refs(offsets...))
	h.Settled(refs(offsets...), false)
	h.Ended(call, false)
}

func TestEachCheckerFailsOnItsFaultAlone(t *testing.T) {
	for name, tc := range map[string]struct {
		rules Rules
		run   func(*History)
		want  []Guarantee
	}{
		"a clean run": {Rules{Lanes: KeyLanes, Window: 3, Complete: true, Graceful: true, Fenced: true},
			func(h *History) { write(h, 0, 1, 2); commit(h, first, 3) }, nil},
		"a commit ahead of the sink": {Rules{}, func(h *History) { commit(h, first, 1); write(h, 0) }, []Guarantee{NoLoss}},
		"a falling commit":           {Rules{}, func(h *History) { write(h, 0, 1); commit(h, first, 2); commit(h, first, 1) }, []Guarantee{NoRegression}},
		"a stranger's commit":        {Rules{}, func(h *History) { commit(h, Generation{"a", 2}, 0) }, []Guarantee{NoRegression}},
		"a new owner going back": {Rules{}, func(h *History) {
			write(h, 0)
			commit(h, first, 1)
			h.Assigned("d", Generation{"b", 2}, []Partition{part})
			commit(h, Generation{"b", 2}, 0)
		}, []Guarantee{NoRegression}},
		"a late commit": {Rules{}, func(h *History) {
			late := &Commit{Generation: first, Ref: Ref{Partition: part, Offset: 0}}
			h.Sent(late)
			write(h, 0)
			commit(h, first, 1)
			h.Stored(late)
		}, nil},
		"a regression after a seek": {Rules{}, func(h *History) {
			write(h, 0, 1, 2)
			commit(h, first, 3)
			h.Sought(Ref{Partition: part})
			commit(h, first, 0)
			commit(h, first, 2)
			h.Assigned("d", Generation{"b", 2}, []Partition{part})
			commit(h, Generation{"b", 2}, 1)
		}, []Guarantee{NoRegression}},
		"more repeats than a late commit explains": {Rules{Window: 3}, func(h *History) {
			late := &Commit{Generation: first, Ref: Ref{Partition: part, Offset: 0}}
			h.Sent(late)
			write(h, 0)
			commit(h, first, 1)
			h.Stored(late)
			write(h, 0)
			write(h, 0)
			commit(h, first, 1)
		}, []Guarantee{Bounds}},
		"lag at the end":      {Rules{Complete: true}, func(h *History) { write(h, 0, 1, 2) }, []Guarantee{Progress}},
		"a repeat":            {Rules{Graceful: true}, func(h *History) { write(h, 0); write(h, 0) }, []Guarantee{HandOver}},
		"a window overrun":    {Rules{Window: 1}, func(h *History) { write(h, 0, 1) }, []Guarantee{Bounds}},
		"an unsorted batch":   {Rules{}, func(h *History) { write(h, 1, 0) }, []Guarantee{Batches}},
		"a phantom":           {Rules{}, func(h *History) { write(h, 7) }, []Guarantee{Batches}},
		"a key out of order":  {Rules{Lanes: KeyLanes}, func(h *History) { write(h, 1) }, []Guarantee{LaneOrder}},
		"a key left on stale": {Rules{Lanes: KeyLanes, Complete: true, Fenced: true}, func(h *History) { write(h, 0, 1, 2); write(h, 0); commit(h, first, 3) }, []Guarantee{LaneOrder}},
		"two calls on a key": {Rules{Lanes: KeyLanes}, func(h *History) {
			call := h.Began("c", refs(0))
			h.Settled(refs(0), false)
			write(h, 1)
			h.Ended(call, false)
		}, []Guarantee{LaneOverlap}},
		"no start position": {Rules{}, func(h *History) { h.events = h.events[:1]; write(h, 0) }, []Guarantee{Pinned}},
	} {
		t.Run(name, func(t *testing.T) {
			h := &History{}
			for _, ref := range refs(0, 1, 2) {
				h.Produced(ref, []byte("key"))
			}
			h.Assigned("c", first, []Partition{part})
			commit(h, first, 0)
			tc.run(h)
			assert.ElementsMatch(t, tc.want, slices.Collect(maps.Keys(h.Check(tc.rules).Violations)))
		})
	}
}
