// Package produce writes messages to one topic with franz-go's producer, and waits for all
// in-sync replicas.
//
// When a broker refuses one batch, or one caller gives up, a franz-go client fails all that the
// partition has buffered. So each call borrows a client of its own. This package adds only what
// that client does not do: it finds the message that a batch was refused for, and tries again
// after refusals that pass.
package produce

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/logs"
)

// Patience is how long a delivery goes on while no message is stored.
const Patience = 20 * time.Second

// ErrNoProgress ends a delivery that is out of patience.
var ErrNoProgress = fmt.Errorf("nothing was stored for %v: %w", Patience, context.DeadlineExceeded)

// A Sender is safe for concurrent use.
type Sender struct {
	pool *pool
	log  *logs.Logger
}

// NewSender returns a sender that connects when it is first used.
func NewSender(cfg cluster.Config, topic string, log *logs.Logger) *Sender {
	return &Sender{pool: newPool(cfg, topic, log), log: log}
}

// Close closes the connections, and fails the calls that are running.
func (s *Sender) Close() { s.pool.close() }

// Size estimates, from above, the bytes that m takes in a record batch.
func Size(m kafka.Message) int {
	size := 32 + len(m.Key) + len(m.Value)
	for _, h := range m.Headers {
		size += 10 + len(h.Key) + len(h.Value)
	}
	return size
}

// Unacceptable reports whether a message was refused for what it holds, so that no retry can help.
func Unacceptable(err error) bool {
	return tooLarge(err) || errors.Is(err, kafka.InvalidRecord) || errors.Is(err, kafka.InvalidTimestamp)
}

func tooLarge(err error) bool {
	return errors.Is(err, kafka.MessageSizeTooLarge) || errors.Is(err, kafka.RecordListTooLarge)
}

// needsAnOperator reports whether a refusal will last until somebody changes the cluster.
// Event Hubs throttles with POLICY_VIOLATION, and Kafka answers UNKNOWN_SERVER_ERROR to its own faults.
func needsAnOperator(err error) bool {
	code, refused := errors.AsType[kafka.Error](err)
	passing := []kafka.Error{kafka.PolicyViolation, kafka.Unknown, kafka.BrokerNotAvailable, kafka.ReplicaNotAvailable}
	return refused && !code.Temporary() && !slices.Contains(passing, code) || errors.Is(err, cluster.ErrUnsupported)
}

// Send returns each message's error, which is nil if it was stored. A partition takes its messages
// in order. A retry after a lost answer stores nothing twice, if the broker allows idempotence.
func (s *Sender) Send(ctx context.Context, msgs []kafka.Message) []error {
	now, begin := context.WithCancel(context.Background())
	begin()
	return s.SendUntil(ctx, now, msgs)
}

// SendUntil is Send, but gives up on nothing that a retry might mend before closing has ended.
func (s *Sender) SendUntil(ctx, closing context.Context, msgs []kafka.Message) []error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	d := &delivery{Sender: s, msgs: msgs, errs: make([]error, len(msgs)), window: len(msgs), closing: closing}
	for i := range msgs {
		d.pending = append(d.pending, i)
	}
	d.progress.note()
	watchdog := context.AfterFunc(closing, func() { d.progress.watch(ctx, cancel) })
	defer watchdog()

	err := d.run(ctx)
	for _, i := range d.pending {
		d.errs[i] = err
	}
	return d.errs
}
