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

	"github.com/kqbatch/kqbatch"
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
