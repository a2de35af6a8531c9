// Package worker is the pipeline of one group member:
//
//	blocks → inbox → accumulator → dispatch → processors → ordered queue → commit
//
// Use it through package kqbatch, which re-exports the types that programs
// need. A Worker cannot be built from outside this module.
//
// One goroutine owns all of a worker's state and never calls the processor or
// the broker; batches and commits run beside it and report back. intake.go
// decides what is dispatched, ledger.go what is committed, and settle.go when a
// batch counts as done.
package worker

import (
	"context"
	"fmt"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/logs"
)

// An Ordering says which messages may not run at the same time.
type Ordering int

const (
	// Unordered lets any batches run at once.
	Unordered Ordering = iota
	// ByPartition starts a message only after every earlier message of its
	// partition is settled or ahead of it in the same batch.
	ByPartition
	// ByKey does the same for each key of a partition. Nil keys are unordered.
	ByKey
)

func (o Ordering) String() string {
	if o < Unordered || o > ByKey {
		return fmt.Sprintf("Ordering(%d)", int(o))
	}
	return [...]string{"Unordered", "ByPartition", "ByKey"}[o]
}

// Config is kqbatch's configuration, validated and with its defaults applied.
type Config struct {
	Name, Group string
	Process     func(context.Context, []kafka.Message) error
	Hooks       []Hooks
	Log         *logs.Logger

	// Eager commits the prefix as soon as it grows, and never settles a panic.
	// Clamped mode is Eager with one processor and a window of one.
	Eager        bool
	SkipFinished bool
	Ordering     Ordering

	ChunkSize, ChunkBytes  int
	BufferLen, BufferBytes int // BufferBytes is what the prefetch leaves
	Processors, Window     int

	FlushInterval, ProcessTimeout, StallTimeout time.Duration
	// A rebalance allows running batches DrainTimeout, and then the last commit CommitGrace.
	DrainTimeout, CommitGrace time.Duration

	MaxRetry         int // negative for no limit
	RetryInterval    time.Duration
	Backoff          func(attempt int, err error) time.Duration
	MaxBad           int // 0 for no bisection
	PanicAsError     bool
	ErrorHandler     func(context.Context, kafka.Message, error)
	ErrorConcurrency int
	// DeadLetter may, with an error, list the failures that it did store.
	DeadLetter func(context.Context, []Failure) (stored []int, err error)
}
