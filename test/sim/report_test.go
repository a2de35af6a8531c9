//go:build !race

package sim

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch"
)

// fillAged writes n messages to partition 0, a second apart, of which the last is a second old.
func (w *world) fillAged(n int) {
	records := make([]*kgo.Record, n)
	for i := range records {
		records[i] = &kgo.Record{Topic: topic, Key: []byte{byte(i % 50)}, Timestamp: time.Now().Add(time.Duration(i-n) * time.Second)}
	}
	must(w.producer.ProduceSync(context.Background(), records...).FirstErr())
}

func TestPendingLeavesOutWhatHasFinishedBehindAStuckMessage(t *testing.T) {
	hangs := func(ctx context.Context, msgs []kafka.Message) error {
		if msgs[0].Offset == 100 {
			return sleep(ctx, 20*time.Second)
		}
		return nil
	}
	fails := func(_ context.Context, msgs []kafka.Message) error {
		var failed kqbatch.BatchError
		for _, m := range msgs {
			if m.Offset == 150 {
				failed.Add(m, errors.New("locked"))
			}
		}
		return failed.Err()
	}
	for name, tc := range map[string]struct {
		process        kqbatch.ProcessorFunc
		ordering       kqbatch.Ordering
		first, pending int64
	}{
		"a call hangs":                  {hangs, kqbatch.Unordered, 100, 100},
		"one message fails":             {fails, kqbatch.Unordered, 150, 1},
		"its key's later messages wait": {fails, kqbatch.ByKey, 150, 17},
	} {
		t.Run(name, func(t *testing.T) {
			timed(t, 1, func(t *testing.T, w *world) {
				w.fillAged(1000)
				c, stop := w.run(kqbatch.Config{ChunkSize: 100, Ordering: tc.ordering}, tc.process)
				defer stop()
				time.Sleep(15 * time.Second)
				stats := c.Stats()
				p := stats.Partitions[0]
				assert.Equal(t, 1000-tc.first, p.Lag)
				assert.Equal(t, tc.pending, p.Pending)
				assert.InDelta(t, 1015-tc.first, p.LagSeconds, 0.5)
				require.Len(t, stats.Unfinished, 1)
				assert.Equal(t, tc.first, stats.Unfinished[0].First)
			})
		})
	}
}

func TestLagInSecondsOfMessagesThatAreInNoBatch(t *testing.T) {
	timed(t, 1, func(t *testing.T, w *world) {
		w.fillAged(10)
		c, stop := w.run(kqbatch.Config{}, func(context.Context, []kafka.Message) error { return nil })
		defer stop()
		partition := func() kqbatch.PartitionStats { return c.Stats().Partitions[0] }
		time.Sleep(time.Minute)
		assert.Zero(t, partition().Pending)
		assert.Zero(t, partition().LagSeconds)

		c.PauseTopic(topic)
		time.Sleep(time.Minute)
		w.fill(topic, 0, 5, 1)
		time.Sleep(30 * time.Second)
		assert.EqualValues(t, 5, partition().Pending)
		assert.InDelta(t, 30, partition().LagSeconds, 4, "not fetched: from when the log was seen to grow")

		c.Pause()
		c.ResumeTopic(topic)
		time.Sleep(10 * time.Second)
		assert.InDelta(t, 40, partition().LagSeconds, 0.1, "in the buffer: by its timestamp")
	})
}

func TestOnlyACallThatDoesNotReturnIsHung(t *testing.T) {
	for hangs, call := range map[bool]time.Duration{true: time.Hour, false: time.Second} {
		timed(t, 1, func(t *testing.T, w *world) {
			w.fill(topic, 0, 1, 1)
			c, stop := w.run(kqbatch.Config{}, func(ctx context.Context, _ []kafka.Message) error {
				return errors.Join(sleep(ctx, call), errors.New("the sink is down"))
			})
			defer stop()
			time.Sleep(4 * time.Minute)
			require.NoError(t, c.Healthy())
			time.Sleep(2 * time.Minute)
			require.ErrorIs(t, c.Healthy(), kqbatch.ErrStalled)
			assert.Equal(t, hangs, errors.Is(c.Healthy(), kqbatch.ErrHung))
		})
	}
}
