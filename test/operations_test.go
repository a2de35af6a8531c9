package test

import (
	"context"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/tap"
)

func (w *world) unhealthy(m *member, cause string) (err error) {
	w.t.Helper()
	w.until("Healthy says "+cause, func() bool { err = m.Healthy(); return err != nil && strings.Contains(err.Error(), cause) })
	return err
}

func TestAHungBatchShowsEverywhereAndClears(t *testing.T) {
	w := newWorld(t, 1)
	w.classic() // whose first generation is 1
	w.cfg.StallTimeout, w.cfg.CommitWindow = time.Second, 4
	w.produce(0, 100)
	f, release := holding(20)
	m := w.consumer(f)
	require.ErrorIs(t, m.Healthy(), kqbatch.ErrNotJoined)
	require.NoError(t, m.Start(t.Context()))

	where := w.cfg.Topic + "/0 20-29"
	err := w.unhealthy(m, where)
	require.ErrorIs(t, err, kqbatch.ErrStalled)
	require.NotErrorIs(t, err, kqbatch.ErrNotJoined)
	w.logged(`stalled behind one batch" group=` + w.cfg.Group + ` worker=0 offsets="` + where)
	w.until("the window is full", func() bool { s := m.Stats(); return s.Totals.Batches == 5 && s.Workers[0].WindowUsed == 4 })

	stats := m.Stats()
	worker := &stats.Workers[0]
	assert.GreaterOrEqual(t, worker.Oldest.AgeSeconds, 1.0)
	assert.Positive(t, worker.BufferedBytes)
	assert.Positive(t, stats.Totals.Commits)
	worker.Oldest.AgeSeconds, worker.BufferedBytes, stats.Totals.Commits = 0, 0, 0
	assert.GreaterOrEqual(t, min(stats.Partitions[0].LagSeconds, stats.Unfinished[0].AgeSeconds), 1.0)
	stats.Partitions[0].LagSeconds, stats.Unfinished[0].AgeSeconds = 0, 0
	text, err := json.Marshal(stats)
	require.NoError(t, err)
	assert.JSONEq(t, fmt.Sprintf(`{"group": %[2]q, "paused": false,
		"workers": [{"id": 0, "state": "consuming", "generation": 1, "running": 1, "window_used": 4, "window": 4, "buffered_bytes": 0,
			"oldest": {"offsets": [{"topic": %[1]q, "partition": 0, "first": 20, "last": 29}], "messages": 10, "age_seconds": 0, "attempts": 1}}],
		"partitions": [{"topic": %[1]q, "partition": 0, "worker": 0, "committed": 20, "log_end": 100, "lag": 80, "pending": 50, "lag_seconds": 0, "dispatched": 60}],
		"unfinished": [{"topic": %[1]q, "partition": 0, "first": 20, "last": 29, "messages": 10, "age_seconds": 0}],
		"totals": {"messages": 50, "batches": 5, "failed": 0, "retries": 0, "panics": 0, "dead_letters": 0, "commits": 0, "rebalances": 1}}`, w.cfg.Topic, w.cfg.Group), string(text))

	release()
	w.logged("the stalled batch has ended")
	w.until("all is clear", func() bool {
		s := m.Stats()
		return m.Healthy() == nil && s.Partitions[0].Lag == 0 && s.Workers[0] == kqbatch.WorkerStats{State: "consuming", Generation: 1, Window: 4}
	})
	m.stop()
	assert.ErrorIs(t, m.Healthy(), kqbatch.ErrNotJoined)
}

func TestHealthyNamesWhatKeepsFailing(t *testing.T) {
	t.Parallel()
	for cause, tc := range map[string]struct {
		key   kmsg.Key
		fault tap.Fault
	}{
		"cannot fetch":  {kmsg.Fetch, tap.Fault{Cut: true}},
		"cannot commit": {kmsg.OffsetCommit, tap.Fault{Refuse: kerr.GroupAuthorizationFailed.Code}},
	} {
		t.Run(cause, func(t *testing.T) {
			w := newWorld(t, 1)
			m := w.start(succeed)
			m.owns(1)
			m.On(tc.key, tc.fault)
			w.produce(0, 10)
			err := w.unhealthy(m, cause)
			assert.NotErrorIs(t, err, kqbatch.ErrNotJoined)
			assert.NotErrorIs(t, err, kqbatch.ErrStalled)
			stats := m.Stats()
			assert.NotEmpty(t, stats.Workers[0].LastError+stats.Partitions[0].LastError)
			m.Inject(nil)
			m.owns(1)
			w.caughtUp()
		})
	}
}

func TestLagStaysTrueWhileTheBufferIsFull(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.BufferBytes = 1000
	f, _ := holding(20)
	m := w.start(f)
	for range 6 {
		w.produce(0, 200)
	}
	w.commitReaches(20)
	w.until("Stats has the lag", func() bool { p := m.Stats().Partitions; return len(p) == 1 && p[0].Lag == 1180 })
	if !rig.Real() {
		return
	}
	tool, err := rig.Tool("consumer.group.ConsumerGroupCommand", "--bootstrap-server", w.Addrs[0], "--describe", "--group", w.cfg.Group)
	require.NoError(t, err)
	out, err := tool.Output()
	require.NoError(t, err)
	p := m.Stats().Partitions[0]
	assert.Regexp(t, regexp.MustCompile(fmt.Sprintf(`%s +0 +%d +%d +%d `, p.Topic, p.Committed, p.LogEnd, p.Lag)), string(out))
}

func TestHooksSeeEachEventAndTheirPanicsHarmNothing(t *testing.T) {
	w := newWorld(t, 1)
	w.classic() // whose first generation is 1
	w.cfg.MaxRetry, w.cfg.Name = 1, "billing"
	w.produce(0, 10)
	var (
		events list[string]
		ends   list[kqbatch.BatchEnd]
		calls  atomic.Int32
		m      *member
	)
	m = w.consumer(func(ctx context.Context, msgs batch) error {
		assert.Equal(t, "span", ctx.Value(contextKey{}))
		assert.NoError(t, ctx.Err())
		assert.EqualValues(t, 9, msgs[9].Offset)
		if calls.Add(1) == 1 {
			return errSink
		}
		return nil
	}, kqbatch.WithHooks(kqbatch.Hooks{
		OnBatchStart: func(context.Context, kqbatch.BatchStart) context.Context { panic("hook") },
		OnBatchEnd:   func(context.Context, kqbatch.BatchEnd) { panic("hook") },
		OnCommit:     func(kqbatch.CommitEvent) { panic("hook") },
		OnAssigned:   func(kqbatch.AssignmentEvent) { panic("hook") },
		OnRevoked:    func(kqbatch.AssignmentEvent) { panic("hook") },
	}), kqbatch.WithHooks(kqbatch.Hooks{
		OnBatchStart: func(_ context.Context, e kqbatch.BatchStart) context.Context {
			events.add(fmt.Sprint("start ", len(e.Messages), " running ", m.Stats().Workers[0].Running))
			clear(e.Messages)
			ctx, cancel := context.WithCancel(context.WithValue(context.Background(), contextKey{}, "span"))
			cancel()
			return ctx
		},
		OnBatchEnd: func(ctx context.Context, e kqbatch.BatchEnd) {
			events.add(fmt.Sprint("end ", ctx.Value(contextKey{})))
			e.Duration = 0
			ends.add(e)
		},
		OnCommit:   func(e kqbatch.CommitEvent) { events.add(fmt.Sprint("commit ", e.Offsets[0].Offset, e.Err)) },
		OnAssigned: func(e kqbatch.AssignmentEvent) { events.add(fmt.Sprint("assigned ", len(e.Partitions), m.Healthy())) },
		OnRevoked:  func(e kqbatch.AssignmentEvent) { events.add(fmt.Sprint("revoked ", e.Lost)) },
	}))
	require.NoError(t, m.Start(t.Context()))
	w.caughtUp()
	m.stop()
	assert.Equal(t, []string{"assigned 1 <nil>", "start 10 running 1", "end span", "commit 10 <nil>", "revoked false"}, events.all())
	assert.Equal(t, []kqbatch.BatchEnd{{
		Origin:  kqbatch.Origin{Name: "billing", Group: w.cfg.Group, Generation: 1},
		Offsets: []kqbatch.OffsetRange{{Topic: w.cfg.Topic, Last: 9}}, Messages: 10, Attempts: 2, Err: errSink,
	}}, ends.all())
	assert.Equal(t, kqbatch.Totals{Messages: 10, Batches: 1, Retries: 1, Panics: 5, Commits: 1, Rebalances: 1}, m.Stats().Totals)
}

func TestPauseKeepsMembershipAndCommitsWhatRuns(t *testing.T) {
	w := newWorld(t, 1)
	w.rules.Graceful = true
	w.produce(0, 10)
	var calls atomic.Int32
	hold, release := holding(0)
	m := w.start(func(ctx context.Context, msgs batch) error { calls.Add(1); return hold(ctx, msgs) })
	w.until("a batch runs", func() bool { return calls.Load() == 1 })
	m.Pause()
	m.Pause()
	w.produce(0, 50)
	release()
	w.commitStays(10)
	assert.Equal(t, "paused", m.Stats().Workers[0].State)
	require.NoError(t, m.Healthy())
	m.Resume()
	w.caughtUp()
	assert.EqualValues(t, 1, m.Stats().Totals.Rebalances)

	m.Pause()
	w.produce(0, 50)
	w.until("it has buffered", func() bool { return m.Stats().Workers[0].BufferedBytes > 0 })
	m.stop()
	assert.EqualValues(t, 60, w.committed())
	w.start(succeed)
	w.caughtUp()
}

func TestAStaticMembersRestartCausesNoRebalance(t *testing.T) {
	w := newWorld(t, 4)
	if w.cfg.Rebalance == kqbatch.Cooperative && !rig.Real() { // kfake rebalances when a subscription differs
		w.cfg.Rebalance = kqbatch.Eager
	}
	w.cfg.Workers, w.cfg.SessionTimeout, w.rules.Graceful = 2, 20*time.Second, true
	members := map[string]*member{}
	for _, w.cfg.InstanceID = range []string{"pod-a", "pod-b"} {
		members[w.cfg.InstanceID] = w.start(succeed)
	}
	var generation int32
	w.until("each worker has a partition", func() bool {
		a, b := members["pod-a"].Stats(), members["pod-b"].Stats()
		generation = a.Workers[0].Generation
		return len(a.Partitions) == 2 && len(b.Partitions) == 2 && a.Partitions[0].Worker != a.Partitions[1].Worker && b.Partitions[0].Worker != b.Partitions[1].Worker
	})
	stopLoad := w.load(4)
	for _, w.cfg.InstanceID = range []string{"pod-a", "pod-b"} {
		old := members[w.cfg.InstanceID]
		old.stop()
		assert.Zero(t, old.Count(kmsg.LeaveGroup))
		members[w.cfg.InstanceID] = w.start(succeed)
		members[w.cfg.InstanceID].owns(2)
	}
	stopLoad()
	w.caughtUp()
	for _, m := range members {
		assert.Equal(t, generation, m.Stats().Workers[0].Generation)
	}
}

func TestAFencedDuplicateStopsWithAClearError(t *testing.T) {
	w := newWorld(t, 1)
	w.classic()
	w.cfg.InstanceID = "pod"
	first, result := w.consumer(succeed), make(chan error)
	go func() { result <- first.Run(t.Context()) }()
	first.owns(1)
	second := w.start(succeed)
	err := <-result
	require.ErrorIs(t, err, kafka.FencedInstanceID)
	assert.ErrorContains(t, err, `instance "pod-0"; give each process its own InstanceID`)
	assert.ErrorIs(t, first.Healthy(), kafka.FencedInstanceID)
	second.owns(1)
}
