package test

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/tap"
)

func TestADeadLetterFunctionGatesTheCommitAndTheHandler(t *testing.T) {
	w := newWorld(t, 1)
	w.produce(0, 10)
	var (
		attempts atomic.Int32
		up       atomic.Bool
		handled  list[kqbatch.Failure]
	)
	w.start(fail, w.handler(&handled), kqbatch.WithDeadLetter(func(_ context.Context, failures []kqbatch.Failure) error {
		assert.EqualValues(t, 9, failures[9].Message.Offset)
		clear(failures)
		switch {
		case attempts.Add(1) == 1:
			panic("in the store")
		case !up.Load():
			return kqbatch.Permanent(errSink)
		}
		return nil
	}))
	w.until("it is retried", func() bool { return attempts.Load() > 3 })
	w.commitStays(0)
	assert.Zero(t, handled.len())
	up.Store(true)
	w.caughtUp()
	assert.Equal(t, 10, handled.len())
}

// condemn starts a consumer that fails every message for good. Each counts as settled once topic has it.
func (w *world) condemn(err error, topic string) *member {
	refuse := func(context.Context, batch) error { return kqbatch.Permanent(err) }
	return w.start(refuse, kqbatch.WithBisect(0), kqbatch.WithDeadLetterTopic(topic), w.handler(new(list[kqbatch.Failure])))
}

func TestDeadLetterRecordsHaveFormatVersion1(t *testing.T) {
	w := newWorld(t, 2)
	topic := w.Topic(1)
	w.send(&kgo.Record{Topic: w.cfg.Topic, Partition: 1, Key: []byte{}, Headers: []kgo.RecordHeader{{Key: "trace", Value: []byte("t")}, {Key: "nil"}}})
	w.condemn(errors.New("x"+strings.Repeat("é", 600)), " "+topic)
	w.caughtUp()
	records := w.Read(topic)
	require.Len(t, records, 1)
	assert.Equal(t, []byte{}, records[0].Key)
	assert.Nil(t, records[0].Value)
	original := w.Read(w.cfg.Topic)[0]
	topics, err := w.Admin.ListTopics(t.Context(), w.cfg.Topic)
	require.NoError(t, err)
	id := topics[w.cfg.Topic].ID
	assert.Equal(t, []kgo.RecordHeader{
		{Key: "trace", Value: []byte("t")}, {Key: "nil"},
		{Key: "kqbatch-dlq-version", Value: []byte("1")},
		{Key: "kqbatch-dlq-topic", Value: []byte(w.cfg.Topic)},
		{Key: "kqbatch-dlq-partition", Value: []byte("1")},
		{Key: "kqbatch-dlq-offset", Value: []byte("0")},
		{Key: "kqbatch-dlq-error", Value: []byte("x" + strings.Repeat("é", 511))},
		{Key: "kqbatch-dlq-attempts", Value: []byte("1")},
		{Key: "kqbatch-dlq-time", Value: fmt.Append(nil, original.Timestamp.UnixMilli())},
		{Key: "kqbatch-dlq-group", Value: []byte(w.cfg.Group)},
		{Key: "kqbatch-dlq-topic-id", Value: base64.RawURLEncoding.AppendEncode(nil, id[:])},
		{Key: "kqbatch-dlq-leader-epoch", Value: fmt.Append(nil, original.LeaderEpoch)},
	}, records[0].Headers)
}

func TestAnOversizedDeadLetterHoldsTheCommitUntilTheTopicTakesIt(t *testing.T) {
	w := newWorld(t, 1)
	topic := w.Topic(1, "max.message.bytes=1000")
	records := w.records(0, 10)
	records[4].Value = noise(5000)
	w.send(records...)
	m := w.condemn(errSink, topic)
	w.logged("over the topic's max.message.bytes")
	w.commitStays(4)
	limit := "100000"
	_, err := w.Admin.AlterTopicConfigs(t.Context(), []kadm.AlterConfig{{Name: "max.message.bytes", Value: &limit}}, topic)
	require.NoError(t, err)
	w.caughtUp()
	assert.Len(t, w.Read(topic), 10, "the others are stored once")
	assert.EqualValues(t, 10, m.Stats().Totals.DeadLetters)
}

func TestADeadLetterThatFitsOnlyCompressedIsStored(t *testing.T) {
	w := newWorld(t, 1)
	topic := w.Topic(1)
	records := w.records(0, 2)
	records[0].Value = make([]byte, 2<<20)
	require.NoError(t, w.NewClient(kgo.ProducerBatchCompression(kgo.GzipCompression()), kgo.ProducerBatchMaxBytes(4<<20)).ProduceSync(t.Context(), records...).FirstErr())
	w.expect(records...)
	w.condemn(errSink, topic)
	w.caughtUp()
	stored := w.Read(topic)
	require.Len(t, stored, 2)
	assert.Len(t, stored[0].Value, 2<<20)
	assert.Equal(t, []uint8{1, 0}, []uint8{stored[0].Attrs.CompressionType(), stored[1].Attrs.CompressionType()})
}

func TestADeadLetterThatFailsAgainKeepsItsFirstAndNewestHeaders(t *testing.T) {
	w := newWorld(t, 1)
	w.send(&kgo.Record{Topic: w.cfg.Topic, Headers: []kgo.RecordHeader{{Key: "trace"}}})
	for round := range 5 {
		next := w.Topic(1)
		m := w.condemn(fmt.Errorf("round %d", round), next)
		w.caughtUp()
		m.stop()
		w.cfg.Topic = next
		if round < 4 {
			w.expect(w.Read(next)...)
		}
	}
	headers := w.Read(w.cfg.Topic)[0].Headers
	require.Len(t, headers, 1+10+10)
	assert.Equal(t, []string{"round 0", "round 4"}, []string{string(headers[5].Value), string(headers[15].Value)})
}

func TestAnOutageOfTheSinkAndTheDeadLetterTopicLosesNothing(t *testing.T) {
	w := newWorld(t, 1)
	outage := 2 * time.Second
	if rig.Real() {
		outage = 30 * time.Second
	}
	w.cfg.MaxRetry = 2
	w.produce(0, 500)
	var (
		up      atomic.Bool
		written list[int64]
		topic   = rig.Name()
	)
	w.start(func(_ context.Context, msgs batch) error {
		if !up.Load() {
			return errSink
		}
		written.add(offsets(msgs)...)
		return nil
	}, kqbatch.WithDeadLetterTopic(topic), w.handler(new(list[kqbatch.Failure])))
	w.commitReaches(0)
	w.holds("nothing is committed", outage, func() bool { return w.committed() == 0 })
	up.Store(true)
	require.NoError(t, rig.CreateTopic(t.Context(), w.Admin, topic, 1))
	w.caughtUp()

	var want, got []string
	for offset := range 500 {
		want = append(want, fmt.Sprint(offset))
	}
	for _, offset := range written.all() {
		got = append(got, fmt.Sprint(offset))
	}
	for _, r := range w.Read(topic) {
		got = append(got, string(r.Headers[3].Value))
	}
	assert.ElementsMatch(t, want, got)
	assert.Equal(t, 420, written.len(), "only the 8 batches that were running are dead letters")
}

func TestACompactedDeadLetterTopicHoldsTheCommit(t *testing.T) {
	w := newWorld(t, 1)
	topic := w.Topic(1, "cleanup.policy=compact,delete")
	w.keyed("aaaaa")
	m := w.condemn(errSink, topic)
	w.until("Stats has the cause", func() bool {
		held := m.Stats().Held
		return len(held) > 0 && held[0].Reason == "dead_letters" && strings.Contains(held[0].LastError, "cleanup.policy=compact")
	})
	assert.Zero(t, w.committed())
	assert.Zero(t, w.Ends(topic)[0])
	_, err := w.Admin.AlterTopicConfigs(t.Context(), []kadm.AlterConfig{{Name: "cleanup.policy", Value: new("delete")}}, topic)
	require.NoError(t, err)
	w.caughtUp()
}

func TestADeadLetterTopicWhosePolicyMayNotBeReadIsUsed(t *testing.T) {
	w := newWorld(t, 1)
	topic := w.Topic(1)
	m := w.condemn(errSink, topic)
	m.owns(1)
	m.On(kmsg.DescribeConfigs, tap.Fault{Answer: func(r kmsg.Response) {
		r.(*kmsg.DescribeConfigsResponse).Resources = []kmsg.DescribeConfigsResponseResource{{ErrorCode: int16(kafka.TopicAuthorizationFailed)}}
	}})
	w.produce(0, 1)
	w.caughtUp()
	assert.Len(t, w.Read(topic), 1)
}

func TestDeadLettersThatGoRoundTwoPatternsAreHeldAndNamed(t *testing.T) {
	w, prefix := newWorld(t, 0), rig.Name()
	for _, suffix := range []string{".in", ".a", ".b"} {
		require.NoError(t, rig.CreateTopic(t.Context(), w.Admin, prefix+suffix, 1))
	}
	w.Produce(&kgo.Record{Topic: prefix + ".in"})
	w.cfg.Topic, w.cfg.TopicPattern = "", prefix+`\..*`
	for _, dead := range []string{".a", ".b"} {
		w.cfg.Group, w.cfg.DeadLetterTopic = rig.Name(), prefix+dead
		w.plain(kqbatch.KafkaConfig{Brokers: w.Addrs}, fail)
	}
	w.logged("dead letters go round in a loop")
	assert.Regexp(t, `loop: topic \\"`+prefix+`\.[ab]`, w.logs.String())
	w.holds("the loop has ended", 500*time.Millisecond, func() bool { return w.Ends(prefix + ".a")[0] <= 2 })
}
