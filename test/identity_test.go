package test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/check"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/tap"
)

func (w *world) first() check.Partition { return check.Partition{Topic: w.cfg.Topic} }

// recreate deletes the topic, and creates it again with one partition.
func (w *world) recreate() {
	w.deleteTopic()
	w.Recreate(w.cfg.Topic)
}

func (w *world) deleteTopic() {
	topics, err := w.Admin.ListTopics(w.t.Context(), w.cfg.Topic)
	require.NoError(w.t, err)
	_, err = w.Admin.DeleteTopic(w.t.Context(), w.cfg.Topic)
	require.NoError(w.t, err)
	w.life, w.rules.Rewound = w.life+1, true
	w.history.Changed(check.Change{Ref: check.Ref{Partition: w.first(), Life: w.life}, TopicID: topics[w.cfg.Topic].ID})
}

// truncate has a new leader cut partition 0 of a kfake, as the taps show it.
func (w *world) truncate(at int64) {
	info := w.Fake.PartitionInfo(w.cfg.Topic, 0)
	w.life, w.rules.Rewound = w.life+1, true
	w.history.Changed(check.Change{Ref: check.Ref{Partition: w.first(), Offset: at, Life: w.life}, Epoch: info.Epoch})
	require.NoError(w.t, w.Fake.MoveTopicPartition(w.cfg.Topic, 0, (info.Leader+1)%3))
	w.cuts.Add(w.first(), at, info.HighWatermark, info.Epoch)
}

// unheard runs f while the consumer's fetches and looks at the metadata wait.
func (m *member) unheard(f func()) {
	done := make(chan struct{})
	defer close(done)
	m.Inject(func(key kmsg.Key) tap.Fault {
		if key == kmsg.Fetch || key == kmsg.Metadata || key == kmsg.OffsetForLeaderEpoch {
			return tap.Fault{Hold: done}
		}
		return tap.Fault{}
	})
	time.Sleep(100 * time.Millisecond) // for the poll that is in flight
	f()
}

func TestARecreatedTopicIsReadFromItsBeginning(t *testing.T) {
	t.Parallel()
	for name, running := range map[string]bool{"idle": false, "with a batch still running": true} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 1)
			w.cfg.Offset = "last"
			hold, release := holding(95)
			m := w.start(func(ctx context.Context, msgs batch) error {
				if !running || len(msgs[0].Headers) > 0 {
					return nil
				}
				return hold(ctx, msgs)
			})
			m.owns(1)
			w.produce(0, 100)
			w.commitReaches(map[bool]int64{false: 100, true: 90}[running])
			before := w.history.Count()
			m.unheard(func() {
				w.recreate()
				w.produce(0, 300)
			})
			w.settled(before + 300)
			release()
			w.caughtUp()
			assert.Regexp(t, "ERROR.*the topic has been deleted and created again", w.logs.String())
		})
	}
}

// The broker takes a deleted topic's partitions away, so no fetch finds that the topic is another.
func TestATopicThatIsRecreatedWhileUnassignedIsReported(t *testing.T) {
	w := newWorld(t, 1)
	w.use(kqbatch.ServerSide)
	m := w.start(succeed)
	m.owns(1)
	w.produce(0, 100)
	w.commitReaches(100)
	w.deleteTopic()
	w.until("the partition is taken away", func() bool { return len(m.Stats().Partitions) == 0 })
	w.Recreate(w.cfg.Topic)
	w.produce(0, 300)
	w.settled(400)
	w.caughtUp()
	assert.Regexp(t, "ERROR.*the topic has been deleted and created again", w.logs.String())
}

func TestATruncatedLogIsReadFromWhereItDiverges(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		regrows int
		restart bool
	}{{15, false}, {15, true}, {3, false}, {3, true}} {
		t.Run(fmt.Sprintf("%+v", tc), func(t *testing.T) {
			t.Parallel()
			w := worldOn(t, rig.NewFake(t), 1)
			w.cfg.Offset, w.rules.Graceful, w.cuts = "last", true, &tap.Cuts{}
			m := w.start(succeed)
			m.owns(1)
			w.produce(0, 10)
			w.produce(0, 10)
			w.commitReaches(20)
			change := func() {
				w.truncate(10)
				w.produce(0, tc.regrows)
			}
			if tc.restart {
				m.stop()
				change()
				w.start(succeed)
			} else {
				m.unheard(change)
			}
			w.settled(20 + tc.regrows)
			w.commitReaches(int64(10 + tc.regrows))
			assert.Regexp(t, "ERROR.*the log has been truncated.*offset=20 resume_at=10", w.logs.String())
		})
	}
}

func TestATruncationNeitherSkipsNorCommitsWhatIsStillRunning(t *testing.T) {
	t.Parallel()
	for held, resumes := range map[int64]int64{5: 0, 25: 20} {
		t.Run(fmt.Sprint(held), func(t *testing.T) {
			t.Parallel()
			w := worldOn(t, rig.NewFake(t), 1)
			w.cuts = &tap.Cuts{}
			w.produce(0, 20)
			w.produce(0, 10)
			hold, release := holding(held)
			m := w.start(hold)
			w.settled(20)
			m.unheard(func() { w.truncate(20) })
			w.logged("truncated")
			w.commitStays(resumes)
			release()
			w.settled(30)
			w.commitStays(20)
		})
	}
}

// On three brokers, the only replica that has the end of the log dies for good.
func TestAnUncleanElectionLosesNothingThatTheNewLeaderHolds(t *testing.T) {
	rig.NeedReal(t)
	kafka, err := rig.StartApache(3, "replica.lag.time.max.ms=2000", "unclean.leader.election.interval.ms=1000")
	require.NoError(t, err)
	t.Cleanup(kafka.Close)
	w := worldOn(t, rig.Connect(t, kafka.Addrs), 0)
	w.Place(w.cfg.Topic, []int32{0, 1}, "min.insync.replicas=1", "unclean.leader.election.enable=true")
	t.Run("first, a rack's consumer fetches from its follower", func(t *testing.T) { testFollowerFetching(t, w.Cluster, kafka.Addrs) })

	var seen list[string]
	relay := tap.New("c", &check.History{}, dial)
	t.Cleanup(relay.Close)
	w.plain(kqbatch.KafkaConfig{Brokers: w.Addrs, Dial: relay.Dial}, func(_ context.Context, msgs batch) error {
		time.Sleep(20 * time.Millisecond)
		for _, m := range msgs {
			seen.add(string(m.Value))
		}
		return nil
	})
	write := func(phase string, n int) {
		for i := range n / 10 {
			records := w.records(0, 10)
			for j, r := range records {
				r.Value = fmt.Appendf(nil, "%s %d", phase, 10*i+j)
			}
			w.Produce(records...)
		}
	}
	write("replicated", 1000)
	kafka.Kill(1)
	write("doomed", 1000)
	// A member that loses its coordinator too starts again from the commit.
	w.until("it has committed past what the follower has", func() bool { return w.committed() > 1500 })
	relay.On(kmsg.Fetch, tap.Fault{Cut: true}) // until the log has regrown past its position
	kafka.Kill(0)
	require.NoError(t, kafka.Start(1))
	w.Cluster = rig.Connect(t, kafka.Addrs[1:], kgo.DisableIdempotentWrite())
	write("regrown", 1500)
	relay.Inject(nil)
	write("later", 500)

	var want []string
	for _, r := range w.Read(w.cfg.Topic) {
		want = append(want, string(r.Value))
	}
	require.NotContains(t, want, "doomed 999")
	w.commitReaches(int64(len(want)))
	assert.Subset(t, seen.all(), want)
	assert.Positive(t, w.logs.count("the log has been truncated"))
	t.Logf("the new leader holds %d messages; %d were delivered in all", len(want), seen.len())
}
