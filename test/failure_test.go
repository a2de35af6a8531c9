package test

import (
	"context"
	"errors"
	"io/fs"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/tap"
)

var errSink = errors.New("the sink is down")

func fail(context.Context, batch) error { return errSink }

func TestAFailedBatchIsRetriedThenHandled(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		w.cfg.MaxRetry, w.cfg.RetryInterval = 2, 1
		w.produce(0, 10)
		var (
			calls  list[time.Time]
			failed list[kqbatch.Failure]
		)
		w.start(func(context.Context, batch) error { calls.add(time.Now()); return errSink }, w.handler(&failed), kqbatch.WithBackoff(nil))
		w.caughtUp()
		require.Equal(t, 3, calls.len())
		assert.GreaterOrEqual(t, calls.all()[2].Sub(calls.all()[0]), 2*time.Second)
		require.Equal(t, 10, failed.len())
		assert.Same(t, errSink, failed.all()[0].Err)
	})
}

func TestErrorConcurrencyBoundsHandlerCallsAndTheyHoldTheCommit(t *testing.T) {
	for name, tc := range map[string]struct{ set, want int }{"serial": {0, 1}, "four": {4, 4}} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 1)
			w.cfg.ErrorConcurrency = tc.set
			w.produce(0, 10)
			var handlers gauge
			release := make(chan struct{})
			w.start(fail, kqbatch.WithErrorHandler(func(_ context.Context, m kafka.Message, _ error) {
				handlers.add(1)
				defer handlers.add(-1)
				<-release
				w.settle(m)
			}))
			w.until("the handlers run", func() bool { return handlers.add(0) == tc.want })
			w.commitStays(0)
			close(release)
			w.caughtUp()
			assert.Equal(t, tc.want, handlers.add(0))
		})
	}
}

func TestAnOutageLosesNothingWithNoSettings(t *testing.T) {
	w := newWorld(t, 3)
	w.cfg = kqbatch.Config{Topic: w.cfg.Topic, Group: w.cfg.Group, Offset: "first"}
	for partition := range 3 {
		w.produce(partition, 1000)
	}
	recovers := sync.OnceValue(func() time.Time { return time.Now().Add(time.Second) })
	m := w.start(func(context.Context, batch) error {
		if time.Now().Before(recovers()) {
			return errSink
		}
		return nil
	}, kqbatch.WithBackoff(nil))
	w.caughtUp()
	assert.Zero(t, m.Stats().Totals.Failed)
}

func TestAMessageThatNothingTakesHoldsItsPartitionAndIsNamed(t *testing.T) {
	w := newWorld(t, 2)
	w.cfg.Name = "billing\nline"
	w.produce(0, 10)
	w.produce(1, 10)
	m := w.start(func(_ context.Context, msgs batch) error {
		var failed kqbatch.BatchError
		for _, m := range msgs {
			if m.Partition == 0 && m.Offset == 4 {
				failed.Add(m, errPoison)
			} else {
				w.settle(m)
			}
		}
		return failed.Err()
	})
	w.until("it is held", func() bool { return len(m.Stats().Held) > 0 })
	assert.Equal(t, map[int32]int64{0: 4, 1: 10}, w.Committed(w.cfg.Group, w.cfg.Topic))
	require.NoError(t, m.Healthy())

	advice := w.cfg.Topic + `/0 offset 4 .*WithDeadLetterTopic or WithErrorHandler, or Seek past it: a bad row`
	held := m.Stats().Held[0]
	assert.Equal(t, "no_handler", held.Reason)
	assert.Regexp(t, advice, held.LastError)
	assert.Regexp(t, `ERROR.*name="billing\\nline".*`+advice, w.logs.String())
	assert.Zero(t, w.logs.count("payload"))

	require.NoError(t, w.seek(m, 5))
	w.caughtUp()
}

func TestAPanickingHandlerStillSettles(t *testing.T) {
	w := newWorld(t, 1)
	w.produce(0, 10)
	w.start(fail, kqbatch.WithErrorHandler(func(_ context.Context, m kafka.Message, _ error) {
		w.settle(m)
		if m.Offset%2 == 0 {
			runtime.Goexit()
		}
		panic("in the handler")
	}))
	w.caughtUp()
	assert.Equal(t, 10, w.logs.count("the error handler panicked"))
	assert.Regexp(t, "the error handler panicked.* topic="+w.cfg.Topic+" partition=0 offset=7 ", w.logs.String())
}

func TestTheHandlerKeepsTheOrderOfEachKey(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Ordering, w.cfg.ErrorConcurrency = kqbatch.ByKey, 10
	w.keyed("ababababab")
	var (
		handled [2]list[int64]
		running gauge
	)
	w.start(fail, kqbatch.WithErrorHandler(func(_ context.Context, m kafka.Message, _ error) {
		running.add(1)
		defer running.add(-1)
		time.Sleep(time.Duration(10-m.Offset) * 20 * time.Millisecond)
		handled[m.Key[0]-'a'].add(m.Offset)
		w.settle(m)
	}))
	w.caughtUp()
	assert.Equal(t, []int64{0, 2, 4, 6, 8}, handled[0].all())
	assert.Equal(t, []int64{1, 3, 5, 7, 9}, handled[1].all())
	assert.Equal(t, 2, running.add(0))
}

func TestAPanicHoldsTheCommitAndRunsAgain(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		w.produce(0, 50)
		var (
			attempts atomic.Int32
			failed   list[kqbatch.Failure]
		)
		m := w.start(func(_ context.Context, msgs batch) error {
			if msgs[0].Offset > 0 {
				return nil
			}
			if attempts.Add(1)%2 == 0 {
				runtime.Goexit()
			}
			panic("in the processor")
		}, w.handler(&failed))
		w.until("it has run again, though MaxRetry is 0", func() bool { return attempts.Load() > 3 })
		w.commitStays(0)
		m.stop()
		assert.EqualValues(t, 0, w.committed())
		assert.Zero(t, failed.len())
		assert.Regexp(t, `ProcessBatch panicked.*in the processor.*failure_test.go`, w.logs.String())

		w.start(succeed)
		w.caughtUp()
	})
}

func TestWithPanicAsErrorAPanicIsRetriedThenGivenUp(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		w.cfg.MaxRetry = 1
		w.produce(0, 10)
		var failed list[kqbatch.Failure]
		m := w.start(func(context.Context, batch) error { panic("always") }, w.deadLetters(&failed), kqbatch.WithPanicAsError())
		w.caughtUp()
		var panicked *kqbatch.PanicError
		require.ErrorAs(t, failed.all()[0].Err, &panicked)
		assert.Equal(t, "always", panicked.Value)
		assert.Contains(t, string(panicked.Stack), "failure_test.go")
		assert.EqualValues(t, 2, m.Stats().Totals.Panics)
		assert.Equal(t, 2, failed.all()[0].Attempts)
	})
}

func TestAFetchErrorIsLoggedOnceAndRetried(t *testing.T) {
	w := newWorld(t, 1)
	m := w.start(succeed)
	m.owns(1)
	m.On(kmsg.Fetch, tap.Fault{Cut: true})
	before := m.Count(kmsg.Fetch)
	w.until("it has retried", func() bool { return m.Count(kmsg.Fetch) > before+5 })
	assert.Equal(t, 1, w.logs.count("fetch failed"))
	m.Inject(nil)
	w.produce(0, 10)
	w.caughtUp()
}

func TestAHandledBatchDoesNotPassAHeldOne(t *testing.T) {
	w := newWorld(t, 1)
	w.produce(0, 20)
	hold, release := holding(0)
	var failed list[kqbatch.Failure]
	w.start(func(ctx context.Context, msgs batch) error {
		if msgs[0].Offset == 10 {
			return errSink
		}
		return hold(ctx, msgs)
	}, w.handler(&failed))
	w.settled(10)
	w.commitStays(0)
	release()
	w.caughtUp()
}

func TestContextCanceledFromAProcessorIsAnOrdinaryFailure(t *testing.T) {
	w := newWorld(t, 1)
	w.produce(0, 10)
	var failed list[kqbatch.Failure]
	w.start(func(context.Context, batch) error { return context.Canceled }, w.handler(&failed))
	w.caughtUp()
	assert.Equal(t, 10, failed.len())
}

func TestProcessTimeoutIsAnOrdinaryFailureAndRetriesDoNotOverlap(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.ProcessTimeout, w.cfg.MaxRetry = 20*time.Millisecond, 2
	w.produce(0, 10)
	var (
		running gauge
		failed  list[kqbatch.Failure]
	)
	w.start(func(ctx context.Context, _ batch) error {
		running.add(1)
		defer running.add(-1)
		<-ctx.Done()
		time.Sleep(100 * time.Millisecond)
		return kqbatch.Permanent(ctx.Err())
	}, w.deadLetters(&failed), kqbatch.WithBisect(5))
	w.caughtUp()
	assert.Equal(t, 1, running.add(0))
	assert.Equal(t, 3, failed.all()[0].Attempts)
	assert.ErrorIs(t, failed.all()[0].Err, context.DeadlineExceeded)
}

func TestBackoffSeesEachAttemptAndItsError(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.MaxRetry = kqbatch.RetryForever
	w.produce(0, 10)
	var attempts list[int]
	w.start(func(context.Context, batch) error {
		if attempts.len() < 4 {
			return errSink
		}
		return nil
	}, kqbatch.WithBackoff(func(attempt int, err error) time.Duration {
		assert.ErrorIs(t, err, errSink)
		attempts.add(attempt)
		return 0
	}))
	w.caughtUp()
	assert.Equal(t, []int{1, 2, 3, 4}, attempts.all())
}

func TestAnErrorWhoseMethodsPanicIsAPanic(t *testing.T) {
	w := newWorld(t, 1)
	w.produce(0, 10)
	var failed list[kqbatch.Failure]
	w.start(func(context.Context, batch) error { return (*fs.PathError)(nil) }, w.handler(&failed), kqbatch.WithPanicAsError())
	w.caughtUp()
	assert.ErrorAs(t, failed.all()[0].Err, new(*kqbatch.PanicError))
}
