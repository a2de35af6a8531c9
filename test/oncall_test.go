package test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/check"
	"github.com/kqbatch/kqbatch/test/rig"
)

// run returns what Run does, which must be before the test's patience ends.
func (m *member) run() error {
	ctx, cancel := context.WithTimeout(m.t.Context(), rig.Patience)
	defer cancel()
	err := m.Run(ctx)
	require.NoError(m.t, ctx.Err(), "Run did not return by itself")
	return err
}

func TestFatalSettlesNothingOfItsCallAndEndsTheConsumer(t *testing.T) {
	revoked := errors.New("the credentials are revoked")
	for name, answer := range map[string]func(batch) error{
		"bare":    func(batch) error { return kqbatch.Fatal(revoked) },
		"wrapped": func(batch) error { return kqbatch.Permanent(fmt.Errorf("writing: %w", kqbatch.Fatal(revoked))) },
		"in a BatchError": func(msgs batch) error {
			var failed kqbatch.BatchError
			failed.Add(msgs[5], kqbatch.Fatal(revoked))
			return &failed
		},
		"around an empty one":           func(batch) error { return kqbatch.Fatal(errors.Join(&kqbatch.BatchError{}, revoked)) },
		"from the dead-letter function": func(batch) error { return errSink },
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 1)
			w.cfg.Processors, w.cfg.Workers = 1, 2
			w.produce(0, 50)
			var letters atomic.Int64
			m := w.consumer(func(_ context.Context, msgs batch) error {
				if msgs[0].Offset < 20 {
					return nil
				}
				return answer(msgs)
			}, kqbatch.WithDeadLetter(func(context.Context, []kqbatch.Failure) error { letters.Add(1); return kqbatch.Fatal(revoked) }))
			require.ErrorIs(t, m.run(), revoked)
			require.ErrorIs(t, m.stopWithin(time.Second), revoked)
			require.ErrorIs(t, m.Healthy(), revoked)
			assert.EqualValues(t, 20, w.committed())
			assert.Equal(t, name == "from the dead-letter function", letters.Load() > 0)
			groups, err := w.Admin.ListGroups(t.Context(), "Empty")
			require.NoError(t, err)
			assert.Contains(t, groups.Groups(), w.cfg.Group, "it has left")
			w.start(succeed)
			w.caughtUp()
		})
	}
}

func TestFatalFromACancelledCallIsIgnored(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.DrainTimeout = 100 * time.Millisecond
	w.produce(0, 10)
	var began, cancelled atomic.Bool
	m := w.start(func(ctx context.Context, _ batch) error {
		if began.Swap(true) {
			return nil
		}
		<-ctx.Done()
		cancelled.Store(true)
		return kqbatch.Fatal(ctx.Err())
	})
	w.until("it runs", began.Load)
	w.history.Sought(check.Ref{Partition: check.Partition{Topic: w.cfg.Topic}})
	require.NoError(t, m.Seek(t.Context(), w.cfg.Topic, 0, 0))
	w.until("the call is cancelled", cancelled.Load)
	w.caughtUp()
	m.stop()
}

func TestAPausedPartitionWaitsWithItsRetriesThroughARebalance(t *testing.T) {
	w := newWorld(t, 3)
	w.cfg.MaxRetry, w.cfg.StallTimeout = kqbatch.RetryForever, 2*time.Second
	var (
		locked  atomic.Bool
		refused atomic.Int64
	)
	locked.Store(true)
	m := w.consumer(func(_ context.Context, msgs batch) error {
		if locked.Load() && slices.ContainsFunc(msgs, func(m kafka.Message) bool { return m.Partition == 1 }) {
			refused.Add(1)
			return errSink
		}
		return nil
	})
	m.PauseTopic(" " + w.cfg.Topic) // before Start, and all of it
	m.ResumeTopic(w.cfg.Topic, 0, 1)
	for p := range 3 {
		w.produce(p, 3) // so that they share a batch
	}
	require.NoError(t, m.Start(t.Context()))
	w.until("partition 1 fails", func() bool { return refused.Load() > 0 })
	m.PauseTopic(w.cfg.Topic, 1)
	w.produce(0, 100)
	w.produce(1, 100)
	waits := func() bool {
		c := w.Committed(w.cfg.Group, w.cfg.Topic)
		return c[0] == 103 && c[1] == 0 && c[2] == 0
	}
	w.until("partition 0 is done", waits)
	before := refused.Load()
	w.holds("the others wait, in health", w.cfg.StallTimeout, func() bool { return waits() && refused.Load() == before && m.Healthy() == nil })
	assert.Equal(t, []bool{false, true, true}, paused(m))
	assert.Empty(t, m.Stats().Held)

	locked.Store(false)
	other := w.consumer(succeed)
	other.Pause()
	require.NoError(t, other.Start(t.Context()))
	w.until("it has partitions", func() bool { return len(other.Stats().Partitions) > 0 })
	other.stop()
	m.owns(3)
	w.holds("they still wait", 300*time.Millisecond, waits)
	m.ResumeTopic(w.cfg.Topic)
	w.caughtUp()
}

func paused(m *member) (flags []bool) {
	for _, p := range m.Stats().Partitions {
		flags = append(flags, p.Paused)
	}
	return flags
}

func TestPastTheDeadLetterLimitMessagesWait(t *testing.T) {
	for name, refuse := range map[string]process{
		"permanently": func(context.Context, batch) error { return kqbatch.Permanent(errSink) },
		"too often":   fail,
		"by panic":    func(context.Context, batch) error { panic("a bug") },
		"by name": func(_ context.Context, msgs batch) error {
			var failed kqbatch.BatchError
			for _, m := range msgs {
				failed.Add(m, kqbatch.Permanent(errSink))
			}
			return &failed
		},
	} {
		for _, chunk := range []int{1, 10} {
			t.Run(fmt.Sprint(name, ", batches of ", chunk), func(t *testing.T) {
				w := newWorld(t, 2)
				w.cfg.ChunkSize, w.cfg.Workers, w.cfg.OrderedCommit = chunk, 2, false
				w.produce(0, 20)
				w.produce(1, 20)
				var (
					letters list[kqbatch.Failure]
					mended  atomic.Bool
				)
				m := w.start(func(ctx context.Context, msgs batch) error {
					if mended.Load() {
						return nil
					}
					return refuse(ctx, msgs)
				}, w.deadLetters(&letters), kqbatch.WithPanicAsError(), kqbatch.WithDeadLetterLimit(7, time.Hour))
				w.until("Healthy and Stats say why", func() bool {
					return strings.Contains(fmt.Sprint(m.Healthy()), "dead-letter limit") &&
						slices.ContainsFunc(m.Stats().Held, func(h kqbatch.HeldPartition) bool { return h.Reason == "dead_letter_limit" })
				})
				w.holds("no more are given up on", 200*time.Millisecond, func() bool { return letters.len() <= 7 })
				mended.Store(true)
				w.caughtUp()
				assert.Equal(t, 7, letters.len())
			})
		}
	}
}

func TestAPausedRetryLetsTheOtherPartitionsSpendTheirAttempts(t *testing.T) {
	w := newWorld(t, 2)
	w.cfg.Processors, w.cfg.MaxRetry = 1, 3
	var (
		m      *member
		paused atomic.Bool
		dead   list[kqbatch.Failure]
	)
	m = w.consumer(func(context.Context, batch) error {
		m.PauseTopic(w.cfg.Topic, 0)
		paused.Store(true)
		return errSink
	}, w.deadLetters(&dead))
	w.produce(0, 1)
	require.NoError(t, m.Start(context.Background()))
	w.until("partition 0 has failed", paused.Load)
	w.produce(1, 1)
	w.settled(1)
}
