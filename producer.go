package kqbatch

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"

	"github.com/segmentio/kafka-go"
	"golang.org/x/sync/semaphore"

	"github.com/kqbatch/kqbatch/internal/logs"
	"github.com/kqbatch/kqbatch/internal/produce"
)

var errProducerClosed = errors.New("kqbatch: the producer is closed")

// A Producer writes to one topic and waits for all in-sync replicas. Where the broker and the
// login allow idempotence, a retry after a lost answer stores nothing twice, unless it is refused. Keys go to the partitions that Java's
// producer would choose. Its methods are safe for concurrent use, and it logs to slog.Default().
type Producer struct {
	invalid error
	topic   string
	headers func(context.Context) []kafka.Header
	log     *logs.Logger
	sender  *produce.Sender
	room    *semaphore.Weighted // in the queue
	calls   sync.WaitGroup      // Push, Send and flush
	closing context.Context
	close   context.CancelFunc

	mu       sync.Mutex
	queue    []pushed
	flushing bool
	outage   error // once Close has given up
	lost     int   // pushed, and not delivered
	cause    error // of the first loss
}

// A ProducerOption configures a Producer.
type ProducerOption func(*Producer)

// WithHeaders gives each message the headers that a function makes of the context of Send or Push,
// such as those of a trace. A message that has one of their names already is left as it is.
func WithHeaders(headers func(context.Context) []kafka.Header) ProducerOption {
	return func(p *Producer) { p.headers = headers }
}

// NewProducer returns a producer for topic. It does no I/O. Close it when done.
func (k *Kafka) NewProducer(topic string, opts ...ProducerOption) *Producer {
	var invalid faults
	brokers := k.settings(&invalid)
	topic = strings.TrimSpace(topic)
	invalid.topic("the producer's topic", topic)
	log := logs.New(slog.Default()).With("topic", topic)
	p := &Producer{
		invalid: invalid.err(),
		topic:   topic,
		log:     log,
		sender:  produce.NewSender(brokers, topic, log),
		room:    semaphore.NewWeighted(queueBytes),
	}
	p.closing, p.close = context.WithCancel(context.Background())
	for _, opt := range opts {
		opt(p)
	}
	return p
}

// Send writes msgs and returns nil once all in-sync replicas have them all. It gives up when ctx
// ends, or after 20 s in which none was stored, and then returns a *SendError. It ignores each
// message's Topic, Partition and Offset, so consumed messages can be passed on.
func (p *Producer) Send(ctx context.Context, msgs ...kafka.Message) error {
	if err := p.enter(); err != nil {
		return err
	}
	defer p.calls.Done()
	if len(msgs) == 0 {
		return nil
	}
	return sendError(p.topic, p.sender.Send(ctx, withHeaders(msgs, p.headersOf(ctx))))
}

func (p *Producer) headersOf(ctx context.Context) []kafka.Header {
	if p.headers == nil {
		return nil
	}
	return p.headers(ctx)
}

// withHeaders changes nothing of the caller's.
func withHeaders(msgs []kafka.Message, headers []kafka.Header) []kafka.Message {
	if len(headers) == 0 {
		return msgs
	}
	clashes := func(own kafka.Header) bool {
		return slices.ContainsFunc(headers, func(h kafka.Header) bool { return h.Key == own.Key })
	}
	msgs = slices.Clone(msgs)
	for i := range msgs {
		if m := &msgs[i]; !slices.ContainsFunc(m.Headers, clashes) {
			m.Headers = slices.Concat(m.Headers, headers)
		}
	}
	return msgs
}

func (p *Producer) enter() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.invalid != nil:
		return p.invalid
	case p.closing.Err() != nil:
		return errProducerClosed
	}
	p.calls.Add(1)
	return nil
}

// Close sends what is queued, waits for calls in progress and closes the connections. It gives up
// after 20 s in which nothing was stored. Its error counts the messages that Push accepted and
// that were never delivered. It is safe twice.
func (p *Producer) Close() error {
	p.mu.Lock()
	p.close()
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

// A SendError says which messages of a Send were not stored. It is permanent if every failure is,
// as that of a message which is too large.
//
// It is not a BatchError. A processor that returns it fails its whole call, and if it is permanent,
// the call is bisected, which stores the good messages a few more times.
type SendError struct {
	// Errs has an entry for each message, which is nil if it was stored. One that
	// timed out may have been stored too.
	Errs []error
}

func (e *SendError) Error() string {
	failures := e.Unwrap()
	if len(failures) == 0 {
		return "kqbatch: every message was delivered"
	}
	return fmt.Sprintf("kqbatch: %d of %d messages were not delivered; the first: %v", len(failures), len(e.Errs), failures[0])
}

// Unwrap returns the errors that are not nil.
func (e *SendError) Unwrap() []error {
	return slices.DeleteFunc(slices.Clone(e.Errs), func(err error) bool { return err == nil })
}

// sendError returns nil if errs has no error. It replaces those that it has.
func sendError(topic string, errs []error) error {
	failed := false
	for i, err := range errs {
		if err != nil {
			errs[i] = deliveryError(topic, err)
			failed = true
		}
	}
	if !failed {
		return nil
	}
	return &SendError{Errs: errs}
}

func deliveryError(topic string, err error) error {
	err = fmt.Errorf("topic %q: %w", topic, err)
	if produce.Unacceptable(err) {
		return Permanent(err)
	}
	return err
}
