package test

import (
	"context"
	"math"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/check"
	"github.com/kqbatch/kqbatch/test/tap"
)

func (w *world) seek(m *member, offset int64) error {
	w.history.Sought(check.Ref{Partition: check.Partition{Topic: w.cfg.Topic}, Offset: offset})
	return m.Seek(w.t.Context(), w.cfg.Topic, 0, offset)
}

func TestSeekSkipsAndRepeats(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		w.cfg.MaxRetry, w.cfg.SkipFinished, w.cfg.CommitInterval = kqbatch.RetryForever, true, 20*time.Millisecond
		w.produce(0, 40)
		var (
			written list[int64]
			stuck   atomic.Bool
		)
		m := w.start(func(_ context.Context, msgs batch) error {
			if msgs[0].Offset == 0 {
				stuck.Store(true)
				return errSink
			}
			written.add(offsets(msgs)...)
			return nil
		})
		w.until("the first batch fails", stuck.Load)
		require.NoError(t, w.seek(m, 7))
		assert.GreaterOrEqual(t, w.committed(), int64(7))
		w.commitReaches(40)

		m.PauseTopic(w.cfg.Topic)
		before := written.len()
		require.NoError(t, w.seek(m, 35))
		assert.EqualValues(t, 35, w.committed())
		assert.Equal(t, before, written.len())
		m.ResumeTopic(w.cfg.Topic)
		w.caughtUp()
		assert.Equal(t, []int64{35, 36, 37, 38, 39}, written.all()[before:])
	})
}

func TestSeekWaitsForRunningCalls(t *testing.T) {
	w := newWorld(t, 1)
	w.produce(0, 10)
	hold, release := holding(0)
	m := w.start(hold)
	w.until("it runs", func() bool { return m.Stats().Workers[0].Running > 0 })
	time.AfterFunc(300*time.Millisecond, release)
	require.NoError(t, w.seek(m, 10))
	assert.Equal(t, 10, w.history.Count())
}

func TestASeekThatCannotBeMadeSaysWhy(t *testing.T) {
	w := newWorld(t, 1)
	w.produce(0, 10)
	m := w.consumer(succeed)
	require.ErrorContains(t, m.Seek(t.Context(), w.cfg.Topic, 0, 0), "does not own")
	require.ErrorContains(t, m.SeekTime(t.Context(), time.Now()), "owns no partition")
	require.NoError(t, m.Start(t.Context()))
	w.caughtUp()
	for _, partition := range []int{1, -1, math.MinInt} {
		require.ErrorContains(t, m.Seek(t.Context(), w.cfg.Topic, partition, 0), "does not own")
	}
	for _, offset := range []int64{-1, 11} {
		require.ErrorContains(t, m.Seek(t.Context(), w.cfg.Topic, 0, offset), "want one from 0 to 10")
	}
	m.stop()
	require.ErrorContains(t, m.Seek(t.Context(), w.cfg.Topic, 0, 0), "does not own")
	assert.EqualValues(t, 10, w.committed())
}

func TestSeekTimeMovesEveryPartition(t *testing.T) {
	w := newWorld(t, 3)
	w.cfg.Workers, w.rules.Rewound = 2, true
	hour := time.Now().Add(-time.Hour)
	for p, times := range [][]int{{-2, -1, 0, 1}, {-2, -1}} {
		for i, r := range w.records(p, len(times)) {
			r.Timestamp = hour.Add(time.Duration(times[i]) * time.Minute)
			w.send(r)
		}
	}
	m := w.start(succeed)
	w.caughtUp()
	w.until("both workers have their share", func() bool {
		s := m.Stats().Partitions
		return len(s) == 3 && (s[0].Worker != s[1].Worker || s[1].Worker != s[2].Worker)
	})
	m.Pause()
	require.NoError(t, m.SeekTime(t.Context(), hour))
	assert.Equal(t, map[int32]int64{0: 2, 1: 2, 2: 0}, w.Committed(w.cfg.Group, w.cfg.Topic))
	require.NoError(t, m.SeekTime(t.Context(), time.Time{}))
	assert.Equal(t, map[int32]int64{0: 0, 1: 0, 2: 0}, w.Committed(w.cfg.Group, w.cfg.Topic))
	m.Resume()
	w.caughtUp()
}

func TestSeekDoesNotWaitForTheLimiter(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.DrainTimeout = time.Hour
	w.produce(0, 10)
	var asked atomic.Bool
	m := w.start(succeed, kqbatch.WithLimiter(func(ctx context.Context, _ int) error {
		asked.Store(true)
		<-ctx.Done()
		return ctx.Err()
	}))
	w.until("the limiter is asked", asked.Load)
	require.NoError(t, w.seek(m, 10))
}

// aged writes a message to a partition for each of the last n minutes, oldest first.
func (w *world) aged(partition, n int) {
	records := w.records(partition, n)
	for i, r := range records {
		r.Timestamp = time.Now().Add(time.Duration(i-n) * time.Minute)
	}
	w.send(records...)
}

func TestSeekTimeOnlyRepeatsAndSkipToOnlySkips(t *testing.T) {
	w := newWorld(t, 2)
	w.rules.Rewound = true
	for partition := range 2 {
		w.aged(partition, 100)
	}
	m := w.consumer(succeed)
	m.PauseTopic(w.cfg.Topic, 0)
	require.NoError(t, m.Start(t.Context()))
	commits := func() map[int32]int64 { return w.Committed(w.cfg.Group, w.cfg.Topic) }
	w.until("partition 1 is done", func() bool { return commits()[1] == 100 })
	m.Pause()

	require.NoError(t, m.SeekTime(t.Context(), time.Now().Add(-10*time.Minute-50*time.Second)))
	assert.Equal(t, map[int32]int64{0: 0, 1: 90}, commits())

	w.history.Sought(check.Ref{Partition: check.Partition{Topic: w.cfg.Topic}, Offset: 80})
	require.NoError(t, m.SkipTo(t.Context(), time.Now().Add(-20*time.Minute-50*time.Second)))
	assert.Equal(t, map[int32]int64{0: 80, 1: 90}, commits())
	m.Resume()
	m.ResumeTopic(w.cfg.Topic)
	w.caughtUp()
}

func TestSeekTimeWaitsForThePartitionsOfEveryWorker(t *testing.T) {
	for name, others := range map[string]int{"alone": 0, "beside another process": 1} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 8)
			w.rules.Rewound, w.cfg.SessionTimeout = true, 20*time.Second
			for partition := range 8 {
				w.produce(partition, 10)
			}
			first := w.start(succeed)
			w.caughtUp()
			if others == 0 {
				first.stop()
			}
			w.cfg.Workers = 3
			m := w.consumer(succeed)
			m.Pause()
			first.Pause()
			require.NoError(t, m.Start(t.Context()))
			require.NoError(t, m.SeekTime(t.Context(), time.Time{}))
			moved := 0
			for _, offset := range w.Committed(w.cfg.Group, w.cfg.Topic) {
				if offset == 0 {
					moved++
				}
			}
			assert.GreaterOrEqual(t, moved, 8-2*others)
			w.rules.Complete = false
		})
	}
}

func TestSeekTimeNamesWhatItHasNotMoved(t *testing.T) {
	w := newWorld(t, 2)
	m := w.consumer(succeed)
	m.On(kmsg.OffsetFetch, tap.Fault{Cut: true}) // so that no partition starts
	require.NoError(t, m.Start(t.Context()))
	err := m.SeekTime(t.Context(), time.Time{})
	require.ErrorContains(t, err, "has not moved "+w.cfg.Topic+"/0")
	require.ErrorContains(t, err, "has not moved "+w.cfg.Topic+"/1")
}

func TestARefusedSeekNamesTheOwner(t *testing.T) {
	w := newWorld(t, 2)
	first, second := w.start(succeed), w.start(succeed)
	first.owns(1)
	second.owns(1)
	err := first.Seek(t.Context(), w.cfg.Topic, second.partitions()[0], 0)
	require.ErrorContains(t, err, `does not own it; the member "`)
	assert.ErrorContains(t, err, `with the client id "kqbatch" on the host "127.0.0.1`)
}
