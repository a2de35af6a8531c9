// Package kqpg applies each Kafka message to PostgreSQL exactly once, with any number of
// batches at once. It needs PostgreSQL 14 and Kafka 3.1, or later.
//
// Your function runs in a transaction that also records which offsets it was given. A message
// that is already recorded is left out, and of two transactions that have the same one, only
// the first commits. docs/exactly-once.md has the limits and the tables.
package kqpg

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/internal/call"
)

// A Sink is a kqbatch.BatchProcessor. It is safe for concurrent use, also by many consumers. A processor
// that wraps it must pass on the context, and each message's topic, partition and offset, unchanged.
type Sink struct {
	pool   *pgxpool.Pool
	apply  func(context.Context, pgx.Tx, []kafka.Message) error
	schema string
	log    kqbatch.Logger

	prepared     atomic.Pointer[tables] // nil until they are known to be there
	folds        folds
	acknowledged acknowledged
	skipped      atomic.Int64
	loggedAt     atomic.Int64 // in Unix seconds
}

// An Option configures a Sink.
type Option func(*Sink)

// WithSchema keeps the Sink's tables in a schema, which is created if it is missing. The name is
// taken as it is, case and all. By default they are found, and made, by the search path. They are
// not made so if another schema may have the group's record.
func WithSchema(name string) Option { return func(s *Sink) { s.schema = name } }

// WithLogger replaces slog.Default().
func WithLogger(logger kqbatch.Logger) Option { return func(s *Sink) { s.log = logger } }

// New returns a Sink that calls apply. It does no I/O. The pool needs a connection for each call at once.
//
// apply is given the messages of a batch that are not recorded yet, never none, and answers as
// a processor does. Any error rolls the transaction back. After a BatchError, apply is called again
// without the messages that it named, and those behind them under the consumer's Ordering. It is
// also called again after a deadlock or a serialization failure. So it must do nothing but use
// the transaction, which it cannot end, and must not change the bytes of the messages.
func New(pool *pgxpool.Pool, apply func(context.Context, pgx.Tx, []kafka.Message) error, opts ...Option) *Sink {
	s := &Sink{pool: pool, apply: apply, log: slog.Default()}
	for _, opt := range opts {
		opt(s)
	}
	return s
}

// Skipped counts the messages that were left out because they were recorded already: the
// repeats after a crash, and what a backward seek delivers without Forget.
func (s *Sink) Skipped() int64 { return s.skipped.Load() }

// ProcessBatch implements kqbatch.BatchProcessor.
func (s *Sink) ProcessBatch(ctx context.Context, msgs []kafka.Message) error {
	if s.apply == nil {
		return kqbatch.Fatal(errors.New("kqpg: New was given no function"))
	}
	entries, err := locate(ctx, msgs)
	all := entries
	var failed kqbatch.BatchError
	for err == nil && len(entries) > 0 {
		var rest []entry
		err = s.once(ctx, entries, func(tx pgx.Tx, _ *tables, fresh []entry) error {
			answer := s.apply(ctx, tx, pick(msgs, fresh))
			each, named := kqbatch.ErrorsOf(answer, pick(msgs, fresh))
			switch {
			case !named && errors.As(answer, new(*kqbatch.BatchError)): // which the consumer would take as word that the others are written
				return errors.Join(errStranger, answer)
			case !named, conflicted(answer):
				return answer
			case errors.Join(each...) == nil:
				return nil
			}
			rest = sift(msgs, fresh, each, &failed)
			return errNamed
		})
		entries = rest
		if errors.Is(err, errNamed) {
			err = nil
		}
	}
	if err != nil {
		return redact(err)
	}
	if failed.Err() == nil && len(all) > 0 {
		call.Shared(ctx).Store(succeeded{s}, all)
	}
	return failed.Err()
}

var (
	errNamed    = errors.New("some messages have failed")
	errStranger = errors.New("kqpg: rolled back, with a BatchError that does not account for the function's messages")
)

// sift adds to failed the entries that have an error or are behind one in their lane, and returns the others.
func sift(msgs []kafka.Message, entries []entry, each []error, failed *kqbatch.BatchError) (rest []entry) {
	type lane struct {
		topic, key string
		partition  int
	}
	laneOf := func(e entry) (l lane, ordered bool) {
		if key := msgs[e.index].Key; e.Ordering == kqbatch.ByKey {
			return lane{e.Topic, string(key), e.Partition}, key != nil
		}
		return lane{topic: e.Topic, partition: e.Partition}, e.Ordering == kqbatch.ByPartition
	}
	// Once a statement has failed, so do the later ones of its transaction, for no fault of their messages.
	caused := slices.ContainsFunc(each, func(err error) bool { return err != nil && !hasCode(err, transactionAborted) })
	broken := map[lane]int64{} // from this offset on; a wrapper may have sorted the slice
	for i, e := range entries {
		if each[i] == nil || caused && hasCode(each[i], transactionAborted) {
			rest = append(rest, e)
			continue
		}
		failed.Add(msgs[e.index], redact(each[i]))
		if l, ordered := laneOf(e); ordered {
			if from, known := broken[l]; !known || e.Offset < from {
				broken[l] = e.Offset
			}
		}
	}
	return slices.DeleteFunc(rest, func(e entry) bool {
		l, ordered := laneOf(e)
		from, known := broken[l]
		behind := ordered && known && e.Offset > from
		if behind {
			failed.Add(msgs[e.index], kqbatch.ErrNotAttempted)
		}
		return behind
	})
}
