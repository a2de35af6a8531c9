package ordered

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

type modelEntry struct {
	ticket     *Ticket[int]
	messages   []Position[int]
	checkpoint []Position[int]
	finished   bool
}

// prefix is the naive model: it replays every entry from the first.
func prefix(entries []*modelEntry) map[int]int64 {
	safe := map[int]int64{}
	for _, e := range entries {
		if !e.finished {
			break
		}
		for _, pos := range e.checkpoint {
			safe[pos.Partition] = pos.Offset
		}
	}
	return safe
}

func TestQueueAgreesWithModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			q         = New[int]()
			entries   []*modelEntry
			next      [4]int64
			committed = map[int]int64{}
			partition = rapid.IntRange(0, len(next)-1)
		)
		unfinished := func() []*modelEntry {
			return slices.DeleteFunc(slices.Clone(entries), func(e *modelEntry) bool { return e.finished })
		}
		t.Repeat(map[string]func(*rapid.T){
			"dispatch": func(t *rapid.T) {
				e := &modelEntry{}
				for _, p := range rapid.SliceOfNDistinct(partition, 1, 4, rapid.ID).Draw(t, "partitions") {
					offset := next[p] + rapid.Int64Range(0, 3).Draw(t, "gap")
					next[p] = offset + rapid.Int64Range(1, 3).Draw(t, "length")
					e.messages = append(e.messages, Position[int]{p, offset})
					e.checkpoint = append(e.checkpoint, Position[int]{p, next[p]})
				}
				e.ticket = q.Dispatch(e.checkpoint...)
				entries = append(entries, e)
			},
			"skip": func(t *rapid.T) {
				p := partition.Draw(t, "partition")
				next[p] += rapid.Int64Range(1, 1<<40).Draw(t, "gap")
				q.Skip(Position[int]{p, next[p]})
				entries = append(entries, &modelEntry{checkpoint: []Position[int]{{p, next[p]}}, finished: true})
			},
			"finish": func(t *rapid.T) {
				open := unfinished()
				if len(open) == 0 {
					return
				}
				e := open[rapid.IntRange(0, len(open)-1).Draw(t, "batch")]
				e.finished = true
				q.Finish(e.ticket)
			},
			"commit": func(t *rapid.T) {
				for _, pos := range q.Take() {
					require.Greater(t, pos.Offset, committed[pos.Partition], "the commit fell")
					committed[pos.Partition] = pos.Offset
				}
				for _, e := range unfinished() {
					for _, m := range e.messages {
						require.LessOrEqual(t, committed[m.Partition], m.Offset, "the commit passed unfinished work")
					}
				}
				require.Equal(t, prefix(entries), committed, "the commit is not the whole prefix")
			},
		})
	})
}

func TestSkipsBehindASlowBatchShareOneEntry(t *testing.T) {
	q := New[int]()
	slow := q.Dispatch(Position[int]{0, 1})
	for i := range int64(1000) {
		q.Skip(Position[int]{int(i % 2), 2 + i})
	}
	assert.Equal(t, 1, q.finished.Size())
	q.Finish(slow)
	assert.Equal(t, []Position[int]{{0, 1}, {0, 1000}, {1, 1001}}, q.Take())
}

func TestFinishingTwicePanics(t *testing.T) {
	q := New[int]()
	ticket := q.Dispatch()
	q.Finish(ticket)
	assert.Panics(t, func() { q.Finish(ticket) })
}

func TestABatchInOrderAllocatesOnlyItsTicket(t *testing.T) {
	q, checkpoint := New[int](), []Position[int]{{0, 1}}
	assert.LessOrEqual(t, testing.AllocsPerRun(100, func() { q.Finish(q.Dispatch(checkpoint...)) }), 1.0)
}

// BenchmarkQueue finishes 16 batches in reverse order, the heap's worst case.
func BenchmarkQueue(b *testing.B) {
	q, checkpoint := New[int](), []Position[int]{{0, 1}}
	var tickets [16]*Ticket[int]
	b.ReportAllocs()
	for range b.N {
		for i := range tickets {
			tickets[i] = q.Dispatch(checkpoint...)
		}
		for _, ticket := range slices.Backward(tickets[:]) {
			q.Finish(ticket)
		}
		q.Take()
	}
}
