//go:build !race

package sim

import (
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
)

// timed runs a test on one broker, with a consumer of its own making whose calls take a fixed time.
func timed(t *testing.T, partitions int, test func(*testing.T, *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(plan{Partitions: partitions}, t.Output())
		defer w.close()
		for p := range int32(partitions) {
			must(w.fake.MoveTopicPartition(topic, p, 0))
		}
		test(t, w)
	})
}

func (w *world) consumer(cfg kqbatch.Config, call time.Duration, done func([]kafka.Message)) *kqbatch.Consumer {
	cfg.Topic, cfg.Group, cfg.Offset, cfg.OrderedCommit, cfg.Workers = topic, "g", "first", true, 1
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.fake.ListenAddrs(), Dial: w.network.DialContext})
	return kqbatch.New(k, cfg, kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
		select {
		case <-time.After(call):
			done(msgs)
		case <-ctx.Done():
		}
		return ctx.Err()
	}), kqbatch.WithLogger(slog.New(slog.DiscardHandler)))
}

func (w *world) fill(topic string, partition int32, n, size int) {
	records, value := make([]*kgo.Record, n), make([]byte, size)
	for i := range records {
		records[i] = &kgo.Record{Topic: topic, Partition: partition, Value: value}
	}
	must(w.producer.ProduceSync(context.Background(), records...).FirstErr())
}

func TestABacklogDelaysAQuietTopicByOneCallAtMost(t *testing.T) {
	const call, flush = 500 * time.Millisecond, time.Second
	for name, tc := range map[string]struct {
		cfg                        kqbatch.Config
		partitions, messages, size int
	}{
		"one slow partition fills the buffer": {kqbatch.Config{Ordering: kqbatch.ByPartition, BufferBytes: 8 << 20, ChunkSize: 20}, 1, 16_000, 1000},
		"many partitions":                     {kqbatch.Config{BufferBytes: 8 << 20, ChunkSize: 20}, 12, 3000, 1000},
	} {
		t.Run(name, func(t *testing.T) {
			timed(t, tc.partitions, func(t *testing.T, w *world) {
				_, err := kadm.NewClient(w.producer).CreateTopic(t.Context(), 1, 1, nil, "quiet")
				require.NoError(t, err)
				must(w.fake.MoveTopicPartition("quiet", 0, 0))
				for p := range int32(tc.partitions) {
					w.fill(topic, p, tc.messages, tc.size)
				}
				var quiet atomic.Int32
				tc.cfg.Topics = []string{"quiet"}
				c := w.consumer(tc.cfg, call, func(msgs []kafka.Message) {
					quiet.Add(int32(len(slices.DeleteFunc(msgs, func(m kafka.Message) bool { return m.Topic != "quiet" }))))
				})
				require.NoError(t, c.Start(t.Context()))
				for i := range int32(5) {
					time.Sleep(3130 * time.Millisecond)
					w.fill("quiet", 0, 10, 10)
					time.Sleep(100*time.Millisecond + flush + call + call) // the fetch, the wait for a processor, and its own call
					assert.Equal(t, 10*(i+1), quiet.Load())
				}
				assert.Positive(t, c.Stats().Partitions[1].Lag)
				require.NoError(t, c.Stop(t.Context()))
			})
		})
	}
}

func TestManyQuietPartitionsArePolledSeldomAndStillHeardAtOnce(t *testing.T) {
	const partitions = 300
	timed(t, partitions, func(t *testing.T, w *world) {
		var fetches, done atomic.Int64
		w.fake.ControlKey(kmsg.Fetch.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
			fetches.Add(1)
			return nil, nil, false
		})
		c := w.consumer(kqbatch.Config{ChunkSize: 1}, 0, func([]kafka.Message) { done.Add(1) })
		require.NoError(t, c.Start(t.Context()))
		time.Sleep(10 * time.Second)
		before := fetches.Load()
		time.Sleep(15 * time.Second)
		assert.InDelta(t, 10, fetches.Load()-before, 1)
		for i := range int64(5) {
			time.Sleep(2300 * time.Millisecond)
			w.fill(topic, partitions-1, 1, 1)
			time.Sleep(time.Millisecond)
			assert.Equal(t, i+1, done.Load())
		}
		require.NoError(t, c.Stop(t.Context()))
	})
}

func TestBesideABacklogManyQuietPartitionsAreAskedForEvery100ms(t *testing.T) {
	const partitions = 300
	timed(t, partitions, func(t *testing.T, w *world) {
		for range 400 {
			w.fill(topic, 0, 1, 10_000)
		}
		var (
			narrow atomic.Int64
			heard  atomic.Bool
		)
		w.fake.ControlKey(kmsg.Fetch.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
			if len(r.(*kmsg.FetchRequest).Topics[0].Partitions) == 1 {
				narrow.Add(1)
			}
			w.fake.SleepControl(func() { time.Sleep(10 * time.Millisecond) })
			return nil, nil, false
		})
		c := w.consumer(kqbatch.Config{ChunkSize: 1, MaxBytes: 15_000}, 0, func(msgs []kafka.Message) { heard.CompareAndSwap(false, msgs[0].Partition > 0) })
		require.NoError(t, c.Start(t.Context()))
		require.True(t, within(time.Minute, func() bool { return narrow.Load() > 20 }))
		w.fill(topic, partitions-1, 1, 1)
		time.Sleep(150 * time.Millisecond)
		assert.True(t, heard.Load())
		assert.Positive(t, c.Stats().Partitions[0].Lag)
		require.NoError(t, c.Stop(t.Context()))
	})
}

func TestRunStartsNothingThatCannotFinishInTheDrain(t *testing.T) {
	timed(t, 1, func(t *testing.T, w *world) {
		w.fill(topic, 0, 5000, 1)
		var done atomic.Int64
		c := w.consumer(kqbatch.Config{DrainTimeout: time.Second, ChunkSize: 10}, 700*time.Millisecond, func(msgs []kafka.Message) { done.Add(int64(len(msgs))) })
		ctx, cancel := context.WithCancel(t.Context())
		go func() {
			within(time.Minute, func() bool { return done.Load() > 0 })
			cancel()
		}()
		require.NoError(t, c.Run(ctx))
		assert.Equal(t, done.Load(), w.fake.GroupInfo("g").Commits[topic][0].Offset)
	})
}

func TestADrainThatMissesItsDeadlineStillCommitsAndLeaves(t *testing.T) {
	withDefaults(t, func(t *testing.T, w *world, m *member) {
		m.sink.HoldFirst = true
		w.write(w.producer, 0, 1, true)
		time.Sleep(2 * time.Second)
		began := time.Now()
		require.ErrorIs(t, m.stop(10*time.Second), context.DeadlineExceeded)
		assert.Equal(t, 9*time.Second, time.Since(began))
		successor := w.join(false)
		time.Sleep(5 * time.Second)
		assert.Len(t, successor.Stats().Partitions, 3)
	})
}
