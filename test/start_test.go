package test

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/check"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/tap"
)

// dated returns n records of partition 0 whose timestamps are d from now.
func (w *world) dated(n int, d time.Duration) []*kgo.Record {
	records := w.records(0, n)
	for _, r := range records {
		r.Timestamp = time.Now().Add(d)
	}
	return records
}

func TestLastIsTheEndAtTheMomentOfStart(t *testing.T) {
	t.Parallel()
	for name, misdated := range map[string]bool{"plain": false, "with an old message that is dated in the future": true} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 1)
			w.cfg.Offset = "last"
			if misdated {
				w.Produce(w.dated(1, 30*time.Minute)...)
			}
			for range 5 {
				w.Produce(w.records(0, 10)...)
			}
			m := w.consumer(succeed)
			reachable := make(chan struct{})
			m.Inject(func(kmsg.Key) tap.Fault { return tap.Fault{Hold: reachable} })
			require.NoError(t, m.Start(t.Context()))
			for range 5 {
				w.produce(0, 10)
			}
			if misdated {
				w.send(w.dated(1, time.Minute)...)
			}
			close(reachable)
			w.caughtUp()
			assert.Regexp(t, `WARN.*passes over its older messages.* messages=5[01]\n`, w.logs.String())
		})
	}
}

func TestLastReadsWhatIsDatedInThePastAndWrittenBeforeTheJoin(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Offset = "last"
	m := w.consumer(succeed)
	coordinated := make(chan struct{})
	m.On(kmsg.FindCoordinator, tap.Fault{Hold: coordinated})
	require.NoError(t, m.Start(t.Context()))
	w.until("it looks for its coordinator", func() bool { return m.Count(kmsg.FindCoordinator) > 0 })
	w.send(w.dated(10, -time.Hour)...)
	close(coordinated)
	w.caughtUp()
}

func TestOffsetAsAnAgeOrATime(t *testing.T) {
	t.Parallel()
	for _, offset := range []string{"24h", " 1D ", time.Now().Add(-24 * time.Hour).In(time.FixedZone("", 7200)).Format(time.RFC3339)} {
		t.Run(offset, func(t *testing.T) {
			w := newWorld(t, 2) // one is empty
			w.cfg.Offset = offset
			w.Produce(w.dated(10, -25*time.Hour)...)
			w.send(w.dated(10, -23*time.Hour)...)
			w.start(succeed)
			w.caughtUp()
		})
	}
}

func TestOffsetNoneFailsRatherThanGuess(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Offset, w.rules.Rewound = "none", true
	w.produce(0, 10)
	require.ErrorContains(t, w.consumer(succeed).Run(t.Context()), `the group has no commit there, and Offset is "none"`)
	assert.Empty(t, w.Committed(w.cfg.Group, w.cfg.Topic))

	w.seed(500, "")
	require.ErrorIs(t, w.consumer(succeed).Run(t.Context()), kafka.OffsetOutOfRange)
	assert.Zero(t, w.history.Count())

	w.seed(0, "")
	w.grow(1) // a new partition needs no guess
	w.produce(1, 10)
	w.start(succeed)
	w.caughtUp()
}

func TestAPatternsTopicThatIsCreatedWhileNoMemberRunsIsReadWhole(t *testing.T) {
	w := newWorld(t, 1)
	first := w.cfg.Topic
	w.cfg.Offset, w.cfg.Topic, w.cfg.TopicPattern = "last", "", first+".*"
	m := w.start(succeed)
	m.owns(1)
	m.stop()
	require.NoError(t, rig.CreateTopic(t.Context(), w.Admin, first+"-b", 1))
	m = w.consumer(succeed)
	w.cfg.Topic = first + "-b"
	w.produce(0, 50)
	require.NoError(t, m.Start(t.Context()))
	w.caughtUp()
}

func TestAProcessThatStartsBesideARunningGroupDoesNotSkipItsNewTopic(t *testing.T) {
	w := newWorld(t, 1)
	late := rig.Name()
	w.cfg.Offset, w.cfg.Topics = "last", []string{w.cfg.Topic, late}
	running := w.start(func(_ context.Context, msgs batch) error {
		if msgs[0].Topic != late {
			time.Sleep(8 * time.Second) // an eager member drains before it rebalances
		}
		return nil
	})
	w.produce(0, 1)
	w.until("it is at work", func() bool { return running.Stats().Workers[0].Running == 1 })
	w.cfg.Topic = late
	require.NoError(t, rig.CreateTopic(t.Context(), w.Admin, late, 4))
	for p := range 4 {
		w.produce(p, 10)
	}
	w.start(succeed)
	w.caughtUp()
}

func TestAGroupThatIsDeletedWithABacklogSkipsNothing(t *testing.T) {
	inProtocols(t, 1, func(_ *testing.T, w *world) {
		w.cfg.Offset, w.rules.Rewound = "last", true
		m := w.start(succeed)
		m.owns(1)
		m.Inject(func(kmsg.Key) tap.Fault { return tap.Fault{DropRequest: true} })
		w.produce(0, 200)
		w.deleteGroup()
		m.Inject(nil)
		w.caughtUp()
		w.logged("a commit of the group has been erased")
	})
}

// deleteGroup waits until the group has no members.
func (w *world) deleteGroup() {
	w.until("the group is deleted", func() bool {
		deleted, err := w.Admin.DeleteGroup(w.t.Context(), w.cfg.Group)
		return err == nil && deleted.Err == nil
	})
	w.history.Erased(check.Partition{Topic: w.cfg.Topic})
}

func TestAMoveToACopyOfTheClusterResumesAtItsCommit(t *testing.T) {
	t.Parallel()
	for name, versions := range map[string]*kversion.Versions{"commits by id": kversion.Stable(), "commits by name": kversion.V3_9_0()} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := worldOn(t, rig.NewFake(t, kfake.NumBrokers(1), kfake.MaxVersions(versions)), 1)
			w.classic()
			mirror := rig.NewFake(t, kfake.NumBrokers(1), kfake.MaxVersions(versions), kfake.ClusterID("copy"), kfake.SeedTopics(1, w.cfg.Topic))
			var address atomic.Pointer[string]
			address.Store(&w.Addrs[0])
			relay := tap.New("c", &check.History{}, func(ctx context.Context, network, _ string) (net.Conn, error) {
				return dial(ctx, network, *address.Load())
			})
			t.Cleanup(relay.Close)
			w.Produce(w.records(0, 100)...)
			_, got := w.untapped(kqbatch.KafkaConfig{Brokers: w.Addrs, Dial: relay.Dial})
			w.commitReaches(100)

			commits, err := w.Admin.FetchOffsets(t.Context(), w.cfg.Group)
			require.NoError(t, err)
			mirror.Produce(w.records(0, 110)...)
			require.NoError(t, mirror.Admin.CommitAllOffsets(t.Context(), w.cfg.Group, commits.Offsets()))
			address.Store(&mirror.Addrs[0])
			relay.Cut()
			w.Cluster = mirror
			w.commitReaches(110)
			assert.EqualValues(t, 110, got.Load())
		})
	}
}

func TestATakeOverWaitsForACommitThatIsInAnOpenTransaction(t *testing.T) {
	w := newWorld(t, 1)
	w.Produce(w.records(0, 100)...)
	w.produce(0, 10)
	w.seed(0, "")
	name := rig.Name()
	former := w.NewClient(kgo.TransactionalID(name), kgo.MaxVersions(kversion.V3_5_0()))
	id, epoch, err := former.ProducerID(t.Context())
	require.NoError(t, err)
	w.until("the transaction has begun", func() bool {
		added, err := (&kmsg.AddOffsetsToTxnRequest{TransactionalID: name, ProducerID: id, ProducerEpoch: epoch, Group: w.cfg.Group}).RequestWith(t.Context(), former)
		return err == nil && added.ErrorCode == 0
	})
	committed, err := (&kmsg.TxnOffsetCommitRequest{
		TransactionalID: name, ProducerID: id, ProducerEpoch: epoch, Group: w.cfg.Group, Generation: -1,
		Topics: []kmsg.TxnOffsetCommitRequestTopic{{Topic: w.cfg.Topic, Partitions: []kmsg.TxnOffsetCommitRequestTopicPartition{{Offset: 100, LeaderEpoch: -1}}}},
	}).RequestWith(t.Context(), former)
	require.NoError(t, err)
	require.Zero(t, committed.Topics[0].Partitions[0].ErrorCode)

	m := w.start(succeed)
	w.until("it has asked a few times, or begun", func() bool { return m.Count(kmsg.OffsetFetch) > 2 || m.Count(kmsg.Fetch) > 0 })
	ended, err := (&kmsg.EndTxnRequest{TransactionalID: name, ProducerID: id, ProducerEpoch: epoch, Commit: true}).RequestWith(t.Context(), former)
	require.NoError(t, err)
	require.Zero(t, ended.ErrorCode)
	w.caughtUp()
}

func TestAStaticServerSideMemberIsBackSoonAfterACut(t *testing.T) {
	rig.NeedReal(t)
	w := newWorld(t, 1)
	w.use(kqbatch.ServerSide)
	w.cfg.InstanceID, w.cfg.SessionTimeout = "pod", 2*time.Second // the broker keeps it for 6 s
	m := w.start(succeed)
	m.owns(1)
	m.Inject(func(kmsg.Key) tap.Fault { return tap.Fault{Cut: true} })
	w.logged("lost membership")
	m.Inject(nil)
	back := time.Now()
	w.produce(0, 10)
	w.caughtUp()
	assert.Less(t, time.Since(back), 3*time.Second)
}

func TestAServerSideMemberWhoseGroupIsGoneHasLostItsMembership(t *testing.T) {
	rig.NeedReal(t)
	w := newWorld(t, 1)
	w.use(kqbatch.ServerSide)
	w.cfg.InstanceID, w.cfg.SessionTimeout, w.rules.Rewound = "pod", 30*time.Second, true
	m := w.start(succeed)
	m.owns(1)
	deleted := make(chan struct{})
	m.Inject(func(kmsg.Key) tap.Fault { return tap.Fault{Hold: deleted} })
	_, err := w.Admin.LeaveGroup(t.Context(), kadm.LeaveGroup(w.cfg.Group).InstanceIDs("pod-0"))
	require.NoError(t, err)
	w.deleteGroup()
	close(deleted)
	w.logged("lost membership")
	assert.NotContains(t, w.logs.String(), "no heartbeat was answered")
	w.produce(0, 10)
	w.caughtUp()
}
