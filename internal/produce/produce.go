// Package produce writes messages to one topic and waits for all in-sync replicas.
//
// It sends franz-go's produce request itself. franz-go's producer fails all that a
// partition has buffered, other calls' records too, when one batch is refused or
// one context ends, and cannot compress one record alone.
package produce

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
)

const (
	// DeliveryTimeout bounds a Send, with its retries.
	DeliveryTimeout = 20 * time.Second
	requestTimeout  = 10 * time.Second

	// requestBytes is under a broker's default message.max.bytes, and the size of
	// request at which Event Hubs hangs up. One larger message goes alone.
	requestBytes  = 1_000_000
	batchOverhead = 80
	// maxSends bounds the calls at work, and so the connections to each broker.
	maxSends  = 16
	layoutAge = 5 * time.Second
)

// A Sender is safe for concurrent use.
type Sender struct {
	topic  string
	client *cluster.Client
	slots  chan struct{}
	plain  atomic.Bool // the broker or the login does not allow idempotence

	mu   sync.Mutex
	idle []*session
}

// NewSender returns a sender that connects when it is first used.
func NewSender(cfg cluster.Config, topic string) *Sender {
	return &Sender{topic: topic, client: cluster.New(cfg, []string{topic}, requestTimeout), slots: make(chan struct{}, maxSends)}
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
// a lost answer stores nothing twice, if the broker allows idempotence.
func (s *Sender) Send(ctx context.Context, msgs []kafka.Message) (stored []int, err error) {
	ctx, cancel := context.WithTimeout(ctx, DeliveryTimeout)
	defer cancel()
	var refused, cause error
	select {
	case s.slots <- struct{}{}:
		defer func() { <-s.slots }()
		ses := s.borrow()
		defer s.giveBack(ses)
		stored, refused, cause = s.deliver(ctx, ses, msgs)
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

func (s *Sender) borrow() *session {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.idle) == 0 {
		return &session{lane: s.client.NewLane(), partitions: map[int32]*identity{}}
	}
	ses := s.idle[len(s.idle)-1]
	s.idle = s.idle[:len(s.idle)-1]
	return ses
}

func (s *Sender) giveBack(ses *session) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.idle = append(s.idle, ses)
}

// deliver works until each message is stored or refused for good, or ctx ends.
// cause is why any other message is left.
func (s *Sender) deliver(ctx context.Context, ses *session, msgs []kafka.Message) (stored []int, refused, cause error) {
	var (
		queues  []*queue
		backoff cluster.Backoff
	)
	defer func() {
		for _, q := range queues {
			q.abandon(ses)
		}
	}()
	for maxAge := layoutAge; ; {
		layout, err := s.layout(ctx, maxAge)
		if err == nil {
			err = s.identify(ctx, ses)
		}
		if err == nil {
			if queues == nil {
				queues = partition(msgs, layout[s.topic].Leaders)
			}
			s.round(ctx, ses, layout, queues, msgs)
			left := 0
			for _, q := range queues {
				taken, refusal, failure := q.apply(msgs, ses)
				stored, left = append(stored, taken...), left+len(q.pending)
				refused, err = cmp.Or(refused, refusal), cmp.Or(err, failure)
			}
			if left == 0 {
				return stored, refused, nil
			}
			divert(queues, msgs, ses)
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
		err = s.client.Create(ctx, s.topic)
	}
	if err == nil && len(layout[s.topic].Leaders) == 0 {
		err = cmp.Or[error](layout[s.topic].Err, kafka.LeaderNotAvailable)
	}
	return layout, err
}

// round sends the next batches, with one request to each leader.
func (s *Sender) round(ctx context.Context, ses *session, layout cluster.Layout, queues []*queue, msgs []kafka.Message) {
	led, used := map[int32][]*queue{}, map[int32]int{}
	for _, q := range queues {
		leader, err := layout.Leader(record.Partition{Topic: s.topic, ID: q.partition})
		if q.asked, q.err = false, err; err == nil && len(q.pending) > 0 && q.fill(msgs, requestBytes-used[leader.Broker], ses) {
			q.asked, led[leader.Broker] = true, append(led[leader.Broker], q)
			used[leader.Broker] += len(q.batch) + batchOverhead
		}
	}
	var requests sync.WaitGroup
	for leader, queues := range led {
		requests.Go(func() { s.request(ctx, ses.lane, leader, queues) })
	}
	requests.Wait()
}

func (s *Sender) request(ctx context.Context, lane *cluster.Lane, leader int32, queues []*queue) {
	topic, asked := kmsg.ProduceRequestTopic{Topic: s.topic}, map[int32]*queue{}
	for _, q := range queues {
		topic.Partitions, asked[q.partition] = append(topic.Partitions, kmsg.ProduceRequestTopicPartition{Partition: q.partition, Records: q.batch}), q
	}
	response, err := cluster.Do[*kmsg.ProduceResponse](ctx, lane, cluster.Call{Broker: leader, Request: &kmsg.ProduceRequest{
		Acks: int16(kafka.RequireAll), TimeoutMillis: int32(requestTimeout.Milliseconds() / 2), Topics: []kmsg.ProduceRequestTopic{topic},
	}})
	for _, q := range queues {
		q.err = cmp.Or(err, errors.New("the broker did not answer for the partition"))
	}
	if err != nil {
		return
	}
	for _, t := range response.Topics {
		for _, p := range t.Partitions {
			if q := asked[p.Partition]; q != nil {
				q.err = cluster.Err(p.ErrorCode)
			}
		}
	}
}
