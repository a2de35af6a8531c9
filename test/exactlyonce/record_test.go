//go:build unix

package exactlyonce

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqpg"
	"github.com/kqbatch/kqbatch/test/rig"
)

// record returns the offsets of each leader epoch.
func (w *world) record() []string {
	return w.texts("SELECT range_agg(part)::text FROM kqpg_claims, unnest(offsets) AS part GROUP BY leader_epoch ORDER BY leader_epoch")
}

func TestTheRecordDoesNotGrowWithTheMessages(t *testing.T) {
	for name, write := range map[string]func(w *world, n int){
		"plain": func(w *world, n int) { w.produce(n) },
		"transactional": func(w *world, n int) {
			client := w.NewClient(kgo.TransactionalID(rig.Name()), kgo.DefaultProduceTopic(w.cfg.Topic))
			for i := range n / 10 {
				require.NoError(w.t, client.BeginTransaction())
				for range 10 {
					client.Produce(w.t.Context(), kgo.StringRecord("x"), nil)
				}
				require.NoError(w.t, client.Flush(w.t.Context()))
				require.NoError(w.t, client.EndTransaction(w.t.Context(), i%3 != 1))
			}
		},
		"compacted": func(w *world, n int) {
			var records []*kgo.Record
			for i := range n {
				w.next++
				key := fmt.Append(nil, w.next*(i%2)) // every other one is replaced
				records = append(records, &kgo.Record{Topic: w.cfg.Topic, Key: key, Value: key})
			}
			for some := range slices.Chunk(records, 10) { // kfake leaves the last batch alone
				w.Produce(some...)
			}
			w.Fake.Compact()
			require.Less(w.t, len(w.Read(w.cfg.Topic)), w.next*2/3)
		},
	} {
		t.Run(name, func(t *testing.T) {
			cluster := rig.New(t)
			if name == "compacted" {
				cluster = rig.NewFake(t) // which compacts when it is told to
			}
			w := newWorld(t, cluster)
			w.cfg.Topic, w.cfg.Ordering = w.Topic(1, "cleanup.policy="+map[bool]string{true: "compact", false: "delete"}[name == "compacted"]), kqbatch.ByKey
			c := w.start(w.sink(insert))
			var sizes []string
			for _, n := range []int{200, 1800} {
				if name == "compacted" {
					c.Pause()
				}
				write(w, n)
				c.Resume()
				w.caughtUp()
				w.produce(1)
				w.caughtUp()
				sizes = append(sizes, w.texts("SELECT count(*) || ' row of ' || sum(pg_column_size(c.*)) || ' bytes' FROM kqpg_claims c")...)
			}
			t.Log(sizes)
			assert.Equal(t, sizes[0], sizes[1])
		})
	}
}

func TestHolesInTheRecordAreSealedOff(t *testing.T) {
	w := newWorld(t, rig.New(t))
	w.cfg.CommitWindow = 8
	want := slices.DeleteFunc(w.produce(4000), func(value string) bool { return value[len(value)-1]%2 == 1 })
	sink := w.sink(insert)
	filtered := kqbatch.ProcessorFunc(func(ctx context.Context, msgs batch) error {
		return sink.ProcessBatch(ctx, slices.DeleteFunc(msgs, func(m kafka.Message) bool { return m.Offset%2 == 1 }))
	})
	require.NoError(t, w.toEnd(filtered))
	assert.Equal(t, []string{"true"}, w.texts("SELECT (sum(pg_column_size(offsets)) < 5000)::text FROM kqpg_claims WHERE state = 'open'"))
	w.reset(0)
	require.NoError(t, w.toEnd(filtered))
	assert.ElementsMatch(t, want, w.written())
}

func TestWhatASeekOrAHandlerPassedIsAppliedAfterASeekBack(t *testing.T) {
	w := newWorld(t, rig.New(t))
	w.cfg.MaxRetry = 0
	want := w.produce(50)
	require.NoError(t, w.toEnd(w.sink(func(ctx context.Context, tx pgx.Tx, msgs batch) error {
		if msgs[0].Offset == 20 {
			return kafka.InvalidMessage
		}
		return insert(ctx, tx, msgs)
	}), kqbatch.WithErrorHandler(func(context.Context, kafka.Message, error) {})))
	want = append(want, w.produce(50)...)
	w.reset(70)
	require.NoError(t, w.toEnd(w.sink(insert)))
	assert.Equal(t, []string{"{[0,20),[30,50),[70,100)}"}, w.record())
	w.reset(0)
	require.NoError(t, w.toEnd(w.sink(insert)))
	assert.ElementsMatch(t, want, w.written())
}

// giveUpOnAll makes a dead letter of each message.
func (w *world) giveUpOnAll(dead string) {
	var failed kqbatch.ProcessorFunc = func(_ context.Context, msgs batch) error {
		var all kqbatch.BatchError
		for _, m := range msgs {
			all.Add(m, errBad)
		}
		return all.Err()
	}
	require.NoError(w.t, w.toEnd(failed, kqbatch.WithDeadLetterTopic(dead)))
}

func TestALetterThatWasStoredTwiceIsAppliedOnce(t *testing.T) {
	w := newWorld(t, rig.New(t))
	want, dead := w.produce(10), w.Topic(1)
	w.giveUpOnAll(dead)
	w.reset(0)
	w.giveUpOnAll(dead)
	first := w.cfg
	w.cfg.Topic, w.cfg.Group = dead, rig.Name()
	require.NoError(t, w.toEnd(kqbatch.Redrive(w.sink(insert))))
	assert.ElementsMatch(t, want, w.written())

	w.cfg = first
	w.reset(0)
	require.NoError(t, w.toEnd(w.sink(insert)))
	assert.ElementsMatch(t, want, w.written(), "the group that they failed in knows that they are applied")
}

func TestTwoSinksBehindOneProcessorNeedTwoSchemas(t *testing.T) {
	w := newWorld(t, rig.New(t))
	want := w.produce(50)
	both := func(a, b *kqpg.Sink) kqbatch.ProcessorFunc {
		return func(ctx context.Context, msgs batch) error {
			if err := a.ProcessBatch(ctx, msgs); err != nil {
				return err
			}
			return b.ProcessBatch(ctx, msgs)
		}
	}
	require.ErrorContains(t, w.toEnd(both(w.sink(insert), w.sink(insert))), "give the second WithSchema")
	require.NoError(t, w.toEnd(both(w.sink(insert), w.sink(insert, kqpg.WithSchema("second")))))
	assert.ElementsMatch(t, slices.Concat(want, want), w.written())
}

func TestTransactionsDoNotFailEachOtherAtAnyIsolationLevel(t *testing.T) {
	for _, level := range []string{"repeatable%20read", "serializable"} {
		t.Run(level, func(t *testing.T) {
			w := newWorld(t, rig.New(t), "&default_transaction_isolation="+level)
			w.cfg.Processors = 16
			want := w.produce(2000)
			var batches, transactions atomic.Int64
			sink := w.sink(func(ctx context.Context, tx pgx.Tx, msgs batch) error {
				transactions.Add(1)
				defer time.Sleep(10 * time.Millisecond)
				return insert(ctx, tx, msgs)
			})
			require.NoError(t, w.toEnd(kqbatch.ProcessorFunc(func(ctx context.Context, msgs batch) error {
				batches.Add(1)
				return sink.ProcessBatch(ctx, msgs)
			})))
			assert.ElementsMatch(t, want, w.written())
			assert.Equal(t, batches.Load(), transactions.Load())
		})
	}
}
