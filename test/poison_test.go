package test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"

	"github.com/kqbatch/kqbatch"
)

var errPoison = kqbatch.Permanent(errors.New("a bad row"))

func naming(msgs batch, err error, offsets ...int64) *kqbatch.BatchError {
	var failures kqbatch.BatchError
	for _, m := range msgs {
		if slices.Contains(offsets, m.Offset) {
			failures.Add(m, err)
		}
	}
	return &failures
}

// A bulkError is a sink's own error, which names messages only if it knows them.
type bulkError struct{ items *kqbatch.BatchError }

func (e *bulkError) Error() string { return "the bulk request failed" }
func (e *bulkError) Unwrap() error { return e.items }

// Each case is one batch, with the keys "ababa-", whose first call answers as given.
func TestWhatRunsAgainAfterEachAnswer(t *testing.T) {
	t.Parallel()
	all := []int64{0, 1, 2, 3, 4, 5}
	for name, tc := range map[string]struct {
		ordering     kqbatch.Ordering
		answer       func(batch) error
		again, given []int64
	}{
		"a nil BatchError":      {0, func(batch) error { return (*kqbatch.BatchError)(nil) }, nil, nil},
		"an empty one":          {0, func(batch) error { return &kqbatch.BatchError{} }, nil, nil},
		"a wrapped empty one":   {0, func(batch) error { return fmt.Errorf("flush failed: %w", &kqbatch.BatchError{}) }, all, nil},
		"an empty one for good": {0, func(batch) error { return kqbatch.Permanent(&kqbatch.BatchError{}) }, all, nil},
		"an empty one, joined":  {0, func(batch) error { return errors.Join(nil, &kqbatch.BatchError{}) }, nil, nil},
		"a wrapped nil one":     {0, func(batch) error { return &bulkError{} }, all, nil},
		"nil ones, joined":      {0, func(b batch) error { return errors.Join((*kqbatch.BatchError)(nil), naming(b, errSink, 1)) }, []int64{1}, nil},
		"named messages":        {0, func(b batch) error { slices.Reverse(b); return fmt.Errorf("bulk: %w", naming(b, errSink, 1, 4)) }, []int64{1, 4}, nil},
		"a permanent one":       {0, func(b batch) error { return errors.Join(naming(b, errPoison, 1), naming(b, errSink, 2)) }, []int64{2}, []int64{1}},
		"all named for good":    {0, func(b batch) error { return kqbatch.Permanent(naming(b, errSink, 1, 2)) }, nil, []int64{1, 2}},
		"a permanent batch":     {0, func(batch) error { return errPoison }, all, nil}, // in halves
		"not to be bisected":    {0, func(batch) error { return errPoison }, nil, all},
		"another error too":     {0, func(b batch) error { return errors.Join(naming(b, errPoison, 1), errSink) }, all, nil},
		"a stranger":            {0, func(batch) error { return naming(batch{{Offset: 1}}, errPoison, 1) }, all, nil},
		"ByKey":                 {kqbatch.ByKey, func(b batch) error { return naming(b, errSink, 2) }, []int64{2, 4}, nil},
		"ByKey, for good":       {kqbatch.ByKey, func(b batch) error { return naming(b, errPoison, 0) }, []int64{2, 4}, []int64{0}},
		"ByKey, in turn":        {kqbatch.ByKey, func(b batch) error { return naming(b, errPoison, 0, 4) }, []int64{2, 4}, []int64{0}},
		"ByPartition":           {kqbatch.ByPartition, func(b batch) error { return naming(b, errSink, 3) }, []int64{3, 4, 5}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 1)
			w.cfg.Ordering, w.cfg.MaxRetry, w.cfg.ChunkSize, w.rules.Graceful = tc.ordering, 1, 6, true
			w.keyed("ababa-")
			var (
				calls  list[[]int64]
				failed list[kqbatch.Failure]
			)
			var bisect kqbatch.Option
			if name == "not to be bisected" {
				bisect = kqbatch.WithBisect(0)
			}
			w.start(func(_ context.Context, msgs batch) error {
				if calls.add(offsets(msgs)) > 1 {
					return nil
				}
				w.settle(slices.DeleteFunc(slices.Clone(msgs), func(m kafka.Message) bool {
					return slices.Contains(tc.again, m.Offset) || slices.Contains(tc.given, m.Offset)
				})...)
				return tc.answer(msgs)
			}, bisect, w.deadLetters(&failed), kqbatch.WithFlushInterval(time.Hour))
			w.caughtUp()
			assert.Equal(t, tc.again, slices.Concat(append([][]int64{nil}, calls.all()[1:]...)...))
			assert.Equal(t, tc.given, failedOffsets(&failed))
			assert.Equal(t, name == "a stranger", w.logs.count("which is not in the batch") == 1)
		})
	}
}

func TestAMessageThatWasNotAttemptedRunsAgainAtNoCost(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.ChunkSize = 3
	w.produce(0, 3)
	var (
		calls  list[[]int64]
		pauses atomic.Int32
		failed list[kqbatch.Failure]
	)
	w.start(func(_ context.Context, msgs batch) error {
		switch calls.add(offsets(msgs)) {
		case 1:
			w.settle(msgs[0])
			return kqbatch.Permanent(naming(msgs, kqbatch.ErrNotAttempted, 1, 2))
		case 2:
			return naming(msgs, kqbatch.ErrNotAttempted, 1, 2)
		}
		return errSink
	}, w.deadLetters(&failed), kqbatch.WithBackoff(func(int, error) time.Duration { pauses.Add(1); return 0 }))
	w.caughtUp()
	assert.Equal(t, [][]int64{{0, 1, 2}, {1, 2}, {1, 2}}, calls.all())
	assert.EqualValues(t, 1, pauses.Load(), "only after the call that did nothing")
	assert.Equal(t, 1, failed.all()[0].Attempts)
}

// poisoned fails any batch that has one of the offsets, and names none.
func poisoned(calls *atomic.Int32, err error, bad ...int64) process {
	return func(_ context.Context, msgs batch) error {
		calls.Add(1)
		if slices.ContainsFunc(msgs, func(m kafka.Message) bool { return slices.Contains(bad, m.Offset) }) {
			return err
		}
		return nil
	}
}

func TestBisectionIsolatesOneBadMessageIn200(t *testing.T) {
	t.Parallel()
	for _, bad := range []int64{0, 77, 199} {
		t.Run(fmt.Sprint(bad), func(t *testing.T) {
			w := newWorld(t, 1)
			w.cfg.ChunkSize, w.cfg.Ordering, w.rules.Graceful, w.rules.Fenced = 200, kqbatch.ByPartition, true, true
			w.produce(0, 200)
			var (
				calls  atomic.Int32
				failed list[kqbatch.Failure]
			)
			w.start(poisoned(&calls, errPoison, bad), w.deadLetters(&failed), kqbatch.WithBisect(1), kqbatch.WithFlushInterval(time.Hour))
			w.caughtUp()
			assert.Equal(t, []int64{bad}, failedOffsets(&failed))
			assert.LessOrEqual(t, calls.Load(), int32(17))
			t.Log(calls.Load(), "calls")
		})
	}
}

func TestABrokenSchemaStallsInsteadOfFillingTheDeadLetters(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.MaxRetry = kqbatch.RetryForever
	w.produce(0, 10)
	var (
		mended atomic.Bool
		calls  list[int]
		failed list[kqbatch.Failure]
	)
	w.start(func(_ context.Context, msgs batch) error {
		calls.add(len(msgs))
		if !mended.Load() {
			return errPoison
		}
		return nil
	}, w.deadLetters(&failed), kqbatch.WithBisect(2), kqbatch.WithFlushInterval(time.Hour))
	w.until("the rest is retried whole", func() bool { return calls.len() > 12 })
	assert.Equal(t, 8, calls.all()[12])
	w.commitStays(2)
	mended.Store(true)
	w.caughtUp()
	assert.Equal(t, []int64{0, 1}, failedOffsets(&failed))
}

func TestAPermanentErrorJoinedWithAnOutageIsRetried(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.MaxRetry = kqbatch.RetryForever
	w.produce(0, 10)
	var (
		calls  atomic.Int32
		failed list[kqbatch.Failure]
	)
	recovered := poisoned(&calls, errors.Join(errPoison, errPoison), 3)
	w.start(func(ctx context.Context, msgs batch) error {
		if calls.Add(1) < 30 {
			return errors.Join(errPoison, errSink)
		}
		return recovered(ctx, msgs)
	}, w.deadLetters(&failed))
	w.caughtUp()
	assert.Equal(t, []int64{3}, failedOffsets(&failed))
}

func TestAnOrdinaryErrorIsNeverBisected(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.MaxRetry = 2
	w.produce(0, 10)
	var calls atomic.Int32
	w.start(poisoned(&calls, errSink, 3), w.deadLetters(new(list[kqbatch.Failure])), kqbatch.WithBisect(5))
	w.caughtUp()
	assert.EqualValues(t, 3, calls.Load())
}
