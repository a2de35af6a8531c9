// Package produce writes messages to one topic and waits for all in-sync replicas.
//
// It uses kafka-go's produce request rather than its Writer, whose retries
// outlive their context, and which fails a whole batch for a size that each of
// its messages is under.
package produce

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/produce"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
)

const (
	// DeliveryTimeout bounds a Send, with its retries.
	DeliveryTimeout = 20 * time.Second
	requestTimeout  = 10 * time.Second

	batchBytes   = 1_000_000 // under a broker's default message.max.bytes
	requestBytes = 16 << 20
	// maxSends bounds the calls at work, and so the connections to each broker.
	maxSends  = 16
	layoutAge = 5 * time.Second
)

// A Sender is safe for concurrent use.
type Sender struct {
	topic  string
	client *cluster.Client
	slots  chan struct{}
}

// NewSender returns a sender that connects when it is first used.
func NewSender(cfg cluster.Config, topic string) *Sender {
	return &Sender{topic, cluster.New(cfg, []string{topic}, requestTimeout), make(chan struct{}, maxSends)}
}

// Close closes the connections.
func (s *Sender) Close() { s.client.Close() }

// Size estimates, from above, the bytes that m takes in a record batch.
func Size(m kafka.Message) int {
	size := 32 + len(m.Key) + len(m.Value)
	for _, h := range m.Headers {
		size += 10 + len(h.Key) + len(h.Value)
	}
	return size
}

// Send returns the indexes of the messages that were stored and, unless that is
// all of them, an error. A partition takes its messages in order. A retry after
// a lost answer can store a message twice.
func (s *Sender) Send(ctx context.Context, msgs []kafka.Message) (stored []int, err error) {
	ctx, cancel := context.WithTimeout(ctx, DeliveryTimeout)
	defer cancel()
	var refused, cause error
	select {
	case s.slots <- struct{}{}:
		defer func() { <-s.slots }()
		stored, refused, cause = s.deliver(ctx, msgs)
	case <-ctx.Done():
	}
	if len(stored) == len(msgs) {
		return stored, nil
	}
	if !errors.Is(cause, ctx.Err()) {
		cause = errors.Join(cause, ctx.Err())
	}
	return stored, fmt.Errorf("%d of %d messages were not delivered to topic %q: %w", len(msgs)-len(stored), len(msgs), s.topic, errors.Join(refused, cause))
}

// deliver works until each message is stored or refused for good, or ctx ends.
// cause is why any other message is left.
func (s *Sender) deliver(ctx context.Context, msgs []kafka.Message) (stored []int, refused, cause error) {
	var (
		queues  []*queue
		backoff cluster.Backoff
	)
	for maxAge := layoutAge; ; {
		layout, err := s.layout(ctx, maxAge)
		if err == nil {
			if queues == nil {
				queues = partition(msgs, len(layout[s.topic].Leaders))
			}
			s.round(ctx, layout, queues, msgs)
			left := 0
			for _, q := range queues {
				taken, refusal, failure := q.apply(msgs)
				stored, left = append(stored, taken...), left+len(q.pending)
				refused, err = cmp.Or(refused, refusal), cmp.Or(err, failure)
			}
			if left == 0 {
				return stored, refused, nil
			}
		}
		if maxAge = layoutAge; err != nil {
			if ctx.Err() == nil || cause == nil {
				cause = err
			}
			if maxAge = 0; final(err) || !cluster.Sleep(ctx, backoff.Next()) {
				return stored, refused, cause
			}
		}
	}
}

// final reports whether a broker has refused something that a retry cannot change.
func final(err error) bool {
	var code kafka.Error
	return errors.As(err, &code) && !code.Temporary() && code != kafka.BrokerNotAvailable && code != kafka.ReplicaNotAvailable
}

func (s *Sender) layout(ctx context.Context, maxAge time.Duration) (cluster.Layout, error) {
	layout, err := s.client.Layout(ctx, maxAge)
	if err == nil && layout[s.topic].Missing() {
		layout, err = s.client.Refresh(ctx, true)
	}
	if err == nil && len(layout[s.topic].Leaders) == 0 {
		err = cmp.Or[error](layout[s.topic].Err, kafka.LeaderNotAvailable)
	}
	return layout, err
}

// round sends each partition's next batch, with one request to each leader.
func (s *Sender) round(ctx context.Context, layout cluster.Layout, queues []*queue, msgs []kafka.Message) {
	led := map[int32][]*queue{}
	for _, q := range queues {
		if q.sent, q.err = 0, nil; len(q.pending) > 0 {
			var leader int32
			if leader, q.err = layout.Leader(record.Partition{Topic: s.topic, ID: q.partition}); q.err == nil {
				led[leader] = append(led[leader], q)
			}
		}
	}
	var requests sync.WaitGroup
	for leader, queues := range led {
		requests.Add(1)
		go func() {
			defer requests.Done()
			s.request(ctx, leader, queues, msgs)
		}()
	}
	requests.Wait()
}

func (s *Sender) request(ctx context.Context, leader int32, queues []*queue, msgs []kafka.Message) {
	topic, total := produce.RequestTopic{Topic: s.topic}, 0
	asked := map[int32]*queue{}
	for _, q := range queues {
		if total >= requestBytes {
			break
		}
		records, size := q.batch(msgs)
		topic.Partitions = append(topic.Partitions, produce.RequestPartition{
			Partition: q.partition, RecordSet: protocol.RecordSet{Records: protocol.NewRecordReader(records...)},
		})
		asked[q.partition], total = q, total+size
	}
	response, err := cluster.Do[produce.Response](ctx, s.client, cluster.Call{Broker: leader, Request: &produce.Request{
		Acks: int16(kafka.RequireAll), Timeout: int32(requestTimeout.Milliseconds() / 2), Topics: []produce.RequestTopic{topic},
	}})
	for _, q := range asked {
		q.err = cmp.Or(err, errors.New("the broker did not answer for the partition"))
	}
	for _, t := range response.Topics {
		for _, p := range t.Partitions {
			if q := asked[p.Partition]; q != nil {
				q.err = cluster.Err(p.ErrorCode)
			}
		}
	}
}
