//go:build !race

package sim

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch"
)

// run starts a consumer of one worker with a processor of the test's own, and stops it when the test ends.
func (w *world) run(cfg kqbatch.Config, process kqbatch.ProcessorFunc, opts ...kqbatch.Option) (c *kqbatch.Consumer, stop func()) {
	cfg.Topic, cfg.Group, cfg.Offset, cfg.Workers = topic, "g", "first", max(cfg.Workers, 1)
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.fake.ListenAddrs(), Dial: w.network.DialContext})
	c = kqbatch.New(k, cfg, process, append(opts, kqbatch.WithLogger(slog.New(slog.DiscardHandler)))...)
	must(c.Start(context.Background()))
	return c, func() {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		_ = c.Stop(ctx) // some tests leave calls running
	}
}

func TestAStallThatThrottlingCausesNamesIt(t *testing.T) {
	timed(t, 1, func(t *testing.T, w *world) {
		w.fill(topic, 0, 2, 1)
		lateFirstCall := kqbatch.WithHooks(kqbatch.Hooks{OnBatchStart: func(ctx context.Context, b kqbatch.BatchStart) context.Context {
			if b.Messages[0].Offset == 0 {
				time.Sleep(time.Second)
			}
			return ctx
		}})
		c, stop := w.run(kqbatch.Config{ChunkSize: 1}, func(context.Context, []kafka.Message) error {
			return kqbatch.Throttled(errors.New("the quota is spent"), time.Hour)
		}, lateFirstCall)
		defer stop()
		time.Sleep(6 * time.Minute)
		require.ErrorIs(t, c.Healthy(), kqbatch.ErrStalled)
		assert.ErrorContains(t, c.Healthy(), "the quota is spent")
	})
}

func TestTheWaitOfAPartialBatchOutlastsRebalances(t *testing.T) {
	timed(t, 4, func(t *testing.T, w *world) {
		for p := range int32(4) {
			w.fill(topic, p, 5, 1)
		}
		var written atomic.Int32
		join := func() (stop func()) {
			_, stop = w.run(kqbatch.Config{FlushInterval: 10}, func(_ context.Context, msgs []kafka.Message) error {
				written.Add(int32(len(msgs)))
				return nil
			})
			return stop
		}
		defer join()()
		time.Sleep(6 * time.Second)
		defer join()()
		time.Sleep(5 * time.Second)
		assert.EqualValues(t, 10, written.Load(), "those of the partitions that have stayed")
	})
}

func TestOneStuckKeyPinsLittleMemory(t *testing.T) {
	const messages, keys = 150_000, 1000
	timed(t, 1, func(t *testing.T, w *world) {
		records := make([]*kgo.Record, messages)
		for i := range records {
			records[i] = &kgo.Record{Topic: topic, Key: fmt.Append(nil, i%keys), Value: fmt.Appendf(nil, "%0100d", i)}
		}
		must(w.producer.ProduceSync(t.Context(), records...).FirstErr())
		var mended atomic.Bool
		cfg := kqbatch.Config{Ordering: kqbatch.ByKey, CommitWindow: 10_000, BufferBytes: 8 << 20, MaxRetry: kqbatch.RetryForever, ReuseBuffers: true}
		c, stop := w.run(cfg, func(ctx context.Context, msgs []kafka.Message) error {
			var failed kqbatch.BatchError
			for _, m := range msgs {
				source, _ := kqbatch.SourceOf(ctx, m)
				if !bytes.Equal(m.Value, records[m.Offset].Value) || source.LeaderEpoch < 0 {
					t.Errorf("offset %d has the value %q, from %+v", m.Offset, m.Value, source)
				}
				if string(m.Key) == "7" && !mended.Load() {
					failed.Add(m, assert.AnError)
				}
			}
			return failed.Err()
		})
		defer stop()
		require.True(t, within(time.Minute, func() bool { return c.Stats().Totals.Messages == messages-messages/keys }), "%+v", c.Stats().Totals)
		mended.Store(true)
		assert.True(t, within(time.Minute, func() bool { return c.Stats().Partitions[0].Committed == messages }))
	})
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err()
}

func TestEveryBacklogBeginsEarlyInASmallBuffer(t *testing.T) {
	const partitions, each = 200, 1000
	timed(t, partitions, func(t *testing.T, w *world) {
		for p := range int32(partitions) {
			for range 10 {
				w.fill(topic, p, each/10, 100)
			}
		}
		var (
			mu          sync.Mutex
			begun       = map[int]bool{}
			done, whole int // messages: so far, and when the last partition began
		)
		c, stop := w.run(kqbatch.Config{BufferBytes: 1 << 20}, func(ctx context.Context, msgs []kafka.Message) error {
			err := sleep(ctx, 20*time.Millisecond)
			mu.Lock()
			defer mu.Unlock()
			for _, m := range msgs {
				if !begun[m.Partition] {
					begun[m.Partition], whole = true, done
				}
				done++
			}
			return err
		})
		defer stop()
		require.True(t, within(5*time.Minute, func() bool { return c.Stats().Totals.Messages == partitions*each }))
		t.Logf("the last partition began at %d %% of the run", 100*whole/done)
		assert.Less(t, whole, done/4)
	})
}
