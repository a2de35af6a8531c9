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
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
)

// refusing fails the chosen messages by name, and writes the others.
func (w *world) refusing(chosen func(kafka.Message) error) process {
	return func(_ context.Context, msgs batch) error {
		var failures kqbatch.BatchError
		refused := 0
		for _, m := range msgs {
			if err := chosen(m); err != nil {
				failures.Add(m, err)
				refused++
			}
		}
		if refused == 0 {
			return nil
		}
		w.settle(slices.DeleteFunc(msgs, func(m kafka.Message) bool { return chosen(m) != nil })...)
		return &failures
	}
}

func (w *world) held(m *member, reason string) (held kqbatch.HeldPartition) {
	w.t.Helper()
	w.until("Stats has one partition held as "+reason, func() bool {
		all := m.Stats().Held
		if len(all) == 1 {
			held = all[0]
		}
		return held.Reason == reason
	})
	return held
}

func TestAStuckPartitionHoldsOnlyItself(t *testing.T) {
	t.Parallel()
	for how, reason := range map[string]string{"BatchError": "retrying", "plain error": "retrying", "hanging": "slow_call"} {
		t.Run(how, func(t *testing.T) {
			w := newWorld(t, 12)
			w.cfg.MaxRetry, w.cfg.Processors = kqbatch.RetryForever, 24
			for p := range 12 {
				w.produce(p, 505)
			}
			mended, mend := context.WithCancel(t.Context())
			defer mend()
			stuck := func(m kafka.Message) bool { return m.Partition == 5 && mended.Err() == nil }
			began := time.Now()
			m := w.start(func(ctx context.Context, msgs batch) error {
				time.Sleep(5 * time.Millisecond)
				switch {
				case !slices.ContainsFunc(msgs, stuck):
				case how == "hanging":
					<-mended.Done()
				case how == "plain error":
					return errSink
				default:
					return w.refusing(func(m kafka.Message) error { return map[bool]error{true: errSink}[stuck(m)] })(ctx, msgs)
				}
				return nil
			})
			want := w.Ends(w.cfg.Topic)
			want[5] = 0
			w.until("the others are committed to their ends", func() bool { return assert.ObjectsAreEqual(want, w.Committed(w.cfg.Group, w.cfg.Topic)) })

			held := w.held(m, reason)
			assert.Equal(t, 5, held.Partition)
			assert.WithinRange(t, held.Since, began, time.Now())
			assert.Equal(t, how != "hanging", strings.Contains(held.LastError, errSink.Error()))
			w.logged(fmt.Sprintf(`a partition is held" group=%s worker=0 topic=%s partition=5 offset=0`, w.cfg.Group, w.cfg.Topic))
			require.NoError(t, m.Healthy())

			mend()
			w.caughtUp()
			w.logged("a held partition is moving again")
			// The broker may have stored a commit whose answer is late.
			w.until("nothing is held", func() bool { return len(m.Stats().Held) == 0 })
		})
	}
}

func TestKeysThatSucceedBesideAFailedOneGoOn(t *testing.T) {
	w := newWorld(t, 2)
	w.cfg.Ordering, w.cfg.ChunkSize, w.cfg.MaxRetry, w.cfg.Processors = kqbatch.ByKey, 4, kqbatch.RetryForever, 2
	w.keyed("abcd" + "bcdbcdbcd")
	m := w.start(w.refusing(func(m kafka.Message) error { return map[string]error{"a": errSink}[string(m.Key)] }))
	w.settled(12)
	w.until("they count", func() bool { return m.Stats().Totals.Messages == 12 })
	w.commitStays(0)
}

func TestWhatIsSettledBesideARetryIsNotRunAgainAfterRestarts(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.SkipFinished, w.cfg.MaxRetry, w.rules.Graceful = true, kqbatch.RetryForever, true
	w.produce(0, 10)
	var failed list[kqbatch.Failure]
	for range 3 {
		m := w.start(w.refusing(func(m kafka.Message) error { return map[int64]error{2: errSink, 6: errPoison}[m.Offset] }), w.deadLetters(&failed))
		w.until("it has retried", func() bool { return m.Stats().Totals.Retries > 0 })
		m.stop()
	}
	assert.Equal(t, []int64{6}, failedOffsets(&failed))
	assert.EqualValues(t, 2, w.committed())
}

func TestARebalanceDoesNotWaitForTheKeyOfACallThatWasCutShort(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Rebalance = kqbatch.Eager // which drains a partition that stays too
	w.cfg.Ordering, w.cfg.ChunkSize, w.cfg.DrainTimeout = kqbatch.ByKey, 1, 3*time.Second
	w.keyed("a")
	var calls list[string]
	release := make(chan struct{})
	m := w.start(func(_ context.Context, msgs batch) error {
		if calls.add(string(msgs[0].Key)) == 1 {
			<-release
		}
		return nil
	})
	w.until("it runs", func() bool { return calls.len() == 1 })
	w.start(succeed).owns(0)
	w.keyed("b")
	w.until("the other key runs", func() bool { return calls.len() == 2 })
	var draining time.Time
	w.start(succeed)
	generation := m.Stats().Workers[0].Generation
	w.until("it has rejoined", func() bool {
		s := m.Stats().Workers[0]
		if s.State == "draining" && draining.IsZero() {
			draining = time.Now()
		}
		require.False(t, s.State == "draining" && time.Since(draining) > 2*time.Second, "the drain waits")
		return s.Generation > generation
	})
	close(release)
	w.caughtUp()
}

func TestADeniedTopicHoldsOnlyItself(t *testing.T) {
	w, cfg, user := secureWorld(t)
	cfg.SASL = scramLogin(t, user, rig.Password)
	denied := w.Topic(1)
	w.cfg.Topics = []string{denied}
	w.allow(user, kadm.NewACLs().Groups(w.cfg.Group).Topics(w.cfg.Topic))
	_, err := w.Admin.CreateACLs(t.Context(), kadm.NewACLs().Topics(denied).Allow("User:"+user).AllowHosts("*").ResourcePatternType(kadm.ACLPatternLiteral).Operations(kadm.OpDescribe))
	require.NoError(t, err)
	m, got := w.untapped(cfg)
	w.commitReaches(10)
	require.ErrorIs(t, w.unhealthy(m, denied+"/0"), kafka.TopicAuthorizationFailed)
	assert.Equal(t, denied, w.held(m, "no_start").Topic)

	w.Produce(&kgo.Record{Topic: denied})
	w.allow(user, kadm.NewACLs().Topics(denied))
	w.until("the other topic is read too", func() bool { return got.Load() == 11 })
	m.owns(2)
}

func TestALeaderlessPartitionOfANewGroupHoldsOnlyItself(t *testing.T) {
	t.Parallel()
	w := worldOn(t, rig.NewFake(t), 3)
	for p := range 3 {
		w.produce(p, 10)
	}
	leaderless := w.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.ListOffsets, kmsg.Fetch}, Topic: w.cfg.Topic, Partitions: []int32{1}, Err: kerr.LeaderNotAvailable, Count: -1})
	var assigned list[int]
	m := w.start(succeed, kqbatch.WithHooks(kqbatch.Hooks{OnAssigned: func(e kqbatch.AssignmentEvent) { assigned.add(len(e.Partitions)) }}))
	w.settled(20)
	require.ErrorIs(t, m.Healthy(), kafka.LeaderNotAvailable)
	leaderless.Remove()
	w.caughtUp()
	assert.Equal(t, []int{2, 1}, assigned.all())
}

func TestARefusedCommitHoldsOnlyItsPartition(t *testing.T) {
	t.Parallel()
	w := worldOn(t, rig.NewFake(t), 2)
	w.cfg.CommitWindow = 16
	m := w.start(succeed)
	m.owns(2)
	w.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.OffsetCommit}, Topic: w.cfg.Topic, Partitions: []int32{1}, Err: kerr.TopicAuthorizationFailed, Count: -1})
	w.produce(1, 500)
	assert.Equal(t, 1, w.held(m, "commit_failed").Partition)
	w.produce(0, 500)
	w.commitReaches(500)
	err := m.stopWithin(rig.Patience)
	require.ErrorIs(t, err, kafka.TopicAuthorizationFailed)
	assert.NotErrorIs(t, err, context.DeadlineExceeded)
}

func TestBatchByKeepsBatchesToATopicOrAPartition(t *testing.T) {
	t.Parallel()
	for by, want := range map[kqbatch.BatchBy][]int{kqbatch.Mixed: {8}, kqbatch.PerTopic: {4, 4}, kqbatch.PerPartition: {2, 2, 2, 2}} {
		t.Run(fmt.Sprint(by), func(t *testing.T) {
			w := newWorld(t, 2)
			w.cfg.BatchBy, w.cfg.Topics = by, []string{w.cfg.Topic, w.Topic(2)}
			for _, w.cfg.Topic = range w.cfg.Topics {
				w.produce(0, 2)
				w.produce(1, 2)
			}
			var (
				got    list[int]
				mixing atomic.Bool
			)
			w.start(func(_ context.Context, msgs batch) error {
				got.add(len(msgs))
				if slices.ContainsFunc(msgs, func(m kafka.Message) bool { return m.Topic != msgs[0].Topic }) {
					mixing.Store(true)
				}
				return nil
			}, kqbatch.WithFlushInterval(3*time.Second))
			w.settled(8)
			assert.Equal(t, want, got.all())
			assert.Equal(t, by == kqbatch.Mixed, mixing.Load())
		})
	}
}

func TestAFailingPartitionGivesBackTheRoomForLargeRecordBatches(t *testing.T) {
	w := newWorld(t, 2)
	w.cfg.Ordering, w.cfg.MaxRetry, w.cfg.ChunkSize = kqbatch.ByPartition, kqbatch.RetryForever, 1
	producer, err := kgo.NewClient(kgo.SeedBrokers(w.Addrs...), kgo.RecordPartitioner(kgo.ManualPartitioner()),
		kgo.ProducerBatchMaxBytes(20<<20), kgo.ProducerBatchCompression(kgo.ZstdCompression()))
	require.NoError(t, err)
	defer producer.Close()
	large := func(partition int32) {
		r := &kgo.Record{Topic: w.cfg.Topic, Partition: partition, Value: make([]byte, 17<<20)}
		require.NoError(t, producer.ProduceSync(t.Context(), r).FirstErr())
		w.expect(r)
	}
	large(0)
	large(0)
	hold, release := holding(0)
	m := w.start(func(ctx context.Context, msgs batch) error {
		if msgs[0].Partition == 0 {
			return errors.Join(hold(ctx, msgs), errSink)
		}
		return nil
	})
	w.until("it has begun", func() bool { return m.Stats().Workers[0].Running > 0 })
	release()
	large(1)
	w.settled(1)
}
