package offsets

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/spans"
)

type mark int

const (
	waiting mark = iota
	dispatched
	acked
	skipped
)

// A log is the naive model of a partition: one mark for each offset.
type log struct {
	*Partition
	marks     [24]mark
	watermark int64
}

func (l *log) firstOwed() int64 {
	return int64(slices.IndexFunc(l.marks[:], func(m mark) bool { return m < acked }))
}

// draw returns some of the offsets that have a mark. The last one always stays waiting.
func (l *log) draw(t *rapid.T, with mark) (set spans.Set) {
	bits := rapid.Uint32().Draw(t, "offsets")
	for offset := range int64(len(l.marks) - 1) {
		if l.marks[offset] == with && bits>>offset&1 == 1 {
			set.Add(spans.Span{From: offset, To: offset + 1})
		}
	}
	return set
}

func (l *log) set(offsets spans.Set, to mark) {
	for offset := range l.marks {
		if offsets.Contains(int64(offset)) {
			l.marks[offset] = to
		}
	}
}

type batch struct {
	*Batch
	logs    []*log
	offsets []spans.Set
	aside   bool
}

func (b *batch) inQueue() bool {
	for i, l := range b.logs {
		for offset, m := range l.marks {
			if m == dispatched && b.offsets[i].Contains(int64(offset)) {
				return !b.aside
			}
		}
	}
	return false
}

func TestWatermarksAgreeWithAMarkForEachOffset(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tracker := New()
		logs := []*log{{Partition: tracker.Open(record.Partition{ID: 0}, 0)}, {Partition: tracker.Open(record.Partition{ID: 1}, 0)}}
		var batches []*batch
		anyBatch := func(t *rapid.T) *batch {
			if len(batches) == 0 {
				t.Skip()
			}
			return rapid.SampledFrom(batches).Draw(t, "batch")
		}
		t.Repeat(map[string]func(*rapid.T){
			"dispatch": func(t *rapid.T) {
				b := &batch{}
				var ranges []Range
				for _, l := range logs {
					if offsets := l.draw(t, waiting); len(offsets) > 0 {
						l.set(offsets, dispatched)
						b.logs, b.offsets = append(b.logs, l), append(b.offsets, offsets)
						ranges = append(ranges, Range{l.Partition, slices.Clone(offsets)})
					}
				}
				if len(ranges) > 0 {
					b.Batch = tracker.Dispatch(ranges)
					batches = append(batches, b)
				}
			},
			"ack": func(t *rapid.T) {
				b := anyBatch(t)
				i := rapid.IntRange(0, len(b.logs)-1).Draw(t, "range")
				settled := spans.Set{{From: 0, To: 99}} // with offsets that are not the batch's
				if rapid.Bool().Draw(t, "partly") {
					settled = b.logs[i].draw(t, dispatched)
				}
				tracker.Ack(b.Batch, i, settled)
				for offset := range int64(len(b.logs[i].marks)) {
					if settled.Contains(offset) && b.offsets[i].Contains(offset) {
						b.logs[i].marks[offset] = acked
					}
				}
			},
			"set aside": func(t *rapid.T) {
				b := anyBatch(t)
				tracker.SetAside(b.Batch)
				b.aside = true
			},
			"skip": func(t *rapid.T) {
				l := rapid.SampledFrom(logs).Draw(t, "log")
				for _, span := range l.draw(t, waiting) {
					tracker.Skip(l.Partition, span)
					l.set(spans.Set{span}, skipped)
				}
			},
			"rewind": func(t *rapid.T) {
				l := rapid.SampledFrom(logs).Draw(t, "log")
				from := len(l.marks)
				for from > int(l.NextToDispatch()) && (l.marks[from-1] == waiting || l.marks[from-1] == skipped) {
					from--
				}
				tracker.Rewind(l.Partition, int64(from))
				clear(l.marks[from:])
			},
			"": func(t *rapid.T) {
				tracker.CollectReleased()
				for _, l := range logs {
					require.EqualValues(t, slices.Index(l.marks[:], waiting), l.NextToDispatch())
					require.LessOrEqual(t, l.Watermark(), l.firstOwed(), "no loss")
					require.GreaterOrEqual(t, l.Watermark(), l.watermark, "no regression")
					l.watermark = l.Watermark()
					if !slices.ContainsFunc(batches, (*batch).inQueue) {
						require.Equal(t, l.firstOwed(), l.Watermark(), "progress")
					}
				}
			},
		})
	})
}

func TestAnOffsetCannotBeDispatchedTwice(t *testing.T) {
	tracker := New()
	p := tracker.Open(record.Partition{}, 10)
	tracker.Skip(p, spans.Span{From: 20, To: 30})
	for _, span := range []spans.Span{{From: 9, To: 11}, {From: 15, To: 21}} {
		assert.Panics(t, func() { tracker.Dispatch([]Range{{p, spans.Set{span}}}) })
	}
}
