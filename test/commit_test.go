package test

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/tap"
)

func TestCommitWaitsAtAHeldBatchThenJumps(t *testing.T) {
	inModes(t, func(_ *testing.T, w *world) {
		w.produce(0, 200)
		f, release := holding(20)
		w.start(f)
		w.settled(190)
		w.commitStays(20)
		release()
		w.caughtUp()
	}, "ordered", "default")
}

func TestClampedModeCommitsEachBatchBeforeTheNext(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		w.produce(0, 100)
		var running gauge
		w.rules.Window = w.cfg.ChunkSize
		w.start(func(_ context.Context, msgs batch) error {
			running.add(1)
			defer running.add(-1)
			assert.Equal(t, msgs[0].Offset, w.committed())
			return nil
		})
		w.caughtUp()
		assert.Equal(t, 1, running.add(0))
		assert.Equal(t, 1, w.logs.count("clamped to 1"))
	}, "clamped")
}

func TestWorkersTimesProcessorsBatchesRunAtOnce(t *testing.T) {
	for name, tc := range map[string]struct {
		manual, ordered, option bool
	}{"default": {}, "ordered": {ordered: true}, "ordered and manual": {true, true, false}, "manual and the option": {true, false, true}} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 2)
			w.cfg.Workers, w.cfg.Processors, w.cfg.ManualCommit, w.cfg.OrderedCommit = 2, 3, tc.manual, tc.ordered
			var option kqbatch.Option
			if tc.option {
				option = kqbatch.WithOrderedCommit()
			}
			var running gauge
			release := make(chan struct{})
			m := w.start(func(context.Context, batch) error {
				running.add(1)
				defer running.add(-1)
				<-release
				return nil
			}, option)
			w.until("each worker has a partition", func() bool {
				p := m.Stats().Partitions
				return len(p) == 2 && p[0].Worker != p[1].Worker
			})
			w.produce(0, 100)
			w.produce(1, 100)
			w.until("6 batches run", func() bool { return running.add(0) == 6 })
			close(release)
			w.caughtUp()
			assert.Equal(t, 6, running.add(0))
			assert.Zero(t, w.logs.count("clamped"))
		})
	}
}

func TestDefaultModeCommitsAboutOnceASecond(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		began := time.Now()
		m := w.start(succeed)
		for i := range 20 {
			w.produce(0, 10)
			w.settled(10 * (i + 1))
		}
		w.caughtUp()
		assert.LessOrEqual(t, m.Count(kmsg.OffsetCommit), 2+int(time.Since(began).Seconds()))
	}, "default")
}

func TestAFullWindowStallsTheWorker(t *testing.T) {
	inModes(t, func(_ *testing.T, w *world) {
		w.cfg.CommitWindow, w.rules.Window = 5, 50
		w.produce(0, 200)
		f, release := holding(0)
		w.start(f)
		w.settled(40)
		w.holds("no sixth batch starts", 300*time.Millisecond, func() bool { return w.history.Count() == 40 })
		release()
		w.caughtUp()
	}, "ordered", "default")
}

func TestCommitsNeverFallUnderRandomDelays(t *testing.T) {
	w := newWorld(t, 2)
	w.cfg.Processors, w.cfg.ChunkSize, w.rules.Graceful = 16, 1, true
	w.produce(0, 500)
	w.produce(1, 500)
	w.start(func(context.Context, batch) error {
		time.Sleep(rand.N(20 * time.Millisecond))
		return nil
	})
	w.caughtUp()
	assert.Greater(t, w.report().Commits, 4)
}

func TestAFailedCommitLandsUnaidedAndRunsNothingAgain(t *testing.T) {
	inModes(t, func(_ *testing.T, w *world) {
		w.rules.Graceful = true
		m := w.start(succeed)
		m.owns(1)
		m.On(kmsg.OffsetCommit, tap.Fault{Refuse: kerr.CoordinatorNotAvailable.Code})
		w.produce(0, 10)
		w.logged("commit failed")
		w.commitStays(0)
		m.Inject(nil)
		w.caughtUp()
	})
}

func TestACommitThatLandsLateIsOverwritten(t *testing.T) {
	w := newWorld(t, 1)
	m := w.start(succeed)
	m.owns(1)
	var delayed atomic.Bool
	land := make(chan struct{})
	m.Inject(func(key kmsg.Key) tap.Fault {
		if key == kmsg.OffsetCommit && !delayed.Swap(true) {
			return tap.Fault{Hold: land}
		}
		return tap.Fault{}
	})
	w.produce(0, 10)
	w.until("a commit is held", delayed.Load)
	w.produce(0, 10)
	w.commitReaches(20)
	close(land)
	w.until("it has set the offset back", func() bool { return w.report().LateCommits == 1 })
	w.caughtUp()
}

func TestSpoilingTheSliceAffectsNeitherRetriesNorCommits(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.MaxRetry = 2
	w.produce(0, 10)
	var (
		seen   list[[]int64]
		failed list[kqbatch.Failure]
	)
	w.start(func(_ context.Context, msgs batch) error {
		seen.add(offsets(msgs))
		slices.Reverse(msgs)
		msgs[0].Offset, msgs[1].Partition, msgs[2].Value = 1000, 7, nil
		return errSink
	}, w.handler(&failed))
	w.caughtUp()
	want := []int64{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}
	assert.Equal(t, [][]int64{want, want, want}, seen.all())
	require.Equal(t, want, failedOffsets(&failed))
	assert.Equal(t, "payload-7", string(failed.all()[7].Message.Value))
}
