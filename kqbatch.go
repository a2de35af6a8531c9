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

	"github.com/segmentio/kafka-go"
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
