//go:build !race

package sim

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/internal/resume"
)

func TestASeekInOnAssignedComesBeforeAnyDelivery(t *testing.T) {
	timed(t, 3, func(t *testing.T, w *world) {
		for p := range int32(3) {
			w.fill(topic, p, 10, 1)
		}
		var (
			consumer           atomic.Pointer[kqbatch.Consumer]
			returned, received atomic.Int32
		)
		fromElsewhere := kqbatch.WithHooks(kqbatch.Hooks{OnAssigned: func(e kqbatch.AssignmentEvent) {
			time.Sleep(2 * time.Second)
			var seeks sync.WaitGroup
			for _, p := range e.Partitions {
				seeks.Go(func() { assert.NoError(t, consumer.Load().Seek(context.Background(), p.Topic, p.Partition, 7)) })
			}
			seeks.Wait()
			time.Sleep(2 * time.Second)
			returned.Add(1)
		}})
		c, stop := w.run(kqbatch.Config{}, func(_ context.Context, msgs []kafka.Message) error {
			assert.Positive(t, returned.Load())
			received.Add(int32(len(msgs)))
			return nil
		}, fromElsewhere)
		consumer.Store(c)
		defer stop()
		time.Sleep(10 * time.Second)
		assert.EqualValues(t, 9, received.Load())
	})
}

func TestNoMethodHangsInTheConsumersOwnUserCode(t *testing.T) {
	background := context.Background()
	methods := map[string]func(*kqbatch.Consumer){
		"Seek":     func(c *kqbatch.Consumer) { _ = c.Seek(background, topic, 0, 1) },
		"SeekTime": func(c *kqbatch.Consumer) { _ = c.SeekTime(background, time.Time{}) },
		"Stop":     func(c *kqbatch.Consumer) { _ = c.Stop(background) },
		"others":   func(c *kqbatch.Consumer) { c.PauseTopic(topic); c.ResumeTopic(topic); c.Stats(); _ = c.Healthy() },
	}
	for _, place := range []string{"processor", "handler", "dead letters", "limiter", "OnBatchStart", "OnBatchEnd", "OnCommit", "OnAssigned", "OnRevoked"} {
		for name, method := range methods {
			timed(t, 1, func(t *testing.T, w *world) {
				w.fill(topic, 0, 3, 1)
				var (
					consumer       atomic.Pointer[kqbatch.Consumer]
					used, returned atomic.Bool
				)
				at := func(here string) {
					if here == place && !used.Swap(true) {
						time.Sleep(10 * time.Millisecond) // until the test has stored the consumer
						method(consumer.Load())
						returned.Store(true)
					}
				}
				c, stop := w.run(kqbatch.Config{}, func(context.Context, []kafka.Message) error { at("processor"); return assert.AnError },
					kqbatch.WithErrorHandler(func(context.Context, kafka.Message, error) { at("handler") }),
					kqbatch.WithDeadLetter(func(context.Context, []kqbatch.Failure) error { at("dead letters"); return nil }),
					kqbatch.WithLimiter(func(context.Context, int) error { at("limiter"); return nil }),
					kqbatch.WithHooks(kqbatch.Hooks{
						OnBatchStart: func(ctx context.Context, _ kqbatch.BatchStart) context.Context { at("OnBatchStart"); return ctx },
						OnBatchEnd:   func(context.Context, kqbatch.BatchEnd) { at("OnBatchEnd") },
						OnCommit:     func(kqbatch.CommitEvent) { at("OnCommit") },
						OnAssigned:   func(kqbatch.AssignmentEvent) { at("OnAssigned") },
						OnRevoked:    func(kqbatch.AssignmentEvent) { at("OnRevoked") },
					}))
				consumer.Store(c)
				defer stop()
				time.Sleep(5 * time.Second)
				assert.True(t, returned.Load() || place == "OnRevoked", "%s in %s", name, place)
				assert.NoError(t, c.Stop(background), "%s in %s", name, place)
				assert.True(t, returned.Load(), "%s in %s", name, place)
			})
		}
	}
}

// onAssigned starts a consumer whose OnAssigned is hook, and returns what counts its deliveries.
func (w *world) onAssigned(cfg kqbatch.Config, hook func(*kqbatch.Consumer, kqbatch.AssignmentEvent), opts ...kqbatch.Option) (c *kqbatch.Consumer, delivered *atomic.Int32, stop func()) {
	started := make(chan *kqbatch.Consumer, 1)
	delivered = new(atomic.Int32)
	c, stop = w.run(cfg, func(_ context.Context, msgs []kafka.Message) error {
		delivered.Add(int32(len(msgs)))
		return nil
	}, append(opts, kqbatch.WithHooks(kqbatch.Hooks{OnAssigned: func(e kqbatch.AssignmentEvent) {
		c := <-started
		started <- c
		hook(c, e)
	}}))...)
	started <- c
	return c, delivered, stop
}

func (w *world) store(partition int32, offset int64, metadata string) {
	var stored kadm.Offsets
	stored.Add(kadm.Offset{Topic: topic, Partition: partition, At: offset, LeaderEpoch: -1, Metadata: metadata})
	must(kadm.NewClient(w.producer).CommitAllOffsets(context.Background(), "g", stored))
}

func TestASeekInOnAssignedKeepsTheCountOfCrashes(t *testing.T) {
	timed(t, 1, func(t *testing.T, w *world) {
		w.fill(topic, 0, 10, 1)
		w.store(0, 0, resume.CrashMarker{Crashes: 5, Until: 1, Strikes: 2}.Encode(topic, 0))
		c, delivered, stop := w.onAssigned(kqbatch.Config{CrashLimit: 2}, func(c *kqbatch.Consumer, _ kqbatch.AssignmentEvent) {
			assert.NoError(t, c.Seek(t.Context(), topic, 0, 0))
		}, kqbatch.WithDeadLetter(func(context.Context, []kqbatch.Failure) error { return nil }))
		defer stop()
		time.Sleep(5 * time.Second)
		assert.EqualValues(t, 9, delivered.Load())
		assert.EqualValues(t, 1, c.Stats().Totals.DeadLetters)
	})
}

func TestStopAtEndWaitsForOnAssigned(t *testing.T) {
	timed(t, 1, func(t *testing.T, w *world) {
		w.fill(topic, 0, 10, 1)
		w.store(0, 10, "")
		c, delivered, _ := w.onAssigned(kqbatch.Config{StopAtEnd: true}, func(c *kqbatch.Consumer, _ kqbatch.AssignmentEvent) {
			time.Sleep(time.Second)
			assert.NoError(t, c.Seek(t.Context(), topic, 0, 4))
		})
		time.Sleep(5 * time.Second)
		assert.NoError(t, c.Stop(t.Context()))
		assert.EqualValues(t, 6, delivered.Load())
	})
}

func TestOnCommitWaitsForOnAssigned(t *testing.T) {
	timed(t, 1, func(t *testing.T, w *world) {
		w.fill(topic, 0, 10, 1)
		lock, commits := make(chan struct{}, 1), atomic.Int32{}
		_, delivered, stop := w.onAssigned(kqbatch.Config{}, func(c *kqbatch.Consumer, _ kqbatch.AssignmentEvent) {
			lock <- struct{}{}
			defer func() { <-lock }()
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			assert.NoError(t, c.Seek(ctx, topic, 0, 4))
		}, kqbatch.WithHooks(kqbatch.Hooks{OnCommit: func(kqbatch.CommitEvent) {
			lock <- struct{}{}
			commits.Add(1)
			<-lock
		}}))
		defer stop()
		time.Sleep(5 * time.Second)
		assert.Equal(t, []int32{6, 2}, []int32{delivered.Load(), commits.Load()})
	})
}

func TestSeekTimeInOnAssignedMovesTheEventsPartitions(t *testing.T) {
	timed(t, 4, func(t *testing.T, w *world) {
		for p := range int32(4) {
			w.fill(topic, p, 10, 1)
		}
		var waiting atomic.Int32
		_, _, stop := w.onAssigned(kqbatch.Config{Workers: 2, Rebalance: kqbatch.Cooperative}, func(c *kqbatch.Consumer, _ kqbatch.AssignmentEvent) {
			waiting.Add(1)
			defer waiting.Add(-1)
			time.Sleep(3 * time.Second)
			assert.NoError(t, c.SeekTime(t.Context(), time.Time{}))
		})
		defer stop()
		time.Sleep(20 * time.Second)
		assert.Zero(t, waiting.Load())
	})
}

func TestAnOnAssignedThatHangsIsAStall(t *testing.T) {
	timed(t, 1, func(t *testing.T, w *world) {
		c, _, stop := w.onAssigned(kqbatch.Config{}, func(*kqbatch.Consumer, kqbatch.AssignmentEvent) { time.Sleep(7 * time.Minute) })
		defer stop()
		time.Sleep(6 * time.Minute)
		assert.ErrorIs(t, c.Healthy(), kqbatch.ErrStalled)
		time.Sleep(2 * time.Minute)
		assert.NoError(t, c.Healthy())
	})
}
