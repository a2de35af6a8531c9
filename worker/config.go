// Package worker is the event loop of one group member. It has nothing that a program needs, and
// cannot be used from outside this module: use package kqbatch.
//
// Every decision is made in internal/core. This package has the goroutines, timers and contexts
// around it. loop.go follows the member's sessions, and turn.go feeds the core and performs its
// effects. call.go makes one attempt, and giveup.go hands on the messages that have failed.
package worker

import (
	"context"
	"hash/maphash"
	"math/rand/v2"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/call"
	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/flow"
	"github.com/kqbatch/kqbatch/internal/logs"
)

// Config is kqbatch's configuration, validated and with its defaults applied.
type Config struct {
	core.Config // without the fields that decisions fills in

	Group    string
	Ordering int // as kqbatch numbers it
	Log      *logs.Logger
	Limiter  *flow.Limiter // the same for every worker of a consumer
	Halt     func(error)   // stops the consumer for a Fatal error, and does not wait
	// Stopping reports whether the program has asked for a stop. If so, the stop context of Run has ended.
	Stopping func() bool

	// These call user code, and so may panic. All but Process may be nil.
	Process      func(context.Context, Input) Answer
	RateLimiter  func(ctx context.Context, messages int) error
	Backoff      func(attempt int, err error) time.Duration
	ErrorHandler func(context.Context, kafka.Message, error)
	// DeadLetter may, with an error, list the failures that it did store.
	DeadLetter func(context.Context, []Failure) (stored []int, err error)
	Observers  []Observer

	ErrorConcurrency int
	RetryInterval    time.Duration

	// These know the kinds of error that kqbatch defines.
	IsFatal, IsPermanent func(error) bool
	PanicError           func(value any, stack []byte) error

	Reuse bool // buffers
	// CheckBytes stops the consumer if a failed call has changed the bytes of its messages. With
	// Reuse it also overwrites each buffer once it is free, so that a processor which keeps one fails.
	CheckBytes bool

	// For package kqtest.
	NoHolds bool // Backoff says how long Throttled holds
	GaveUp  func(m kafka.Message, err error, attempts int)
}

// An Input is what one call is made with.
type Input struct {
	Messages []kafka.Message // which the processor may change
	Runs     []buffer.Run    // that they were made from
	Pushes   *call.Pushes
}

// An Answer is what one call came to.
type Answer struct {
	core.Result
	HoldCause error // if the sink asks for a pause
	UsualHold bool  // that pause is the one before a retry, at least
}

// A Failure is a message that has been given up on.
type Failure struct {
	Message  kafka.Message
	Err      error
	Attempts int
}

func (cfg Config) decisions() core.Config {
	seed := maphash.MakeSeed()
	c := cfg.Config
	c.AwaitEnd = len(cfg.Observers) > 0
	c.RateLimited = cfg.RateLimiter != nil
	c.CanGiveUp = cfg.ErrorHandler != nil || cfg.DeadLetter != nil || cfg.GaveUp != nil
	c.Hash = func(key []byte) uint64 { return maphash.Bytes(seed, key) }
	c.Random = rand.Uint64 // which the runtime seeds from the system's entropy
	return c
}
