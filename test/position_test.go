package test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/tap"
)

func TestLastIsPinnedAcrossARestart(t *testing.T) {
	w := newWorld(t, 3)
	w.cfg.Offset, w.rules.Graceful = "", true
	w.Produce(w.records(1, 5)...)
	m := w.start(succeed)
	m.owns(3)
	w.produce(0, 10)
	w.settled(10)
	m.stop()
	for p := range 3 {
		w.produce(p, 10)
	}
	w.start(succeed)
	w.caughtUp()
}

func TestFreshGroupsUnderLastSeeNoOldMessage(t *testing.T) {
	w := newWorld(t, 12)
	w.cfg.Offset, w.cfg.Workers = " LAST ", 3
	for p := range 12 {
		w.Produce(w.records(p, 5)...)
	}
	groups := map[string]*member{}
	for range 30 {
		w.cfg.Group = rig.Name()
		groups[w.cfg.Group] = w.start(succeed)
	}
	for group, m := range groups {
		m.owns(12)
		m.stop()
		assert.Equal(t, w.Ends(w.cfg.Topic), w.Committed(group, w.cfg.Topic))
	}
	assert.Zero(t, w.history.Count())
}

// A rebalance can overtake a member's SyncGroup, so that its sibling has commits
// and it has none. Its partitions are not new for that.
func TestAMissedFirstGenerationDoesNotMakePartitionsNew(t *testing.T) {
	w := newWorld(t, 2)
	w.classic()
	w.cfg.Offset = "last"
	w.Produce(append(w.records(0, 5), w.records(1, 5)...)...)
	follower := w.consumer(succeed)
	led := make(chan struct{})
	follower.Inject(func(key kmsg.Key) tap.Fault {
		return tap.Fault{Hold: map[kmsg.Key]chan struct{}{kmsg.JoinGroup: led, kmsg.SyncGroup: make(chan struct{})}[key]}
	})
	require.NoError(t, follower.Start(t.Context()))
	w.until("the follower is about to join", func() bool { return follower.Count(kmsg.JoinGroup) > 0 })

	leader := w.consumer(succeed)
	second := make(chan struct{})
	var joins atomic.Int32
	leader.Inject(func(key kmsg.Key) tap.Fault { // its lone first generation comes to nothing
		if key == kmsg.SyncGroup && joins.Add(1) == 1 {
			return tap.Fault{Hold: second}
		}
		return tap.Fault{}
	})
	require.NoError(t, leader.Start(t.Context()))
	w.until("the leader syncs", func() bool { return joins.Load() == 1 })
	close(led)
	w.until("the follower has joined", func() bool {
		groups, _ := w.Admin.DescribeGroups(t.Context(), w.cfg.Group)
		return groups[w.cfg.Group].State == "PreparingRebalance"
	})
	close(second)
	leader.owns(1)
	require.Len(t, w.Committed(w.cfg.Group, w.cfg.Topic), 1)
	follower.crash()
	leader.owns(2)
	w.caughtUp()
	assert.Zero(t, w.history.Count())
}

func TestATopicAndPartitionsCreatedLaterAreReadWhole(t *testing.T) {
	w := newWorld(t, 0)
	w.cfg.Offset, w.cfg.Workers = "last", 2
	began := time.Now()
	m := w.start(succeed)
	w.until("Healthy names the missing topic", func() bool {
		err := m.Healthy()
		return errors.Is(err, kafka.UnknownTopicOrPartition)
	})
	assert.Equal(t, 1, w.logs.count("waiting for a topic"))
	assert.Less(t, m.Count(kmsg.JoinGroup), 10)
	assert.Less(t, m.Count(kmsg.Metadata), 10+int(4*time.Since(began).Seconds()))

	require.NoError(t, rig.CreateTopic(t.Context(), w.Admin, w.cfg.Topic, 1))
	w.produce(0, 10)
	w.caughtUp()
	m.stop()

	m = w.start(succeed) // this one never saw the topic missing
	m.owns(1)
	w.grow(2)
	w.produce(1, 10)
	w.produce(2, 10)
	w.caughtUp()
}

func TestATopicAddedToTheConfigurationFollowsOffset(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Offset = "last"
	m := w.start(succeed)
	m.owns(1)
	m.stop()
	w.produce(0, 10)
	first := w.cfg.Topic
	w.cfg.Topic, w.cfg.Topics = w.Topic(2), []string{" " + first, first}
	w.Produce(w.records(0, 5)...)
	w.start(succeed).owns(3)
	w.produce(1, 10)
	w.caughtUp()
	assert.Equal(t, map[int32]int64{0: 10}, w.Committed(w.cfg.Group, first))
}

func TestAFailedOffsetFetchIsNotTakenForNoCommit(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Offset = "last"
	w.produce(0, 10)
	w.seed(0, "")
	m := w.consumer(succeed)
	m.On(kmsg.OffsetFetch, tap.Fault{Answer: func(r kmsg.Response) {
		r.(*kmsg.OffsetFetchResponse).Topics = []kmsg.OffsetFetchResponseTopic{{Topic: w.cfg.Topic, Partitions: []kmsg.OffsetFetchResponseTopicPartition{
			{Offset: -1, ErrorCode: kerr.CoordinatorLoadInProgress.Code},
		}}}
	}})
	require.NoError(t, m.Start(t.Context()))
	w.until("it has retried", func() bool { return m.Count(kmsg.OffsetFetch) > 3 })
	m.Inject(nil)
	w.caughtUp()
}

func (w *world) deleteBelow(offset int64) {
	var below kadm.Offsets
	below.AddOffset(w.cfg.Topic, 0, offset, -1)
	deleted, err := w.Admin.DeleteRecords(w.t.Context(), below)
	require.NoError(w.t, err)
	require.NoError(w.t, deleted.Error())
}

func TestAnOffsetBelowTheLogResumesAtItsStart(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Offset = "last"
	w.Produce(w.records(0, 20)...)
	w.produce(0, 10)
	w.seed(5, "")
	w.deleteBelow(20)
	m := w.start(succeed)
	w.caughtUp()
	assert.EqualValues(t, 15, m.Stats().Totals.Expired)
	assert.Regexp(t, `ERROR.*outside the log.*offset=5 log_start=20 log_end=30 resume_at=20`, w.logs.String())
}

func TestAnOffsetPastTheLogResumesAtItsStart(t *testing.T) {
	for _, offset := range []string{"first", "last"} {
		t.Run(offset, func(t *testing.T) {
			w := newWorld(t, 1)
			w.cfg.Offset, w.rules.Rewound = offset, true
			w.produce(0, 10)
			w.seed(500, "")
			var once sync.Once
			w.start(func(context.Context, batch) error {
				once.Do(func() { assert.LessOrEqual(t, w.committed(), int64(10), "the reset is committed before a delivery") })
				return nil
			})
			w.commitReaches(10)
			w.produce(0, 10)
			w.caughtUp()
			assert.Regexp(t, `ERROR.*outside the log.*offset=500 log_start=0 log_end=10 resume_at=0`, w.logs.String())
		})
	}
}

func TestAPartitionAddedToATopicThatTheLeaderDoesNotRead(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Offset = "last"
	w.start(succeed).owns(1)
	w.cfg.Topic = w.Topic(1)
	w.start(succeed).owns(1)
	w.grow(1)
	w.produce(1, 5)
	w.caughtUp()
}

func TestAStaticMemberThatRestartsWithOtherTopicsReadsThem(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.InstanceID, w.cfg.SessionTimeout = "pod", 5*time.Minute
	m := w.start(succeed)
	m.owns(1)
	m.stop()
	w.cfg.Topic = w.Topic(2)
	w.produce(1, 5)
	w.start(succeed).owns(2)
	w.caughtUp()
}

func TestALeaderlessPartitionDoesNotMoveTheOthersLast(t *testing.T) {
	t.Parallel()
	w := worldOn(t, rig.NewFake(t), 2)
	w.cfg.Offset = "last"
	leaderless := w.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.ListOffsets}, Topic: w.cfg.Topic, Partitions: []int32{1}, Err: kerr.LeaderNotAvailable, Count: -1})
	w.start(succeed)
	w.commitReaches(0)
	w.produce(0, 5)
	leaderless.Remove()
	w.caughtUp()
}

func (w *world) grow(by int) {
	want := len(w.Ends(w.cfg.Topic)) + by
	grown, err := w.Admin.CreatePartitions(w.t.Context(), by, w.cfg.Topic)
	require.NoError(w.t, err)
	require.NoError(w.t, grown.Error())
	w.until("the partitions exist", func() bool {
		w.Reconnect()
		ends, err := w.Admin.ListEndOffsets(w.t.Context(), w.cfg.Topic)
		return err == nil && ends.Error() == nil && len(ends[w.cfg.Topic]) == want
	})
}
