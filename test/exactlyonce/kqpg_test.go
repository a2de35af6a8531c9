//go:build unix

package exactlyonce

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kversion"
	"golang.org/x/sync/errgroup"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqpg"
	"github.com/kqbatch/kqbatch/kqtest"
	"github.com/kqbatch/kqbatch/test/check"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/tap"
)

var errBad = kqbatch.Permanent(errors.New("a bad \x00 \xff row"))

func TestTwoCallsWithTheSameMessagesApplyThemOnce(t *testing.T) {
	for name, setting := range map[string]string{"read committed": "", "serializable": "&default_transaction_isolation=serializable"} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, rig.New(t), setting)
			want, sink := w.produce(200), w.sink(func(ctx context.Context, tx pgx.Tx, msgs batch) error {
				time.Sleep(5 * time.Millisecond)
				return insert(ctx, tx, msgs)
			})
			w.start(kqbatch.ProcessorFunc(func(ctx context.Context, msgs batch) error {
				var calls errgroup.Group
				calls.Go(func() error { return sink.ProcessBatch(ctx, msgs[len(msgs)/2:]) })
				calls.Go(func() error { return sink.ProcessBatch(ctx, msgs) })
				return calls.Wait()
			}))
			w.caughtUp()
			assert.ElementsMatch(t, want, w.written())
		})
	}
}

func TestDeadlocksAreRetried(t *testing.T) {
	w := newWorld(t, rig.New(t), "&deadlock_timeout=20ms")
	w.cfg.MaxRetry, w.cfg.Processors = 0, 2
	want := w.produce(40)
	var calls atomic.Int64
	w.start(w.sink(func(ctx context.Context, tx pgx.Tx, msgs batch) error {
		calls.Add(1)
		first := msgs[0].Offset / 10 % 2
		if _, err := tx.Exec(ctx, "SELECT pg_advisory_xact_lock($1), pg_sleep(0.1), pg_advisory_xact_lock($2)", first, 1-first); err != nil {
			return kqbatch.Permanent(err)
		}
		return insert(ctx, tx, msgs)
	}))
	w.caughtUp()
	assert.ElementsMatch(t, want, w.written())
	assert.Greater(t, calls.Load(), int64(4))
}

// A deafConn loses the answer to the first transaction that it commits.
type deafConn struct {
	net.Conn
	lost *atomic.Bool
}

func (c deafConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if answer := string(p[:n]); strings.Contains(answer, "INSERT 0 1\x00") && strings.Contains(answer, "COMMIT\x00") && !c.lost.Swap(true) {
		return 0, net.ErrClosed
	}
	return n, err
}

func TestACommitWhoseAnswerIsLostIsNeitherRepeatedNorDead(t *testing.T) {
	for _, retries := range []int{0, kqbatch.RetryForever} {
		t.Run(fmt.Sprint(retries), func(t *testing.T) {
			w := newWorld(t, rig.New(t))
			w.exec(kqpg.SQL(""))
			var lost atomic.Bool
			cfg := w.pool.Config()
			cfg.ConnConfig.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
				conn, err := new(net.Dialer).DialContext(ctx, network, address)
				return deafConn{conn, &lost}, err
			}
			pool, err := pgxpool.NewWithConfig(t.Context(), cfg)
			require.NoError(t, err)
			t.Cleanup(pool.Close)
			w.cfg.MaxRetry = retries
			want, sink := w.produce(10), kqpg.New(pool, insert, kqpg.WithLogger(w.log))
			w.start(sink, kqbatch.WithDeadLetter(sink.DeadLetter))
			w.caughtUp()
			assert.True(t, lost.Load())
			assert.Equal(t, want, w.written())
			assert.Empty(t, w.texts("SELECT error FROM kqpg_dead_letters"))
		})
	}
}

func TestEachMessageIsAppliedInItsLanesOrderOrIsDead(t *testing.T) {
	for _, named := range []bool{true, false} {
		t.Run(fmt.Sprint("named=", named), func(t *testing.T) {
			w := newWorld(t, rig.New(t))
			w.cfg.Ordering = kqbatch.ByPartition
			want := slices.DeleteFunc(w.produce(30), func(value string) bool { return value == "15" })
			w.Produce(&kgo.Record{Topic: w.cfg.Topic, Timestamp: time.Now().Add(-time.Minute), Headers: []kgo.RecordHeader{{Key: "\x00"}, {Key: "", Value: []byte{0xff}}}})
			var stumbled atomic.Bool
			sink := w.sink(func(ctx context.Context, tx pgx.Tx, msgs batch) error {
				var failed kqbatch.BatchError
				for _, m := range msgs {
					switch bad := m.Offset == 15 || m.Value == nil; {
					case bad && !named:
						return errors.Join(insert(ctx, tx, msgs), errBad)
					case bad:
						failed.Add(m, errBad)
					case m.Offset == 4 && !stumbled.Swap(true):
						failed.Add(m, errors.New("a passing failure"))
					}
				}
				return errors.Join(insert(ctx, tx, msgs), &failed)
			})
			w.start(sink, kqbatch.WithDeadLetter(sink.DeadLetter), kqbatch.WithBisect(3))
			w.caughtUp()
			assert.Equal(t, want, w.written())
			assert.Equal(t, []string{`15 \x3135 {} {} a bad � � row`, `30 {"\\x00","\\x"} {NULL,"\\xff"} a bad � � row`},
				w.texts("SELECT concat_ws(' ', kafka_offset, value, header_keys, header_values, error) FROM kqpg_dead_letters WHERE kafka_time < failed_at ORDER BY 1"))
			assert.Equal(t, []string{"{[0,31)}"}, w.record())
		})
	}
}

func TestAFrozenFormerOwnerBlocksBrieflyAndIsRefused(t *testing.T) {
	w := newWorld(t, rig.New(t))
	w.cfg.DrainTimeout = 100 * time.Millisecond
	want := w.produce(10)
	locking := func(ctx context.Context, tx pgx.Tx, msgs batch) error {
		_, err := tx.Exec(ctx, "LOCK written")
		return errors.Join(err, insert(ctx, tx, msgs))
	}
	frozen, thaw, late := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	zombie := w.sink(func(ctx context.Context, tx pgx.Tx, msgs batch) error {
		err := locking(ctx, tx, msgs)
		close(frozen)
		<-thaw
		return err
	})
	former := w.start(kqbatch.ProcessorFunc(func(ctx context.Context, msgs batch) error {
		ctx = context.WithoutCancel(ctx)
		assert.Error(t, zombie.ProcessBatch(ctx, msgs))
		late <- zombie.ProcessBatch(ctx, msgs)
		return nil
	}))
	<-frozen
	stop, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	require.Error(t, former.Stop(stop))
	w.start(w.sink(locking))
	w.caughtUp()
	want = append(want, w.produce(10)...)
	w.caughtUp()
	close(thaw)
	require.NoError(t, <-late)
	assert.Equal(t, want, w.written())
}

func TestTheMessagesOfARecreatedTopicAreApplied(t *testing.T) {
	w := newWorld(t, rig.New(t))
	want := w.produce(100)
	w.start(w.sink(insert))
	w.caughtUp()
	_, err := w.Admin.DeleteTopic(t.Context(), w.cfg.Topic)
	require.NoError(t, err)
	w.Recreate(w.cfg.Topic)
	want = append(want, w.produce(150)...)
	rig.Until(t, "all are written", func() bool { return len(w.written()) >= len(want) })
	assert.ElementsMatch(t, want, w.written())
}

func TestTheMessagesThatReplaceATruncatedLogAreApplied(t *testing.T) {
	w := newWorld(t, rig.NewFake(t, kfake.NumBrokers(2)))
	want := slices.Concat(w.produce(20), w.produce(30))
	var cuts tap.Cuts
	relay := tap.New("c", &check.History{}, new(net.Dialer).DialContext)
	relay.Cuts = &cuts
	defer relay.Close()
	c := kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.Addrs, Dial: relay.Dial}), w.cfg, w.sink(insert), kqbatch.WithLogger(w.log))
	require.NoError(t, c.Start(t.Context()))
	w.caughtUp()
	info := w.Fake.PartitionInfo(w.cfg.Topic, 0)
	cuts.Add(check.Partition{Topic: w.cfg.Topic}, 20, 50, info.Epoch)
	require.NoError(t, w.Fake.MoveTopicPartition(w.cfg.Topic, 0, 1-info.Leader))
	want = append(want, w.produce(40)...)
	rig.Until(t, "all are written", func() bool { return len(w.written()) >= len(want) })
	require.NoError(t, c.Stop(t.Context()))
	assert.ElementsMatch(t, want, w.written())
	assert.Equal(t, []string{"{[0,50)}", "{[20,60)}"}, w.record())
}

func TestABrokerThatCannotTellLogsApartStopsTheConsumer(t *testing.T) {
	w := newWorld(t, rig.NewFake(t, kfake.MaxVersions(kversion.V2_7_0())))
	w.produce(1)
	require.ErrorContains(t, w.consumer(w.sink(insert)).Run(t.Context()), "no topic id")
	assert.Empty(t, w.written())
}

func TestASeekBackIsCountedAndLoggedUnlessItIsForgotten(t *testing.T) {
	w := newWorld(t, rig.New(t))
	var log strings.Builder
	want, sink := w.produce(30), w.sink(insert, kqpg.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
	c := w.start(sink)
	w.caughtUp()
	require.NoError(t, c.Seek(t.Context(), w.cfg.Topic, 0, 5))
	w.caughtUp()
	assert.EqualValues(t, 25, sink.Skipped())
	assert.Len(t, w.written(), 30)

	c.PauseTopic(w.cfg.Topic)
	require.NoError(t, c.Seek(t.Context(), w.cfg.Topic, 0, 20))
	require.NoError(t, sink.Forget(t.Context(), w.cfg.Group, w.cfg.Topic, 0, 20))
	c.ResumeTopic(w.cfg.Topic)
	w.caughtUp()
	require.NoError(t, c.Stop(t.Context()))
	assert.ElementsMatch(t, slices.Concat(want, want[20:]), w.written())
	assert.Equal(t, 1, strings.Count(log.String(), "a replay needs Forget"))
}

func TestReplicasRaceToMakeTheTablesInASchemaOfAnyName(t *testing.T) {
	const schema = `Our "{schema}" $migration$ \; DROP TABLE written; --`
	w := newWorld(t, rig.New(t))
	var replicas sync.WaitGroup
	for range 8 {
		replicas.Go(func() { assert.NoError(t, w.sink(insert, kqpg.WithSchema(schema)).Forget(t.Context(), "g", "t", 0, 0)) })
	}
	replicas.Wait()
	assert.Equal(t, []string{schema}, w.texts("SELECT schemaname::text FROM pg_tables WHERE tablename = 'kqpg_claims'"))
	require.NoError(t, kqtest.Run(t, w.cfg, w.sink(insert, kqpg.WithSchema(schema)), batch{{Value: []byte("x")}}).Err)
	assert.Equal(t, []string{"x"}, w.written())
}

func TestMisuseStopsTheConsumerAndWritesNothing(t *testing.T) {
	w := newWorld(t, rig.New(t))
	run := func(sink *kqpg.Sink) error { return kqtest.Run(t, w.cfg, sink, batch{{}}).Err }
	require.ErrorContains(t, run(w.sink(func(ctx context.Context, tx pgx.Tx, msgs batch) error {
		return errors.Join(insert(ctx, tx, msgs), tx.Commit(ctx))
	})), "must not end its transaction")
	require.ErrorContains(t, run(w.sink(insert, kqpg.WithSchema(strings.Repeat("x", 64)))), "up to 63 bytes")
	w.exec("UPDATE kqpg_format SET version = 3")
	require.ErrorContains(t, run(w.sink(insert)), "format version 3")
	assert.Empty(t, w.written())
}
