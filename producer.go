package kqbatch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"

	"github.com/segmentio/kafka-go"
	"golang.org/x/sync/semaphore"

	"github.com/kqbatch/kqbatch/internal/logs"
	"github.com/kqbatch/kqbatch/internal/produce"
	"github.com/kqbatch/kqbatch/internal/record"
)

// queueBytes bounds the memory of what has been pushed and not yet delivered.
const queueBytes = 32 << 20

var errProducerClosed = errors.New("kqbatch: the producer is closed")

// A Producer writes to one topic and waits for all in-sync replicas. It retries
// for 20 s, and where the broker and the login allow idempotence, a retry stores
// nothing twice. Keys go to the partitions that Java's producer would choose. Its
// methods are safe for concurrent use, and it logs to slog.Default().
type Producer struct {
	invalid error
	log     *logs.Logger
	sender  *produce.Sender
	room    *semaphore.Weighted
	calls   sync.WaitGroup // Push, Send and flush

	mu       sync.Mutex
	closed   bool
	queue    []kafka.Message
	flushing bool
	lost     int   // pushed, and not delivered
	cause    error // of the first loss
}

// NewProducer returns a producer for topic. It does no I/O. Close it when done.
func (k *Kafka) NewProducer(topic string) *Producer {
	var invalid faults
	brokers := k.settings(&invalid)
	topic = strings.TrimSpace(topic)
	invalid.topic("the producer's topic", topic)
	return &Producer{
		invalid: invalid.err(), log: logs.New(slog.Default()).With("topic", topic),
		sender: produce.NewSender(brokers, topic), room: semaphore.NewWeighted(queueBytes),
	}
}

// Push queues v, as JSON with no key, to be sent in the background. A commit
// does not wait for it: a processor that must not lose its output uses Send.
//
// Push waits, until ctx ends, only while 32 MiB are queued. It returns and logs
// why v was not queued. A later failure is logged, and reported by Close.
func (p *Producer) Push(ctx context.Context, v any) error {
	err := p.push(ctx, v)
	if err != nil {
		p.log.Retrying("a pushed message was refused", err)
	}
	return err
}

func (p *Producer) push(ctx context.Context, v any) error {
	if err := p.enter(); err != nil {
		return err
	}
	defer p.calls.Done()
	value, err := json.Marshal(v)
	if err != nil {
		return fmt.Errorf("kqbatch: Push: %w", err)
	}
	m := kafka.Message{Value: value}
	if weight(m) > queueBytes {
		return fmt.Errorf("kqbatch: Push: the JSON is %d bytes; want less than the queue's %d", len(value), queueBytes)
	}
	if !p.room.TryAcquire(weight(m)) {
		if err := p.room.Acquire(ctx, weight(m)); err != nil {
			return fmt.Errorf("kqbatch: Push: the queue is full: %w", err)
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.queue = append(p.queue, m); !p.flushing {
		p.flushing = true
		p.calls.Add(1)
		go p.flush()
	}
	return nil
}

func weight(m kafka.Message) int64 { return int64(len(m.Value) + record.MessageSize) }

// flush sends the queue until it is empty. What is pushed meanwhile forms the next batch.
func (p *Producer) flush() {
	defer p.calls.Done()
	var outage error // once set, Close need not wait out a timeout for each batch
	for {
		p.mu.Lock()
		msgs, closed := p.queue, p.closed
		p.queue, p.flushing = nil, len(msgs) > 0
		p.mu.Unlock()
		if len(msgs) == 0 {
			return
		}
		stored, err := []int(nil), outage
		if !closed || outage == nil {
			stored, err = p.sender.Send(context.Background(), msgs)
		}
		if outage = nil; errors.Is(err, context.DeadlineExceeded) {
			outage = err
		}
		if err != nil {
			p.lose(len(msgs)-len(stored), err)
		}
		for _, m := range msgs {
			p.room.Release(weight(m))
		}
	}
}

func (p *Producer) lose(n int, err error) {
	p.log.Retrying("pushed messages were not delivered", err, "messages", n)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.lost += n; p.cause == nil {
		p.cause = err
	}
}

// Send writes msgs and returns nil once all in-sync replicas have them all.
// After an error, some may have been stored. It ignores each message's Topic,
// Partition and Offset, so consumed messages can be passed on.
func (p *Producer) Send(ctx context.Context, msgs ...kafka.Message) error {
	if err := p.enter(); err != nil {
		return err
	}
	defer p.calls.Done()
	if len(msgs) == 0 {
		return nil
	}
	if _, err := p.sender.Send(ctx, msgs); err != nil {
		return fmt.Errorf("kqbatch: %w", err)
	}
	return nil
}

func (p *Producer) enter() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.invalid != nil:
		return p.invalid
	case p.closed:
		return errProducerClosed
	}
	p.calls.Add(1)
	return nil
}

// Close sends what is queued, waits for calls in progress and closes the
// connections. Its error counts the messages that Push accepted and that were
// never delivered. It is safe twice.
func (p *Producer) Close() error {
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.calls.Wait()
	p.sender.Close()

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.lost > 0 {
		return fmt.Errorf("kqbatch: %d pushed messages were not delivered; the first failure: %w", p.lost, p.cause)
	}
	return p.invalid
}
