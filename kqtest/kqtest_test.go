package kqtest

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch"
)

var errSink = errors.New("the sink is down")

func values(texts ...string) (msgs []kafka.Message) {
	for _, text := range texts {
		msgs = append(msgs, kafka.Message{Value: []byte(text)})
	}
	return msgs
}

func failed(result Result) (offsets []int64) {
	for _, f := range result.Failed {
		offsets = append(offsets, f.Message.Offset)
	}
	return offsets
}

func answering(err func() error) kqbatch.ProcessorFunc {
	return func(context.Context, []kafka.Message) error { return err() }
}

func TestMessagesComeAsTheyWereGivenWithWhatIsMissing(t *testing.T) {
	at := time.UnixMilli(1e12).UTC()
	full := kafka.Message{Topic: "other", Partition: 3, Offset: 70, Key: []byte{}, Time: at, Headers: []kafka.Header{{Key: "nil"}, {Key: "a", Value: []byte("b")}}}
	result := Run(t, kqbatch.Config{Topic: "orders", Workers: 1, BatchBy: kqbatch.PerPartition, Processors: 1}, kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
		source, ok := kqbatch.SourceOf(ctx, msgs[0])
		assert.True(t, ok && source.Group == "test" && source.TopicID != [16]byte{})
		clear(msgs[0].Value)
		return nil
	}), append(values("x", "y"), full))
	require.NoError(t, result.Err)
	require.Len(t, result.Calls, 2)
	if result.Calls[0][0].Topic == "other" {
		result.Calls[0], result.Calls[1] = result.Calls[1], result.Calls[0]
	}
	full.HighWaterMark = 71
	assert.Equal(t, []kafka.Message{full}, result.Calls[1])
	assert.Equal(t, "x orders 1", fmt.Sprintf("%s %s %d", result.Calls[0][0].Value, result.Calls[0][1].Topic, result.Calls[0][1].Offset))
}

func TestPausesAndHoldsAreSkipped(t *testing.T) {
	var calls atomic.Int64
	began := time.Now()
	result := Run(t, kqbatch.Config{MaxRetry: 3, RetryInterval: 60, FlushInterval: 60, CommitInterval: time.Hour}, answering(func() error {
		if calls.Add(1) == 1 {
			return kqbatch.Throttled(errSink, time.Hour)
		}
		return errSink
	}), values("a"), kqbatch.WithDeadLetterTopic("dead"))
	require.NoError(t, result.Err)
	require.Len(t, result.Failed, 1)
	assert.Equal(t, 5, result.Failed[0].Attempts)
	assert.Less(t, time.Since(began), 5*time.Second)
}

func TestErrIsWhatRunWouldReturn(t *testing.T) {
	fatal := answering(func() error { return kqbatch.Fatal(errSink) })
	require.ErrorIs(t, Run(t, kqbatch.Config{}, fatal, values("a")).Err, errSink)
	require.ErrorContains(t, Run(t, kqbatch.Config{Workers: -1}, fatal, nil).Err, "Workers is -1")
	assert.Zero(t, Run(t, kqbatch.Config{}, fatal, nil))
}

func TestUnderReuseBuffersOnlyWhatAProcessorKeepsIsSpoiled(t *testing.T) {
	for _, reuse := range []bool{false, true} {
		var kept, handled, buried []byte
		Run(t, kqbatch.Config{ReuseBuffers: reuse}, kqbatch.ProcessorFunc(func(_ context.Context, msgs []kafka.Message) error {
			kept = msgs[0].Value
			return errSink
		}), values("value"),
			kqbatch.WithErrorHandler(func(_ context.Context, m kafka.Message, _ error) { handled = m.Value }),
			kqbatch.WithDeadLetter(func(_ context.Context, f []kqbatch.Failure) error { buried = f[0].Message.Value; return nil }))
		assert.Equal(t, reuse, string(kept) != "value")
		assert.Equal(t, "value value", string(handled)+" "+string(buried))
	}
}

// A witness is a test that keeps its failure to itself.
type witness struct {
	testing.TB
	failure string
}

func (*witness) Log(...any)          {}
func (w *witness) Fatal(args ...any) { w.failure = fmt.Sprint(args...); runtime.Goexit() }

// failureOf returns what Run fails its test with.
func failureOf(t *testing.T, p kqbatch.ProcessorFunc, msgs []kafka.Message, opts ...kqbatch.Option) string {
	w, done := &witness{TB: t}, make(chan struct{})
	go func() {
		defer close(done)
		Run(w, kqbatch.Config{OrderedCommit: true, MaxRetry: kqbatch.RetryForever}, p, msgs, opts...)
	}()
	<-done
	return w.failure
}

func TestAFailedCallThatChangesItsBytesFailsTheTest(t *testing.T) {
	msgs := []kafka.Message{{Key: []byte("k"), Value: []byte("v"), Headers: []kafka.Header{{Key: "h", Value: []byte("x")}}}}
	for _, field := range []func(kafka.Message) []byte{
		func(m kafka.Message) []byte { return m.Key },
		func(m kafka.Message) []byte { return m.Value },
		func(m kafka.Message) []byte { return m.Headers[0].Value },
	} {
		change := func(_ context.Context, msgs []kafka.Message) error {
			clear(field(msgs[0]))
			return errSink
		}
		assert.Contains(t, failureOf(t, change, msgs), "test/0 0-0: a call that failed has changed the bytes")
	}
}
