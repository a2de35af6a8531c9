package test

import (
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/tap"
)

func TestAPatternsTopicsComeAndGo(t *testing.T) {
	w, prefix := newWorld(t, 0), rig.Name()
	w.cfg.Topic, w.cfg.TopicPattern, w.cfg.Offset, w.cfg.Workers = "", prefix+`\..*|__.*`, "last", 2
	create := func(suffix string) string {
		require.NoError(t, rig.CreateTopic(t.Context(), w.Admin, prefix+suffix, 2))
		w.Produce(&kgo.Record{Topic: prefix + suffix, Partition: 1})
		return prefix + suffix
	}
	var seen list[string]
	m := &member{t: t, Consumer: kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.Addrs}), w.cfg, kqbatch.ProcessorFunc(func(_ context.Context, msgs batch) error {
		for _, m := range msgs {
			seen.add(m.Topic)
		}
		return nil
	}), append(w.options(), kqbatch.WithDeadLetterTopic(create(".dead")))...)}
	create("-other")
	require.NoError(t, m.Start(t.Context()))
	defer m.stop()
	m.owns(0)

	began := time.Now()
	first, second := create(".first"), create(".second")
	w.until("both are read from their beginning", func() bool { return slices.Contains(seen.all(), first) && slices.Contains(seen.all(), second) })
	assert.Less(t, time.Since(began), 10*time.Second)
	m.owns(4)

	noise := w.logs.count(slog.LevelError.String())
	_, err := w.Admin.DeleteTopic(t.Context(), first)
	require.NoError(t, err)
	w.until("it is dropped", func() bool {
		require.NoError(t, m.Healthy())
		partitions := m.Stats().Partitions
		return len(partitions) == 2 && partitions[0].Topic == second && partitions[1].Topic == second
	})
	assert.Equal(t, noise, w.logs.count(slog.LevelError.String()))
	assert.ElementsMatch(t, []string{first, second}, seen.all())
}

func TestAPatternThatMatchesNothingIsWarnedOf(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Topic, w.cfg.TopicPattern = "", w.cfg.Topic[:8]+"*"
	w.start(succeed)
	w.logged("no topic matches TopicPattern")
}

func TestAPatternsOldTopicsBeginAtOffset(t *testing.T) {
	w := newWorld(t, 1)
	topic := w.cfg.Topic
	w.Produce(w.records(0, 5)...)
	w.cfg.Topic, w.cfg.TopicPattern, w.cfg.Offset = "", topic, "last"
	m := w.start(succeed)
	m.owns(1)
	w.cfg.Topic = topic
	w.produce(0, 5)
	w.caughtUp()
}

func TestACoordinatorThatIsNotReadyYetIsNoError(t *testing.T) {
	w := newWorld(t, 1)
	w.produce(0, 1)
	m := w.consumer(succeed)
	var asked atomic.Int64
	m.Inject(func(key kmsg.Key) tap.Fault {
		if key != kmsg.FindCoordinator || asked.Add(1) > 3 {
			return tap.Fault{}
		}
		return tap.Fault{Answer: func(r kmsg.Response) {
			response := r.(*kmsg.FindCoordinatorResponse)
			response.ErrorCode = int16(kafka.GroupCoordinatorNotAvailable)
		}}
	})
	require.NoError(t, m.Start(t.Context()))
	w.caughtUp()
	assert.Zero(t, w.logs.count(slog.LevelError.String()))
}

func TestSourceOfNamesTheLogAndItsCommit(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Ordering, w.cfg.CommitWindow = kqbatch.ByPartition, 1
	w.produce(0, 20)
	var sources list[kqbatch.Source]
	w.start(func(ctx context.Context, msgs batch) error {
		source, _ := kqbatch.SourceOf(ctx, msgs[3])
		sources.add(source)
		_, beyond := kqbatch.SourceOf(ctx, kafka.Message{Topic: w.cfg.Topic, Offset: 20})
		_, elsewhere := kqbatch.SourceOf(t.Context(), msgs[3])
		assert.False(t, beyond || elsewhere)
		return nil
	})
	w.caughtUp()
	topics, err := w.Admin.ListTopics(t.Context(), w.cfg.Topic)
	require.NoError(t, err)
	assert.Equal(t, kqbatch.Source{
		Group: w.cfg.Group, Topic: w.cfg.Topic, TopicID: topics[w.cfg.Topic].ID, Offset: 13, Committed: 10,
		LeaderEpoch: w.Read(w.cfg.Topic)[13].LeaderEpoch, Ordering: kqbatch.ByPartition,
	}, sources.all()[1])
}
