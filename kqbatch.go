// Package kqbatch reads Kafka and hands the messages to a processor in batches,
// by count or time, and commits only what is settled: processed, or given up on
// as the configuration says.
//
// With Config.OrderedCommit each worker runs many batches at once, and commits
// the contiguous prefix of those that have finished. Delivery is at least once.
// OrderedCommit orders commits, not writes; Config.Ordering orders writes.
package kqbatch

import (
	"context"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/worker"
)

// A BatchProcessor writes batches.
//
// ProcessBatch is called from up to Workers × Processors goroutines at once. A
// batch is never empty, may mix partitions as Config.BatchBy allows, and has each
// partition's messages in offset order. Returning nil settles them all; see
// BatchError, Permanent, Throttled and Fatal for the other answers.
//
// The processor may keep, sort or overwrite the slice: every attempt gets a new
// one. The bytes of keys, values and headers are read-only: retries and dead letters
// share them. Under the race detector and in kqtest, a failed call that has changed
// them is Fatal. A message that is kept pins the buffer that it points into, about
// 256 KiB or one record batch, and up to MaxBytes while a backlog goes through at
// full speed. So copy what is kept for long. With Config.ReuseBuffers, nothing may
// be kept without a copy.
//
// The context has the values of the one given to Start, but is cancelled only
// when the work is cut short, and then the call's result is ignored.
type BatchProcessor interface {
	ProcessBatch(context.Context, []kafka.Message) error
}

// ProcessorFunc lets a function be a BatchProcessor.
type ProcessorFunc func(context.Context, []kafka.Message) error

// ProcessBatch calls f.
func (f ProcessorFunc) ProcessBatch(ctx context.Context, msgs []kafka.Message) error {
	return f(ctx, msgs)
}

func isNil(p BatchProcessor) bool {
	f, isFunc := p.(ProcessorFunc)
	return p == nil || isFunc && f == nil
}

// A Logger takes a message and alternating keys and values, as *slog.Logger
// does. It is called from many goroutines. It is never given keys, values or
// credentials, unless the processor puts them in its errors.
type Logger interface {
	Debug(msg string, args ...any)
	Info(msg string, args ...any)
	Warn(msg string, args ...any)
	Error(msg string, args ...any)
}

// An Ordering says which messages may not run at the same time. The promise
// holds within one Consumer: a call that was cut short may overlap the next
// owner's, and a replay takes a key back to older messages. It is Unordered,
// ByPartition or ByKey. See [worker.Ordering].
type Ordering = worker.Ordering

const (
	// Unordered lets any batches run at once.
	Unordered = worker.Unordered
	// ByPartition starts a message only after every earlier message of its
	// partition is settled or ahead of it in the same batch.
	ByPartition = worker.ByPartition
	// ByKey does the same for each key of a partition. Nil keys are unordered.
	ByKey = worker.ByKey
)

// BatchBy says what one batch may hold.
type BatchBy int

const (
	// Mixed lets partitions that have less than a batch each share one.
	Mixed BatchBy = iota
	// PerTopic lets only partitions of one topic share a batch.
	PerTopic
	// PerPartition gives each batch the messages of one partition.
	PerPartition
)

// Rebalance is how a group moves partitions between its members.
// docs/rebalancing.md has the steps from one to another.
type Rebalance int

const (
	// Eager stops every partition of the group until the slowest member has drained.
	Eager Rebalance = iota
	// Cooperative drains only the partitions that move.
	Cooperative
	// ServerSide does the same with the protocol of KIP-848, in which the broker
	// assigns the partitions and sets the session timeout. It needs Kafka 4.0 or later.
	ServerSide
)

// RetryForever is the MaxRetry that retries a batch until it succeeds or fails permanently.
const RetryForever = -1

type (
	// A BatchError is a processor's answer that names the messages that failed. Only
	// those are retried or given up on. Begin with its zero value, Add each failure, and
	// return its Err, which is nil if there was none. See [worker.BatchError].
	BatchError = worker.BatchError
	// A Failure is a message that has been given up on: Message, Err and Attempts. See [worker.Failure].
	Failure = worker.Failure
	// A PanicError is the Value and Stack of a processor's panic. See [worker.PanicError].
	PanicError = worker.PanicError
)

// Permanent marks err as one that a retry cannot mend, for a whole batch or for
// one message of a BatchError. It returns nil for nil. A call that fails so as a whole
// is bisected, to find the messages at fault: see WithBisect.
func Permanent(err error) error { return worker.Permanent(err) }

// ErrNotAttempted names, in a BatchError, a message that the call has left out, for instance
// because it follows a failed one. The message runs again, at no cost in attempts.
var ErrNotAttempted = worker.ErrNotAttempted

// Throttled marks err as the sink's wish for a pause, such as a 429 with a Retry-After.
// No call of the Consumer starts for d, or for the usual retry pause if d is not positive,
// and then the calls come back gradually. The messages run again, at the cost of no
// attempt. It may be wrapped, or be one message's error in a BatchError, and outweighs
// Permanent. It is an error even if err is nil, so that a refused batch is never settled.
func Throttled(err error, d time.Duration) error { return worker.Throttled(err, d) }

// Fatal marks err as one that no message causes and no retry mends, such as revoked
// credentials. Returned by a processor or a dead-letter function, also wrapped or in a
// BatchError, it settles nothing of that call, and no other call starts. The consumer gives the
// running ones DrainTimeout, commits, and leaves the group; Run and Stop return err. Like
// Throttled, it is an error even if err is nil.
func Fatal(err error) error { return worker.Fatal(err) }

// ErrorsOf is for a processor that wraps another. If err says what became of each of msgs, as nil
// and a BatchError do, it returns their errors in order, nil for each success. If err fails the
// call as a whole, ok is false. That includes a BatchError that names some other message: join
// it with an error of your own, or the consumer would take it for an answer about its batch.
func ErrorsOf(err error, msgs []kafka.Message) (each []error, ok bool) {
	return worker.ErrorsOf(err, msgs)
}

// IsPermanent reports whether err is, or wraps, an error from Permanent. A joined
// error is permanent only if all its branches are.
func IsPermanent(err error) bool { return worker.IsPermanent(err) }
