// Package worker is the pipeline of one group member:
//
//	blocks → inbox → accumulator → dispatch → processors → ordered queue → commit
//
// Use it through package kqbatch, which re-exports the types that programs
// need. A Worker cannot be built from outside this module.
//
// Every decision is made in internal/core. This package is its edge: loop.go feeds
// it and performs its effects, task.go makes one attempt, flow.go waits for the sink's
// sake, and giveup.go hands messages to the dead-letter function and the error handler.
package worker

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/flow"
	"github.com/kqbatch/kqbatch/internal/logs"
	"github.com/kqbatch/kqbatch/internal/resume"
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
	core.Config // without the fields that decisions fills in
	Ordering    Ordering

	Name, Group string
	Process     func(context.Context, []kafka.Message) error
	Hooks       []Hooks
	Log         *logs.Logger
	Gate        *flow.Limiter // the same for every worker of a consumer
	Halt        func(error)   // stops the consumer for a Fatal error, and does not wait
	// Stopping reports whether the program has asked for a stop. If so, the stop context of Run has ended.
	Stopping func() bool
	Limiter  func(ctx context.Context, messages int) error

	Reuse, Spoil     bool // buffers; what is recycled
	CheckBytes       bool // stop if a failed call has changed them
	ProcessTimeout   time.Duration
	RetryInterval    time.Duration
	Backoff          func(attempt int, err error) time.Duration
	ErrorHandler     func(context.Context, kafka.Message, error)
	ErrorConcurrency int
	// DeadLetter may, with an error, list the failures that it did store.
	DeadLetter func(context.Context, []Failure) (stored []int, err error)

	// For package kqtest.
	NoHolds bool // Backoff says how long Throttled holds
	GaveUp  func(m kafka.Message, err error, attempts int)
}

func (cfg Config) decisions() core.Config {
	c := cfg.Config
	seed := maphash.MakeSeed()
	c.Order = map[Ordering]resume.Order{ByKey: resume.ByKey, ByPartition: resume.ByPartition}[cfg.Ordering]
	c.AwaitEnd = len(cfg.Hooks) > 0
	c.RateLimited = cfg.Limiter != nil
	c.CanGiveUp = cfg.ErrorHandler != nil || cfg.DeadLetter != nil || cfg.GaveUp != nil
	c.Hash = func(key []byte) uint64 { return maphash.Bytes(seed, key) }
	c.TooManyBad = func(err error) error {
		return ordinary(fmt.Errorf("more than %d messages of the batch fail: %w", c.MaxBad, err))
	}
	c.ErrCrashed = Permanent(errors.New("the message has ended the process twice while it ran alone"))
	return c
}
