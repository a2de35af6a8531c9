package commit

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/kqbatch/kqbatch/internal/alarm"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

var errBroker = errors.New("the broker has failed")

// A model is a partition as the broker sees it. Its version counts the changes of its metadata.
type model struct {
	*Partition
	watermark, stored      int64
	version, storedVersion int
	storedAt               time.Time
	barriers               map[Barrier]int // the version that each waits for
	closed                 bool
}

type sent struct {
	*model
	offset  int64
	version int
}

type world struct {
	*Committer
	now      time.Time
	wake     alarm.Alarm
	models   []*model
	inFlight []sent
	batches  []map[*model]int64
}

func (w *world) send(t require.TestingT) {
	w.wake.Clear()
	due := w.Due(w.now, false, false)
	require.False(t, len(due) > 0 && len(w.inFlight) > 0, "two commits are in flight")
	for _, p := range due {
		m := w.models[p.ID().ID]
		require.False(t, m.closed)
		w.Sent(w.now, p, source.Position{Offset: m.watermark})
		w.inFlight = append(w.inFlight, sent{m, m.watermark, m.version})
	}
}

func (w *world) answer(failures uint8) {
	results := make([]source.CommitResult, len(w.inFlight))
	for i, s := range w.inFlight {
		if failures>>i&1 == 1 {
			results[i].Err = errBroker
		} else if !s.closed {
			s.stored, s.storedVersion, s.storedAt = s.offset, s.version, w.now
		}
	}
	w.inFlight = nil
	w.Answered(w.now, results)
}

func (w *world) check(t *rapid.T) {
	used := 0
	for _, ends := range w.batches {
		if slices.ContainsFunc(w.models, func(m *model) bool { return !m.closed && ends[m] > m.stored }) {
			used++
		}
	}
	require.Equal(t, used, w.WindowUsed())
	for _, m := range w.models {
		require.Equal(t, m.stored, m.Committed())
		require.True(t, m.closed || !m.Idle() || m.stored == m.watermark && m.storedVersion == m.version)
		for barrier, version := range m.barriers {
			require.Equal(t, m.storedVersion >= version, barrier.Passed())
		}
	}
}

func TestCommitsAgreeWithAModelOfTheBroker(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := &world{now: time.Unix(1e9, 0)}
		w.Committer = New(Config{CommitAtOnce: rapid.Bool().Draw(t, "eager"), Interval: time.Duration(rapid.IntRange(0, 3).Draw(t, "interval")) * time.Second, Window: 8}, &w.wake)
		for id := range int32(3) {
			start := source.Start{Position: source.Position{Partition: record.Partition{ID: id}}}
			w.models = append(w.models, &model{Partition: w.Open(w.now, start), barriers: map[Barrier]int{}})
		}
		one := func(t *rapid.T) *model { return rapid.SampledFrom(w.models).Draw(t, "partition") }
		t.Repeat(map[string]func(*rapid.T){
			"dispatch": func(t *rapid.T) {
				slot, ends := &Slot{}, map[*model]int64{}
				for _, m := range []*model{one(t), one(t)} {
					if !m.closed && ends[m] == 0 {
						ends[m] = m.watermark + 2
						w.Occupy(slot, m.Partition, ends[m])
					}
				}
				w.batches = append(w.batches, ends)
			},
			"settle": func(t *rapid.T) {
				m := one(t)
				m.watermark++
				w.Advance(m.Partition, m.watermark)
			},
			"barrier": func(t *rapid.T) {
				m := one(t)
				m.version++
				m.barriers[w.Barrier(m.Partition)] = m.version
			},
			"close": func(*rapid.T) {
				w.models[0].closed = true
				w.Close(w.models[0].Partition)
			},
			"wait": func(t *rapid.T) {
				w.now = w.now.Add(time.Duration(rapid.IntRange(1, 5000).Draw(t, "ms")) * time.Millisecond)
			},
			"send":   func(t *rapid.T) { w.send(t) },
			"answer": func(t *rapid.T) { w.answer(rapid.Uint8().Draw(t, "failures")) },
			"":       w.check,
		})

		// Left to its own alarm, it stores everything and lets nothing expire.
		w.answer(0)
		for end := w.now.Add(2 * unknownPeriod); w.now.Before(end); {
			w.send(t)
			if len(w.inFlight) > 0 {
				w.answer(0)
				continue
			}
			at, set := w.wake.Next()
			require.True(t, set)
			w.now = at
		}
		for _, m := range w.models[1:] {
			require.Equal(t, m.watermark, m.stored)
			require.Equal(t, m.version, m.storedVersion)
			require.LessOrEqual(t, w.now.Sub(m.storedAt), 2*renewPeriod)
		}
	})
}

func TestOnlyOptionalSectionsShrinkWhenTheBrokerRefusesMetadata(t *testing.T) {
	c, now := New(Config{CommitAtOnce: true, MetadataLimit: 64}, &alarm.Alarm{}), time.Unix(1e9, 0)
	optional := Section{Encode: func(room int) string { return strings.Repeat("o", room) }}
	required := Section{Required: true, Encode: func(int) string { return strings.Repeat("r", 20) }}
	p := c.Open(now, source.Start{})
	c.MarkDirty(p)
	var tried []string
	for len(c.Due(now, false, false)) > 0 {
		metadata := c.Metadata(optional, required)
		tried = append(tried, metadata)
		c.Sent(now, p, source.Position{Metadata: metadata})
		c.Answered(now, []source.CommitResult{{Err: errBroker, TooLarge: true}})
	}
	whole := required.Encode(0)
	assert.Equal(t, []string{optional.Encode(44) + whole, optional.Encode(12) + whole, whole}, tried)
	assert.Equal(t, errBroker, p.Fault().Err)
}

func TestASuccessorIsNotCommittedPastWhatIsStored(t *testing.T) {
	var now time.Time
	c := New(Config{}, &alarm.Alarm{})
	old := c.Open(now, source.Start{Position: source.Position{Offset: 100}})
	c.Close(old)
	assert.EqualValues(t, 100, c.Reopen(now, old, source.Position{Offset: 200}).Committed())
	assert.EqualValues(t, 50, c.Reopen(now, old, source.Position{Offset: 50}).Committed())
}
