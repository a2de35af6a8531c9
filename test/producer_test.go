package test

import (
	"context"
	"fmt"
	"math"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/tap"
)

func (w *world) producer() (*kqbatch.Producer, *tap.Tap) {
	relay := tap.New("producer", w.history, dial)
	w.t.Cleanup(relay.Close)
	return kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.Addrs, Dial: relay.Dial}).NewProducer(w.cfg.Topic), relay
}

func TestPushSendsJSONInOrderAndCloseFlushes(t *testing.T) {
	w := newWorld(t, 1)
	p, _ := w.producer()
	for i := range 1000 {
		require.NoError(t, p.Push(t.Context(), map[string]int{"n": i}))
	}
	require.ErrorContains(t, p.Push(t.Context(), func() {}), "unsupported type")
	require.NoError(t, p.Close())
	require.NoError(t, p.Close())
	require.ErrorContains(t, p.Push(t.Context(), 1), "closed")
	require.ErrorContains(t, p.Send(t.Context(), kafka.Message{}), "closed")
	records := w.Read(w.cfg.Topic)
	require.Len(t, records, 1000)
	for i, r := range records {
		require.Equal(t, fmt.Sprintf(`{"n":%d}`, i), string(r.Value))
	}
}

func TestCloseReportsWhatWasNotDelivered(t *testing.T) {
	w := newWorld(t, 1, "max.message.bytes=1000")
	p, _ := w.producer()
	for _, v := range []string{"small", fmt.Sprintf("%x", noise(2000)), "small"} {
		require.NoError(t, p.Push(t.Context(), v))
	}
	err := p.Close()
	require.ErrorIs(t, err, kafka.MessageSizeTooLarge)
	assert.ErrorContains(t, err, "1 pushed messages were not delivered")
	assert.Len(t, w.Read(w.cfg.Topic), 2)
}

func TestSendPassesConsumedMessagesOnAndPlacesKeysAsJavaDoes(t *testing.T) {
	w := newWorld(t, 5)
	p, _ := w.producer()
	var senders sync.WaitGroup
	for i := range 40 {
		senders.Go(func() {
			assert.NoError(t, p.Send(t.Context(), kafka.Message{Topic: "elsewhere", Partition: 9, Offset: 9, Key: fmt.Append(nil, i)}))
		})
	}
	senders.Wait()
	records := w.Read(w.cfg.Topic)
	require.Len(t, records, 40)
	java := kgo.StickyKeyPartitioner(nil).ForTopic(w.cfg.Topic)
	for _, r := range records {
		assert.EqualValues(t, java.Partition(r, 5), r.Partition)
	}
	require.NoError(t, p.Close())
}

func TestSendAsksForAllAcksAndRetriesOnlyWhatCanSucceed(t *testing.T) {
	t.Parallel()
	w := worldOn(t, rig.NewFake(t), 1)
	p, _ := w.producer()
	defer p.Close()
	allAcks := func(r kmsg.Request) bool { return r.(*kmsg.ProduceRequest).Acks == -1 }
	passing := w.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Err: kerr.NotEnoughReplicas, Count: 2, When: allAcks})
	require.NoError(t, p.Send(t.Context(), kafka.Message{}))
	assert.Equal(t, 2, passing.Hits())

	require.NoError(t, w.Fake.MoveTopicPartition(w.cfg.Topic, 0, (w.Fake.LeaderFor(w.cfg.Topic, 0)+1)%3))
	require.NoError(t, p.Send(t.Context(), kafka.Message{}))

	w.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Err: kerr.TopicAuthorizationFailed})
	require.ErrorIs(t, p.Send(t.Context(), kafka.Message{}), kafka.TopicAuthorizationFailed)
	assert.EqualValues(t, 2, w.Ends(w.cfg.Topic)[0])
}

func TestSendToAMissingTopicNamesTheCause(t *testing.T) {
	w := newWorld(t, 0)
	p, relay := w.producer()
	defer p.Close()
	ctx, cancel := context.WithCancel(t.Context())
	result := make(chan error)
	go func() { result <- p.Send(ctx, kafka.Message{Time: time.Now()}) }()
	w.until("it has retried", func() bool { return relay.Count(kmsg.Metadata) > 8 })
	cancel()
	err := <-result
	require.ErrorIs(t, err, kafka.UnknownTopicOrPartition)
	assert.ErrorIs(t, err, context.Canceled)
}

func TestOneRefusedMessageDoesNotShrinkEveryLaterBatch(t *testing.T) {
	w := newWorld(t, 1, "max.message.bytes=100000")
	p, relay := w.producer()
	defer p.Close()
	msgs := make(batch, 2000)
	msgs[0].Value = noise(200_000)
	require.ErrorContains(t, p.Send(t.Context(), msgs...), "1 of 2000 messages")
	assert.Less(t, relay.Count(kmsg.Produce), 30)
}

func TestARetryAfterALostAnswerStoresNothingTwice(t *testing.T) {
	w := newWorld(t, 1)
	p, relay := w.producer()
	defer p.Close()
	relay.Inject(func(key kmsg.Key) tap.Fault {
		return tap.Fault{CutAfter: key == kmsg.Produce && relay.Count(key)%2 == 1}
	})
	for range 3 {
		require.NoError(t, p.Send(t.Context(), make(batch, 5)...))
	}
	assert.Equal(t, 6, relay.Count(kmsg.Produce))
	assert.EqualValues(t, 15, w.Ends(w.cfg.Topic)[0])
}

func TestASendAfterAnAbandonedOneIsNotTakenForItsRepeat(t *testing.T) {
	w := newWorld(t, 1)
	p, relay := w.producer()
	defer p.Close()
	relay.On(kmsg.Produce, tap.Fault{DropResponse: true})
	ctx, cancel := context.WithCancel(t.Context())
	result := make(chan error)
	go func() { result <- p.Send(ctx, kafka.Message{}) }()
	w.until("it is stored", func() bool { return w.Ends(w.cfg.Topic)[0] == 1 })
	cancel()
	require.ErrorIs(t, <-result, context.Canceled)
	relay.Inject(nil)
	require.NoError(t, p.Send(t.Context(), kafka.Message{}))
	assert.EqualValues(t, 2, w.Ends(w.cfg.Topic)[0])
}

func TestALoginThatMayNotBeIdempotentStillSends(t *testing.T) {
	w := newWorld(t, 1)
	p, relay := w.producer()
	defer p.Close()
	relay.On(kmsg.InitProducerID, tap.Fault{Answer: func(r kmsg.Response) {
		r.(*kmsg.InitProducerIDResponse).ErrorCode = kerr.ClusterAuthorizationFailed.Code
	}})
	for range 2 {
		require.NoError(t, p.Send(t.Context(), kafka.Message{}))
	}
	assert.Len(t, w.Read(w.cfg.Topic), 2)
	assert.Equal(t, 3, relay.Count(kmsg.InitProducerID))
}

func TestRefusalsThatPassAreTriedAgain(t *testing.T) {
	t.Parallel()
	w := worldOn(t, rig.NewFake(t), 1)
	p, _ := w.producer()
	defer p.Close()
	w.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.InitProducerID}, Err: kerr.ClusterAuthorizationFailed})
	throttle := w.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Err: kerr.PolicyViolation, Count: 2})
	require.NoError(t, p.Send(t.Context(), kafka.Message{}))
	assert.Equal(t, 2, throttle.Hits())
	records := w.Read(w.cfg.Topic)
	require.Len(t, records, 1)
	assert.GreaterOrEqual(t, records[0].ProducerID, int64(0), "it is idempotent")
}

func TestASendThatTimesOutNamesTheRefusal(t *testing.T) {
	t.Parallel()
	w := worldOn(t, rig.NewFake(t), 1)
	p, _ := w.producer()
	defer p.Close()
	w.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Err: kerr.NotEnoughReplicas, Count: -1})
	err := p.Send(context.Background(), kafka.Message{})
	require.ErrorIs(t, err, kafka.NotEnoughReplicas)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	assert.False(t, kqbatch.IsPermanent(err))
}

func TestASendErrorNamesTheMessageThatIsTooLarge(t *testing.T) {
	w := newWorld(t, 1)
	p, _ := w.producer()
	defer p.Close()
	msgs := make(batch, 200)
	for i := range msgs {
		msgs[i].Key = []byte{byte(i)}
	}
	msgs[50].Value = make([]byte, 2<<20) // which gzip makes small
	msgs[77].Value = noise(2 << 20)
	err := p.Send(t.Context(), msgs...)
	assert.True(t, kqbatch.IsPermanent(err))
	_, partial := kqbatch.ErrorsOf(err, msgs)
	assert.False(t, partial)
	var failed *kqbatch.SendError
	require.ErrorAs(t, err, &failed)
	require.ErrorIs(t, failed.Errs[77], kafka.MessageSizeTooLarge)
	assert.Len(t, failed.Unwrap(), 1)
	records := w.Read(w.cfg.Topic)
	assert.Len(t, records, 199)
	assert.True(t, slices.IsSortedFunc(records, func(a, b *kgo.Record) int { return slices.Compare(a.Key, b.Key) }))
}

func TestCompression(t *testing.T) {
	w := newWorld(t, 1)
	for i, name := range []string{"none", "gzip", " Snappy", "lz4", "ZSTD"} {
		p := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.Addrs, Compression: name}).NewProducer(w.cfg.Topic)
		require.NoError(t, p.Send(t.Context(), kafka.Message{Value: make([]byte, 10_000)}))
		require.NoError(t, p.Close())
		assert.EqualValues(t, i, w.Read(w.cfg.Topic)[i].Attrs.CompressionType(), name)
	}
	p := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.Addrs, Compression: "zip"}).NewProducer(w.cfg.Topic)
	assert.ErrorContains(t, p.Close(), `Compression is "zip"; want none, gzip`)
}

func TestSendFollowsATopicThatIsCreatedAgain(t *testing.T) {
	w := newWorld(t, 1)
	p, _ := w.producer()
	defer p.Close()
	require.NoError(t, p.Send(t.Context(), make(batch, 5)...))
	_, err := w.Admin.DeleteTopic(t.Context(), w.cfg.Topic)
	require.NoError(t, err)
	w.Recreate(w.cfg.Topic)
	require.NoError(t, p.Send(t.Context(), make(batch, 3)...))
	assert.EqualValues(t, 3, w.Ends(w.cfg.Topic)[0])
}

func TestACommitWaitsForWhatItsCallHasPushed(t *testing.T) {
	t.Parallel()
	for _, from := range []string{"the processor", "the error handler"} {
		t.Run(from, func(t *testing.T) {
			w := newWorld(t, 1)
			output := worldOn(t, w.Cluster, 1)
			p, relay := output.producer()
			defer p.Close()
			relay.On(kmsg.Produce, tap.Fault{Cut: true})
			push := func(ctx context.Context, m kafka.Message, _ error) {
				assert.NoError(t, p.Push(ctx, m.Offset))
				w.settle(m)
			}
			w.cfg.ProcessTimeout = 100 * time.Millisecond
			w.produce(0, 10)
			w.start(func(ctx context.Context, msgs batch) error {
				if from == "the error handler" {
					return kafka.InvalidMessage
				}
				for _, m := range msgs {
					push(ctx, m, nil)
				}
				return nil
			}, kqbatch.WithErrorHandler(push))
			w.settled(10)
			w.commitStays(0)
			relay.Inject(nil)
			w.caughtUp()
			assert.Len(t, w.Read(output.cfg.Topic), 10)
		})
	}
}

func TestAHandlersPushThatCanNeverBeStoredHoldsOnlyItsMessage(t *testing.T) {
	w := newWorld(t, 1)
	output := worldOn(t, w.Cluster, 1, "max.message.bytes=1000")
	p, _ := output.producer()
	defer p.Close()
	w.produce(0, 10)
	var calls list[int64]
	w.start(func(context.Context, batch) error { return kafka.InvalidMessage }, kqbatch.WithErrorHandler(func(ctx context.Context, m kafka.Message, _ error) {
		calls.add(m.Offset)
		w.settle(m)
		_ = p.Push(ctx, noise(map[int64]int{3: 2000}[m.Offset]))
	}))
	w.until("it has tried again", func() bool { return calls.len() > 12 })
	w.commitStays(3)
	assert.Len(t, w.Read(output.cfg.Topic), 9)
}

func TestAPushThatCanNeverBeStoredFailsItsMessage(t *testing.T) {
	w := newWorld(t, 1)
	p, _ := worldOn(t, w.Cluster, 1, "max.message.bytes=1000").producer()
	defer p.Close()
	w.produce(0, 10)
	var failures list[kqbatch.Failure]
	w.start(func(ctx context.Context, msgs batch) error {
		for _, m := range msgs {
			_ = p.Push(ctx, map[int64]any{3: noise(2000), 7: math.NaN()}[m.Offset])
		}
		return nil
	}, kqbatch.WithErrorHandler(func(_ context.Context, m kafka.Message, err error) {
		failures.add(kqbatch.Failure{Message: m, Err: err})
	}))
	w.commitReaches(10)
	assert.Equal(t, []int64{3, 7}, failedOffsets(&failures))
}

// A narrowConn hangs up on a large request, as Event Hubs does.
type narrowConn struct{ net.Conn }

func (c narrowConn) Write(p []byte) (int, error) {
	if len(p) > 1_046_528 {
		_ = c.Close()
	}
	return c.Conn.Write(p)
}

func TestRequestsStayUnderAMegabyte(t *testing.T) {
	t.Parallel()
	w := worldOn(t, rig.NewFake(t, kfake.NumBrokers(1)), 4)
	p := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.Addrs, Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		return narrowConn{conn}, err
	}}).NewProducer(w.cfg.Topic)
	defer p.Close()
	require.NoError(t, p.Send(t.Context(), slices.Repeat(batch{{Value: make([]byte, 6000)}}, 200)...))
	assert.Len(t, w.Read(w.cfg.Topic), 200)
}

func TestPushAvoidsAPartitionThatIsOffline(t *testing.T) {
	t.Parallel()
	w := worldOn(t, rig.NewFake(t), 4)
	w.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Topic: w.cfg.Topic, Partitions: []int32{2}, Err: kerr.LeaderNotAvailable, Count: -1})
	p, _ := w.producer()
	for i := range 1000 {
		require.NoError(t, p.Push(t.Context(), i))
	}
	require.NoError(t, p.Close())
	assert.Len(t, w.Read(w.cfg.Topic), 1000)
}
