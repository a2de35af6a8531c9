package test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"pgregory.net/rapid"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqtest"
	"github.com/kqbatch/kqbatch/test/rig"
)

// A quarrel is a configuration and messages, each of whose values says how it fails.
type quarrel struct {
	cfg  kqbatch.Config
	msgs batch
}

func drawQuarrel(t *rapid.T) (q quarrel) {
	q.cfg = kqbatch.Config{
		Offset: "first", MinBytes: 1, StopAtEnd: true, OrderedCommit: rapid.Bool().Draw(t, "ordered"), ManualCommit: rapid.Bool().Draw(t, "manual"),
		Workers: rapid.IntRange(1, 2).Draw(t, "workers"), Processors: rapid.IntRange(1, 4).Draw(t, "processors"), ChunkSize: rapid.IntRange(1, 8).Draw(t, "chunk"),
		MaxRetry: rapid.IntRange(0, 2).Draw(t, "retries"), Ordering: kqbatch.Ordering(rapid.IntRange(0, 2).Draw(t, "ordering")),
	}
	kinds := []string{"good", "good", "good", "named", "unnamed", "always", "throttled", "once"}
	if q.cfg.MaxRetry == 0 { // the fate of one that fails once would depend on its batch
		kinds = kinds[:7]
	}
	for range rapid.IntRange(5, 30).Draw(t, "messages") {
		q.msgs = append(q.msgs, kafka.Message{
			Partition: rapid.IntRange(0, 2).Draw(t, "partition"), Key: []byte{rapid.ByteRange(0, 3).Draw(t, "key")}, Value: []byte(rapid.SampledFrom(kinds).Draw(t, "kind")),
		})
	}
	return q
}

func quarrelsome() kqbatch.ProcessorFunc {
	var seen sync.Map
	return func(_ context.Context, msgs batch) error {
		if slices.ContainsFunc(msgs, func(m kafka.Message) bool { return string(m.Value) == "unnamed" }) {
			return kqbatch.Permanent(errSink)
		}
		var failed kqbatch.BatchError
		for _, m := range msgs {
			_, again := seen.LoadOrStore(placeOf(m), true)
			switch kind := string(m.Value); {
			case kind == "named":
				failed.Add(m, kqbatch.Permanent(errSink))
			case kind == "always", kind == "once" && !again:
				failed.Add(m, errSink)
			case kind == "throttled" && !again:
				failed.Add(m, kqbatch.Throttled(errSink, 0))
			}
		}
		return failed.Err()
	}
}

func placeOf(m kafka.Message) string { return fmt.Sprint(m.Partition, "/", m.Offset) }

func TestKqtestAndARealConsumerGiveUpOnTheSameMessages(t *testing.T) {
	t.Parallel()
	for seed := range 20 {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			w, q := newWorld(t, 3), rapid.Custom(drawQuarrel).Example(seed)
			q.cfg.Topic, q.cfg.Group, q.cfg.Rebalance = w.cfg.Topic, rig.Name(), protocol
			var records []*kgo.Record
			for _, m := range q.msgs {
				records = append(records, &kgo.Record{Topic: q.cfg.Topic, Partition: int32(m.Partition), Key: m.Key, Value: m.Value})
			}
			w.Produce(records...)
			var onKafka list[string]
			m := &member{t: t, Consumer: kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.Addrs}), q.cfg, quarrelsome(), append(w.options(), kqbatch.WithBisect(100),
				kqbatch.WithErrorHandler(func(_ context.Context, m kafka.Message, _ error) { onKafka.add(placeOf(m)) }))...)}
			require.NoError(t, m.run())

			var inMemory []string
			for _, f := range kqtest.Run(t, q.cfg, quarrelsome(), q.msgs, kqbatch.WithBisect(100)).Failed {
				inMemory = append(inMemory, placeOf(f.Message))
			}
			assert.ElementsMatch(t, slices.Compact(slices.Sorted(slices.Values(onKafka.all()))), inMemory) // a rebalance may repeat one
		})
	}
}
