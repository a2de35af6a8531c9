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
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
)

var errPoison = kqbatch.Permanent(errors.New("a bad row"))

func naming(msgs batch, err error, offsets ...int64) *kqbatch.BatchError {
	var failures kqbatch.BatchError
	for _, m := range msgs {
		if slices.Contains(offsets, m.Offset) {
			failures.Add(m, err)
		}
	}
	return &failures
}

// A bulkError is a sink's own error, which names messages only if it knows them.
type bulkError struct{ items *kqbatch.BatchError }

func (e *bulkError) Error() string { return "the bulk request failed" }
func (e *bulkError) Unwrap() error { return e.items }

// Each case is one batch, with the keys "ababa-", whose first call answers as given.
func TestWhatRunsAgainAfterEachAnswer(t *testing.T) {
	t.Parallel()
	all := []int64{0, 1, 2, 3, 4, 5}
	for name, tc := range map[string]struct {
		ordering     kqbatch.Ordering
		answer       func(batch) error
		again, given []int64
	}{
		"a nil BatchError":    {0, func(batch) error { return (*kqbatch.BatchError)(nil) }, nil, nil},
		"an empty one":        {0, func(batch) error { return &kqbatch.BatchError{} }, nil, nil},
		"a wrapped empty one": {0, func(batch) error { return fmt.Errorf("flush failed: %w", &kqbatch.BatchError{}) }, all, nil},
		"a wrapped nil one":   {0, func(batch) error { return &bulkError{} }, all, nil},
		"nil ones, joined":    {0, func(b batch) error { return errors.Join((*kqbatch.BatchError)(nil), naming(b, errSink, 1)) }, []int64{1}, nil},
		"named messages":      {0, func(b batch) error { slices.Reverse(b); return fmt.Errorf("bulk: %w", naming(b, errSink, 1, 4)) }, []int64{1, 4}, nil},
		"a permanent one":     {0, func(b batch) error { return errors.Join(naming(b, errPoison, 1), naming(b, errSink, 2)) }, []int64{2}, []int64{1}},
		"all named for good":  {0, func(b batch) error { return kqbatch.Permanent(naming(b, errSink, 1, 2)) }, nil, []int64{1, 2}},
		"a permanent batch":   {0, func(batch) error { return errPoison }, all, nil}, // in halves
		"not to be bisected":  {0, func(batch) error { return errPoison }, nil, all},
		"another error too":   {0, func(b batch) error { return errors.Join(naming(b, errPoison, 1), errSink) }, all, nil},
		"a stranger":          {0, func(batch) error { return naming(batch{{Offset: 1}}, errPoison, 1) }, all, nil},
		"ByKey":               {kqbatch.ByKey, func(b batch) error { return naming(b, errSink, 2) }, []int64{2, 4}, nil},
		"ByKey, for good":     {kqbatch.ByKey, func(b batch) error { return naming(b, errPoison, 0) }, []int64{2, 4}, []int64{0}},
		"ByKey, in turn":      {kqbatch.ByKey, func(b batch) error { return naming(b, errPoison, 0, 4) }, []int64{2, 4}, []int64{0}},
		"ByPartition":         {kqbatch.ByPartition, func(b batch) error { return naming(b, errSink, 3) }, []int64{3, 4, 5}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 1)
			w.cfg.Ordering, w.cfg.MaxRetry, w.cfg.ChunkSize, w.rules.Graceful = tc.ordering, 1, 6, true
			w.keyed("ababa-")
			var (
				calls  list[[]int64]
				failed list[kqbatch.Failure]
			)
			var bisect kqbatch.Option
			if name == "not to be bisected" {
				bisect = kqbatch.WithBisect(0)
			}
			w.start(func(_ context.Context, msgs batch) error {
				if calls.add(offsets(msgs)) > 1 {
					return nil
				}
				w.settle(slices.DeleteFunc(slices.Clone(msgs), func(m kafka.Message) bool {
					return slices.Contains(tc.again, m.Offset) || slices.Contains(tc.given, m.Offset)
				})...)
				return tc.answer(msgs)
			}, bisect, w.deadLetters(&failed), kqbatch.WithFlushInterval(time.Hour))
			w.caughtUp()
			assert.Equal(t, tc.again, slices.Concat(append([][]int64{nil}, calls.all()[1:]...)...))
			assert.Equal(t, tc.given, failedOffsets(&failed))
			assert.Equal(t, name == "a stranger", w.logs.count("which is not in the batch") == 1)
		})
	}
}

func TestAMessageThatWasNotAttemptedRunsAgainAtNoCost(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.ChunkSize = 3
	w.produce(0, 3)
	var (
		calls  list[[]int64]
		pauses atomic.Int32
		failed list[kqbatch.Failure]
	)
	w.start(func(_ context.Context, msgs batch) error {
		switch calls.add(offsets(msgs)) {
		case 1:
			w.settle(msgs[0])
			return kqbatch.Permanent(naming(msgs, kqbatch.ErrNotAttempted, 1, 2))
		case 2:
			return naming(msgs, kqbatch.ErrNotAttempted, 1, 2)
		}
		return errSink
	}, w.deadLetters(&failed), kqbatch.WithBackoff(func(int, error) time.Duration { pauses.Add(1); return 0 }))
	w.caughtUp()
	assert.Equal(t, [][]int64{{0, 1, 2}, {1, 2}, {1, 2}}, calls.all())
	assert.EqualValues(t, 1, pauses.Load(), "only after the call that did nothing")
	assert.Equal(t, 1, failed.all()[0].Attempts)
}

// poisoned fails any batch that has one of the offsets, and names none.
func poisoned(calls *atomic.Int32, err error, bad ...int64) process {
	return func(_ context.Context, msgs batch) error {
		if calls.Add(1); slices.ContainsFunc(msgs, func(m kafka.Message) bool { return slices.Contains(bad, m.Offset) }) {
			return err
		}
		return nil
	}
}

func TestBisectionIsolatesOneBadMessageIn200(t *testing.T) {
	t.Parallel()
	for _, bad := range []int64{0, 77, 199} {
		t.Run(fmt.Sprint(bad), func(t *testing.T) {
			w := newWorld(t, 1)
			w.cfg.ChunkSize, w.cfg.Ordering, w.rules.Graceful, w.rules.Fenced = 200, kqbatch.ByPartition, true, true
			w.produce(0, 200)
			var (
				calls  atomic.Int32
				failed list[kqbatch.Failure]
			)
			w.start(poisoned(&calls, errPoison, bad), w.deadLetters(&failed), kqbatch.WithBisect(1), kqbatch.WithFlushInterval(time.Hour))
			w.caughtUp()
			assert.Equal(t, []int64{bad}, failedOffsets(&failed))
			assert.LessOrEqual(t, calls.Load(), int32(17))
			t.Log(calls.Load(), "calls")
		})
	}
}

func TestABrokenSchemaStallsInsteadOfFillingTheDeadLetters(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.MaxRetry = kqbatch.RetryForever
	w.produce(0, 10)
	var (
		mended atomic.Bool
		calls  list[int]
		failed list[kqbatch.Failure]
	)
	w.start(func(_ context.Context, msgs batch) error {
		if calls.add(len(msgs)); !mended.Load() {
			return errPoison
		}
		return nil
	}, w.deadLetters(&failed), kqbatch.WithBisect(2), kqbatch.WithFlushInterval(time.Hour))
	w.until("the rest is retried whole", func() bool { return calls.len() > 12 })
	assert.Equal(t, 8, calls.all()[12])
	w.commitStays(2)
	mended.Store(true)
	w.caughtUp()
	assert.Equal(t, []int64{0, 1}, failedOffsets(&failed))
}

func TestAPermanentErrorJoinedWithAnOutageIsRetried(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.MaxRetry = kqbatch.RetryForever
	w.produce(0, 10)
	var (
		calls  atomic.Int32
		failed list[kqbatch.Failure]
	)
	recovered := poisoned(&calls, errors.Join(errPoison, errPoison), 3)
	w.start(func(ctx context.Context, msgs batch) error {
		if calls.Add(1) < 30 {
			return errors.Join(errPoison, errSink)
		}
		return recovered(ctx, msgs)
	}, w.deadLetters(&failed))
	w.caughtUp()
	assert.Equal(t, []int64{3}, failedOffsets(&failed))
}

func TestAnOrdinaryErrorIsNeverBisected(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.MaxRetry = 2
	w.produce(0, 10)
	var calls atomic.Int32
	w.start(poisoned(&calls, errSink, 3), w.deadLetters(new(list[kqbatch.Failure])), kqbatch.WithBisect(5))
	w.caughtUp()
	assert.EqualValues(t, 3, calls.Load())
}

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
	assert.Equal(t, []kgo.RecordHeader{
		{Key: "trace", Value: []byte("t")}, {Key: "nil"},
		{Key: "kqbatch-dlq-version", Value: []byte("1")},
		{Key: "kqbatch-dlq-topic", Value: []byte(w.cfg.Topic)},
		{Key: "kqbatch-dlq-partition", Value: []byte("1")},
		{Key: "kqbatch-dlq-offset", Value: []byte("0")},
		{Key: "kqbatch-dlq-error", Value: []byte("x" + strings.Repeat("é", 511))},
		{Key: "kqbatch-dlq-attempts", Value: []byte("1")},
		{Key: "kqbatch-dlq-time", Value: fmt.Append(nil, w.Read(w.cfg.Topic)[0].Timestamp.UnixMilli())},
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
		if w.cfg.Topic = next; round < 4 {
			w.expect(w.Read(next)...)
		}
	}
	headers := w.Read(w.cfg.Topic)[0].Headers
	require.Len(t, headers, 1+7+7)
	assert.Equal(t, []string{"round 0", "round 4"}, []string{string(headers[5].Value), string(headers[12].Value)})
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
