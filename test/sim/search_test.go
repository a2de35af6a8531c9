//go:build !race

package sim

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/internal/resume"
)

// markCrashes stores the marker that two crashes leave on a partition.
func (w *world) markCrashes(partition int32) {
	w.store(partition, 0, resume.CrashMarker{Crashes: 2}.Encode(topic, partition))
}

func TestTheSearchForADeadlyMessageWaitsOnlySoLongForSlowCalls(t *testing.T) {
	for slow, wait := range map[time.Duration]time.Duration{5 * time.Second: 6 * time.Second, time.Hour: 31 * time.Second} {
		timed(t, 2, func(t *testing.T, w *world) {
			w.store(0, 0, resume.CrashMarker{Crashes: 1}.Encode(topic, 0))
			w.fill(topic, 0, 100, 1)
			w.fill(topic, 1, 1000, 1)
			var searched, others atomic.Int32
			c, stop := w.run(kqbatch.Config{CrashLimit: 1, ChunkSize: 1}, func(ctx context.Context, msgs []kafka.Message) error {
				if msgs[0].Partition == 0 {
					searched.Add(1)
					return sleep(ctx, 1500*time.Millisecond)
				}
				others.Add(1)
				return sleep(ctx, slow)
			}, kqbatch.WithDeadLetter(func(context.Context, []kqbatch.Failure) error { return nil }))
			defer stop()
			require.True(t, within(5*time.Second, func() bool { return others.Load() > 0 }))
			before := searched.Load()
			time.Sleep(4 * time.Second)
			require.NotEmpty(t, c.Stats().Held)
			assert.Equal(t, "crash_search", c.Stats().Held[0].Reason)
			assert.True(t, within(wait-4*time.Second, func() bool { return searched.Load() > before }), "beside calls of %v", slow)
		})
	}
}

func TestAStuckPartitionLeavesRoomForTheSearchInAnother(t *testing.T) {
	const stuck, searched = 0, 1
	for name, tc := range map[string]struct {
		cfg            kqbatch.Config
		bothSearched   bool
		messages, size int   // of the stuck partition
		failing        int64 // how many of those fail, from the first on
	}{
		"it fills BufferLen":                 {messages: 5000, size: 1, failing: 5000},
		"it is searched too":                 {bothSearched: true, messages: 5000, size: 1, failing: 5000},
		"and there is only one processor":    {cfg: kqbatch.Config{Processors: 1}, bothSearched: true, messages: 5000, size: 1, failing: 5000},
		"it has most of BufferBytes":         {cfg: kqbatch.Config{BufferBytes: 4 << 20}, messages: 100, size: 32 << 10, failing: 100},
		"it has most of the commit's window": {cfg: kqbatch.Config{CommitWindow: 32}, messages: 5000, size: 1, failing: 1},
	} {
		t.Run(name, func(t *testing.T) {
			timed(t, 2, func(t *testing.T, w *world) {
				w.markCrashes(searched)
				if tc.bothSearched {
					w.markCrashes(stuck)
				}
				w.fill(topic, stuck, tc.messages, tc.size)
				w.fill(topic, searched, 1000, 1)
				cfg := tc.cfg
				cfg.ChunkSize, cfg.CrashLimit, cfg.DeadLetterTopic, cfg.MaxRetry = 10, 2, "dead", kqbatch.RetryForever
				var done atomic.Int64
				c, stop := w.run(cfg, func(ctx context.Context, msgs []kafka.Message) error {
					if msgs[0].Partition == searched {
						done.Add(int64(len(msgs)))
						return sleep(ctx, time.Second)
					}
					if msgs[0].Offset < tc.failing {
						return errors.New("locked")
					}
					return nil
				}, kqbatch.WithHooks(kqbatch.Hooks{OnAssigned: func(kqbatch.AssignmentEvent) { time.Sleep(time.Second) }}))
				defer stop()
				c.PauseTopic(topic, searched) // so that the other's messages come first
				time.Sleep(10 * time.Second)
				c.ResumeTopic(topic, searched)
				assert.True(t, within(5*time.Minute, func() bool { return done.Load() == 1000 }), "%d are done", done.Load())
			})
		})
	}
}

func TestTheSearchGoesOnPastLargeRecordBatches(t *testing.T) {
	timed(t, 1, func(t *testing.T, w *world) {
		w.markCrashes(0)
		w.producer.Close()
		w.Compressed = true
		w.producer = w.client(kgo.ProducerBatchMaxBytes(16 << 20))
		for range 3 {
			w.fill(topic, 0, 1, 9<<20)
		}
		c, stop := w.run(kqbatch.Config{CrashLimit: 2, DeadLetterTopic: "dead"}, func(context.Context, []kafka.Message) error { return nil })
		defer stop()
		assert.True(t, within(time.Minute, func() bool { return c.Stats().Totals.Messages == 3 }), "%+v", c.Stats().Totals)
	})
}

func TestASearchedPartitionsBatchGoesWhenItHasNoRoomToGrow(t *testing.T) {
	timed(t, 1, func(t *testing.T, w *world) {
		w.markCrashes(0)
		w.fill(topic, 0, 5, 1)
		cfg := kqbatch.Config{ChunkSize: 10, CrashLimit: 2, DeadLetterTopic: "dead"}
		c, stop := w.run(cfg, func(context.Context, []kafka.Message) error { return nil }, kqbatch.WithBufferLen(5), kqbatch.WithFlushInterval(time.Hour))
		defer stop()
		assert.True(t, within(time.Minute, func() bool { return c.Stats().Totals.Messages == 5 }))
	})
}
