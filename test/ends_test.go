package test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
)

func TestStopAtEnd(t *testing.T) {
	transact := func(w *world, partition int) { // it leaves the transaction open in partition 1
		txn, records := w.NewClient(kgo.TransactionalID(rig.Name())), w.records(partition, 5)
		require.NoError(w.t, txn.BeginTransaction())
		require.NoError(w.t, txn.ProduceSync(w.t.Context(), records...).FirstErr())
		if partition == 0 {
			require.NoError(w.t, txn.EndTransaction(w.t.Context(), kgo.TryCommit))
			w.expect(records...)
			w.until("the marker is written", func() bool { return w.Ends(w.cfg.Topic)[0] == 6 })
		}
	}
	for name, prepare := range map[string]func(*world){
		"an empty topic":               func(*world) {},
		"a trailing marker":            func(w *world) { transact(w, 0) },
		"an open transaction":          func(w *world) { w.produce(1, 25); transact(w, 1) },
		"more workers than partitions": func(w *world) { w.cfg.Workers = 5; w.produce(0, 300); w.produce(1, 300) },
		"default mode":                 func(w *world) { w.cfg.OrderedCommit = false; w.produce(0, 300) },
		"a producer that goes on":      func(w *world) { w.produce(0, 300); w.load(2) },
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 2)
			w.cfg.StopAtEnd = true
			prepare(w)
			ends := w.Ends(w.cfg.Topic)
			if name == "an open transaction" {
				ends[1] = 25
			}
			m := w.consumer(func(context.Context, batch) error { time.Sleep(30 * time.Millisecond); return nil })
			require.NoError(t, m.run())
			commits := w.Committed(w.cfg.Group, w.cfg.Topic)
			require.Len(t, commits, 2)
			for p, end := range ends {
				assert.GreaterOrEqual(t, commits[p], end)
			}
		})
	}
}

func TestStopAtEndReadsWhatWasThereAndNoMore(t *testing.T) {
	w := newWorld(t, 2)
	w.cfg.Offset, w.cfg.StopAtEnd = kqbatch.DefaultConfig().Offset, true
	w.cfg.OrderedCommit, w.cfg.CommitInterval, w.cfg.Processors = false, time.Hour, 1
	w.cfg.CommitWindow = 100
	w.produce(0, 95)
	m := w.consumer(func(context.Context, batch) error {
		w.Produce(append(w.records(0, 50), w.records(1, 50)...)...) // which the checker does not expect
		return nil
	}, kqbatch.WithFlushInterval(time.Hour))
	require.NoError(t, m.run())
	assert.Equal(t, map[int32]int64{0: 95, 1: 0}, w.Committed(w.cfg.Group, w.cfg.Topic))
}

func TestStopAtEndFailsUnlessItGetsThere(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.StopAtEnd = true
	w.produce(0, 5000)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	err := w.consumer(func(context.Context, batch) error { cancel(); return nil }).Run(ctx)
	require.ErrorIs(t, err, context.Canceled)
	require.ErrorContains(t, err, "before its group reached the ends")

	w.cfg.Topic, w.cfg.TopicPattern = "", rig.Name()
	require.ErrorContains(t, w.consumer(succeed).run(), "no topic matches TopicPattern")
}

func TestStopAtEndSaysWhyItCannotBegin(t *testing.T) {
	w := newWorld(t, 0)
	w.cfg.StopAtEnd = true
	m := w.start(succeed)
	w.until("Healthy names the topic", func() bool { return strings.Contains(fmt.Sprint(m.Healthy()), w.cfg.Topic) })
	w.logged("a topic does not exist")
	require.ErrorContains(t, m.stopWithin(rig.Patience), w.cfg.Topic)
}

func TestStopAtEndWaitsForTheOtherMembersOfItsGroup(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Rebalance = kqbatch.Cooperative
	w.produce(0, 30)
	hold, release := holding(25)
	w.start(hold)
	w.commitReaches(20)
	w.cfg.StopAtEnd = true
	time.AfterFunc(2*time.Second, release)
	require.NoError(t, w.consumer(succeed).run())
	assert.EqualValues(t, 30, w.committed())
}

func TestStopAtEndWaitsForWhatASeekHasTakenBack(t *testing.T) {
	w := newWorld(t, 2)
	w.cfg.StopAtEnd, w.rules.Rewound = true, true
	w.produce(0, 10)
	w.produce(1, 10)
	m := w.consumer(succeed)
	m.PauseTopic(w.cfg.Topic, 1)
	require.NoError(t, m.Start(context.Background()))
	w.commitStays(10)
	m.PauseTopic(w.cfg.Topic, 0)
	require.NoError(t, w.seek(m, 0))
	m.ResumeTopic(w.cfg.Topic, 1)
	w.settled(20)
	w.holds("it runs on", time.Second, func() bool { return m.Stats().Workers[0].State == "consuming" })
}

func TestStopAtEndDoesNotWaitForADeletedTopicOfItsPattern(t *testing.T) {
	w := newWorld(t, 1)
	w.produce(0, 10)
	kept, deleted := w.cfg.Topic, w.Topic(1)
	w.Produce(&kgo.Record{Topic: deleted})
	w.cfg.TopicPattern, w.cfg.StopAtEnd = deleted, true
	m := w.consumer(succeed)
	m.PauseTopic(deleted)
	go func() {
		m.owns(2)
		time.Sleep(time.Second)
		_, err := w.Admin.DeleteTopic(t.Context(), deleted)
		assert.NoError(t, err)
	}()
	require.NoError(t, m.run())
	assert.EqualValues(t, 10, w.Committed(w.cfg.Group, kept)[0])
}
