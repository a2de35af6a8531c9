package test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch"
)

func TestThrottledCostsNoAttemptHoweverItIsWrapped(t *testing.T) {
	const hold = 30 * time.Millisecond
	named := func(msgs batch, err error) *kqbatch.BatchError {
		var failed kqbatch.BatchError
		for _, m := range msgs {
			failed.Add(m, err)
		}
		return &failed
	}
	for name, refuse := range map[string]func(batch) error{
		"bare":                   func(batch) error { return kqbatch.Throttled(errSink, hold) },
		"of nil":                 func(batch) error { return kqbatch.Throttled(nil, hold) },
		"with the usual pause":   func(batch) error { return kqbatch.Throttled(errSink, 0) },
		"wrapped":                func(batch) error { return fmt.Errorf("posting: %w", kqbatch.Throttled(errSink, hold)) },
		"inside Permanent":       func(batch) error { return kqbatch.Permanent(kqbatch.Throttled(errSink, hold)) },
		"inside a BatchError":    func(msgs batch) error { return named(msgs, kqbatch.Throttled(errSink, hold)) },
		"around a BatchError":    func(msgs batch) error { return kqbatch.Throttled(named(msgs, errSink), hold) },
		"around an empty one":    func(batch) error { return kqbatch.Throttled(named(nil, nil), hold) },
		"joined with any others": func(msgs batch) error { return errors.Join(named(msgs, errSink), kqbatch.Throttled(errSink, hold)) },
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 1)
			w.produce(0, 10)
			var (
				calls  list[time.Time]
				failed list[kqbatch.Failure]
			)
			m := w.start(func(_ context.Context, msgs batch) error {
				if calls.add(time.Now()) <= 5 {
					return refuse(msgs)
				}
				return nil
			}, w.handler(&failed), kqbatch.WithBisect(3), kqbatch.WithBackoff(func(int, error) time.Duration { return hold }))
			w.caughtUp()
			assert.Zero(t, failed.len())
			require.Equal(t, 6, calls.len())
			assert.GreaterOrEqual(t, calls.all()[5].Sub(calls.all()[0]), 5*hold)
			assert.GreaterOrEqual(t, m.Stats().ThrottledSeconds, 5*hold.Seconds())
			assert.Equal(t, 1, w.logs.count("the sink is throttling"))
		})
	}
}

func TestAHoldStopsEveryWorkerAndAStopDoesNotWaitForIt(t *testing.T) {
	w := newWorld(t, 4)
	w.cfg.Workers = 2
	var calls atomic.Int64
	m := w.start(func(context.Context, batch) error { calls.Add(1); return kqbatch.Throttled(errSink, time.Hour) })
	m.owns(4)
	w.produce(0, 1)
	w.until("the calls are held", func() bool { return m.Stats().ThrottledSeconds > 0 })
	for p := range 4 {
		w.produce(p, 25)
	}
	w.holds("no call starts", 500*time.Millisecond, func() bool { return calls.Load() == 1 })
	m.stop()
	assert.EqualValues(t, 1, calls.Load())
}

func TestTheLimiterIsAskedBeforeEveryCallAndOutsideItsTimeout(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Processors, w.cfg.MaxRetry, w.cfg.ProcessTimeout = 1, 1, 250*time.Millisecond
	w.produce(0, 13)
	var events list[string]
	w.start(func(ctx context.Context, msgs batch) error {
		if events.add(fmt.Sprint("call ", len(msgs))) == 2 {
			return errSink
		}
		return ctx.Err()
	}, kqbatch.WithLimiter(func(ctx context.Context, n int) error {
		events.add(fmt.Sprint("wait ", n))
		time.Sleep(300 * time.Millisecond)
		return ctx.Err()
	}))
	w.caughtUp()
	assert.Equal(t, []string{"wait 10", "call 10", "wait 10", "call 10", "wait 3", "call 3"}, events.all())
}

func TestALimitersErrorIsReportedAndGivesNothingUp(t *testing.T) {
	w := newWorld(t, 1)
	w.produce(0, 30)
	var (
		asked  atomic.Int64
		mended atomic.Bool
	)
	m := w.start(succeed, kqbatch.WithLimiter(func(context.Context, int) error {
		if asked.Add(1) == 1 {
			panic("a bug")
		}
		if !mended.Load() {
			return errSink
		}
		return nil
	}))
	w.until("Healthy has the error", func() bool { return asked.Load() > 3 && errors.Is(m.Healthy(), errSink) })
	assert.Positive(t, w.logs.count("the limiter failed"))
	mended.Store(true)
	w.caughtUp()
	assert.NoError(t, m.Healthy())
}

func TestAWaitForTheLimiterIsNoStallAndHoldsNoDrain(t *testing.T) {
	w := newWorld(t, 2)
	w.cfg.StallTimeout, w.cfg.DrainTimeout, w.rules.Graceful = 100*time.Millisecond, time.Hour/10, true
	w.produce(0, 30)
	w.produce(1, 30)
	var (
		waiting atomic.Bool
		hooked  list[string]
	)
	m := w.start(succeed, kqbatch.WithLimiter(func(context.Context, int) error {
		waiting.Store(true)
		<-t.Context().Done() // it ignores its own context
		return nil
	}), kqbatch.WithHooks(kqbatch.Hooks{OnBatchEnd: func(context.Context, kqbatch.BatchEnd) { hooked.add("an end with no start") }}))
	w.until("it waits", waiting.Load)
	w.holds("it is healthy", 500*time.Millisecond, func() bool { return m.Healthy() == nil && len(m.Stats().Held) == 0 })
	w.start(succeed)
	w.settled(30)
	m.stop()
	w.caughtUp()
	assert.Empty(t, hooked.all())
}

func TestAStopRunsWhatALimiterAllowsAtOnce(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Processors = 1
	w.produce(0, 30)
	hold, release := holding(0)
	m := w.start(hold, kqbatch.WithBufferLen(30), kqbatch.WithLimiter(func(context.Context, int) error { return nil }))
	w.until("a batch runs", func() bool { s := m.Stats().Workers[0]; return s.Oldest != nil && s.Oldest.Attempts == 1 })
	time.AfterFunc(300*time.Millisecond, release)
	m.stop()
	assert.Equal(t, 30, w.history.Count())
}

func TestAdaptiveProbesAnOutageWithOneCallAndRecovers(t *testing.T) {
	w := newWorld(t, 4)
	w.cfg.Adaptive, w.cfg.Workers, w.cfg.MaxRetry = true, 2, kqbatch.RetryForever
	var (
		down    atomic.Bool
		calls   gauge
		besides list[int]
	)
	down.Store(true)
	m := w.start(func(context.Context, batch) error {
		calls.add(1)
		defer calls.add(-1)
		time.Sleep(10 * time.Millisecond)
		besides.add(calls.current())
		if down.Load() {
			return errSink
		}
		return nil
	})
	m.owns(4)
	for p := range 4 {
		w.produce(p, 500)
	}
	w.until("the limit is 1", func() bool { return m.Stats().Limit == 1 && calls.current() <= 1 })
	from := besides.len()
	w.until("it has probed", func() bool { return besides.len() > from+20 })
	assert.Equal(t, 1, slices.Max(besides.all()[from:]))
	down.Store(false)
	w.caughtUp()
	assert.Greater(t, slices.Max(besides.all()[from:]), 1) // the limit itself dips at times
}

func TestAHungCallDoesNotKeepTheOthersFromComingBackAfterAHold(t *testing.T) {
	w := newWorld(t, 2)
	w.cfg.BatchBy = kqbatch.PerPartition
	var throttled atomic.Bool
	w.produce(0, 1)
	m := w.start(func(ctx context.Context, msgs batch) error {
		if msgs[0].Partition == 0 {
			<-ctx.Done()
		} else if !throttled.Swap(true) {
			return kqbatch.Throttled(errSink, 50*time.Millisecond)
		}
		return ctx.Err()
	})
	w.until("the call hangs", func() bool { return len(m.Stats().Held) > 0 })
	w.produce(1, 50)
	w.settled(50)
}
