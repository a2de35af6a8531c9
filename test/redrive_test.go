package test

import (
	"context"
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqtest"
	"github.com/kqbatch/kqbatch/test/rig"
)

func TestRedriveShowsDeadLettersAsTheyWere(t *testing.T) {
	w := newWorld(t, 2)
	w.cfg.StopAtEnd = true
	records := w.records(1, 3)
	for _, r := range records {
		r.Key, r.Timestamp, r.Headers = []byte("k"), time.Now().Add(-time.Hour), []kgo.RecordHeader{{Key: "trace", Value: []byte("x")}}
	}
	w.Produce(records...)
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.Addrs})
	// pass runs a topic to its end, and returns what was shown and the topic of what failed.
	pass := func(topic string, wrap func(kqbatch.BatchProcessor) kqbatch.BatchProcessor, fails func(kafka.Message) bool) (shown batch, dead string) {
		cfg := w.cfg
		cfg.Topic, cfg.Processors, dead = topic, 1, w.Topic(1)
		if topic != w.cfg.Topic {
			cfg.Group = rig.Name()
		}
		m := &member{t: t, Consumer: kqbatch.New(k, cfg, wrap(kqbatch.ProcessorFunc(func(_ context.Context, msgs batch) error {
			var failed kqbatch.BatchError
			for _, m := range msgs {
				m.HighWaterMark = 0
				if fails(m) {
					failed.Add(m, kqbatch.Permanent(errSink))
				}
				shown = append(shown, m)
			}
			clear(msgs)
			return failed.Err()
		})), append(w.options(), kqbatch.WithDeadLetterTopic(dead))...)}
		require.NoError(t, m.run())
		return shown, dead
	}
	originals, first := pass(w.cfg.Topic, func(p kqbatch.BatchProcessor) kqbatch.BatchProcessor { return p }, func(kafka.Message) bool { return true })
	require.Len(t, originals, 3)

	redrive := func(p kqbatch.BatchProcessor) kqbatch.BatchProcessor { return kqbatch.Redrive(p, w.cfg.Group) }
	letters := w.Read(first)
	twice := &kgo.Record{Topic: first, Key: letters[1].Key, Value: letters[1].Value, Headers: letters[1].Headers}
	released := &kgo.Record{Topic: first, Key: letters[0].Key, Value: letters[0].Value, Headers: letters[0].Headers[:7]} // which has no time
	w.Produce(twice, &kgo.Record{Topic: first, Value: []byte("a stray")}, released)
	shown, second := pass(first, redrive, func(m kafka.Message) bool { return m.Offset == 1 })
	untimed := originals[0]
	untimed.Time = released.Timestamp.Truncate(time.Millisecond).UTC()
	assert.Equal(t, append(originals[:3:3], originals[1], untimed), shown)

	again := w.Read(second)
	require.Len(t, again, 3)
	assert.Contains(t, string(again[1].Headers[4].Value), "the record is no dead letter: it has no header kqbatch-dlq-version")
	shown, _ = pass(second, redrive, func(kafka.Message) bool { return false })
	assert.Equal(t, batch{originals[1], originals[1]}, shown)
}

func TestUnderRedriveSourceOfGivesTheFirstPlace(t *testing.T) {
	w := newWorld(t, 1)
	w.produce(0, 2)
	dead := w.Topic(1)
	var before list[kqbatch.Source]
	w.start(func(ctx context.Context, msgs batch) error {
		source, _ := kqbatch.SourceOf(ctx, msgs[1])
		before.add(source)
		w.settle(msgs[0])
		return naming(msgs, errPoison, 1)
	}, kqbatch.WithDeadLetterTopic(dead), w.handler(new(list[kqbatch.Failure])))
	w.caughtUp()
	stored := w.Read(dead)[0]
	w.Produce(&kgo.Record{Topic: dead, Headers: stored.Headers[:7]}) // as earlier releases wrote it

	var after list[kqbatch.Source]
	job := kqbatch.Config{Topic: dead, Group: rig.Name(), Offset: "first", StopAtEnd: true, Workers: 1, Processors: 1}
	redrive := kqbatch.Redrive(kqbatch.ProcessorFunc(func(ctx context.Context, msgs batch) error {
		source, _ := kqbatch.SourceOf(ctx, kafka.Message{Topic: msgs[0].Topic, Offset: msgs[0].Offset})
		after.add(source)
		return nil
	}))
	m := &member{t: t, Consumer: kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.Addrs}), job, redrive, w.options()...)}
	require.NoError(t, m.run())
	require.Equal(t, 2, after.len())

	want := before.all()[0]
	want.Group, want.FailedIn = job.Group, w.cfg.Group
	for i, got := range after.all() {
		assert.Equal(t, fmt.Sprint(dead, i), fmt.Sprint(got.Letter.Topic, got.Letter.Offset))
		got.Letter = nil
		assert.Equal(t, want, got)
		want.TopicID, want.LeaderEpoch, want.FailedIn = [16]byte{}, -1, ""
	}
}

// letterOf returns a dead letter of orders/partition, offset 5.
func letterOf(group string, partition int, value string) kafka.Message {
	m := kafka.Message{Value: []byte(value)}
	for _, h := range [][2]string{{"version", "1"}, {"topic", "orders"}, {"partition", fmt.Sprint(partition)}, {"offset", "5"}, {"group", group}} {
		if h[1] != "" {
			m.Headers = append(m.Headers, kafka.Header{Key: "kqbatch-dlq-" + h[0], Value: []byte(h[1])})
		}
	}
	return m
}

func TestRedriveTellsLettersApart(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		ordering kqbatch.Ordering
		groups   []string
		letters  batch
		written  []int
		failed   int
		fatal    string
	}{
		"one place":           {letters: batch{letterOf("a", 0, "1"), letterOf("a", 0, "bad"), letterOf("a", 0, "3")}, written: []int{1, 3}, failed: 1},
		"behind a bad one":    {ordering: kqbatch.ByPartition, letters: batch{letterOf("a", 0, "bad"), letterOf("a", 1, "2"), {}, letterOf("a", 2, "4")}, written: []int{2, 4}, failed: 2},
		"one group is chosen": {groups: []string{" b "}, letters: batch{letterOf("a", 0, "1"), letterOf("b", 0, "2"), letterOf("", 1, "3")}, written: []int{2, 3}},
		"none is chosen":      {letters: batch{letterOf("a", 0, "1"), letterOf("b", 1, "2")}, fatal: `the groups "a" and "b"`},
	} {
		t.Run(name, func(t *testing.T) {
			var written []int
			write := kqbatch.Decode(json.Unmarshal, func(_ context.Context, values []kqbatch.Decoded[int]) error {
				for _, v := range values {
					written = append(written, v.Value)
				}
				return nil
			})
			var logs logbook
			result := kqtest.Run(t, kqbatch.Config{Processors: 1, Ordering: tc.ordering}, kqbatch.Redrive(write, tc.groups...), tc.letters, kqbatch.WithLogger(logs.logger()))
			assert.Equal(t, len(tc.groups), logs.count("failed_in=a"))
			assert.Equal(t, tc.written, written)
			assert.Len(t, result.Failed, tc.failed)
			if tc.fatal != "" {
				assert.ErrorContains(t, result.Err, tc.fatal)
			}
		})
	}
}
