// Package sink is a processor that misbehaves by a seeded plan, and records what
// it does for package check.
package sink

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/check"
)

// A Plan gives the chances, from 0 to 1, of each misbehaviour.
type Plan struct {
	Seed              uint64
	Salt              uint64        // varies every fault but poison, which belongs to the message
	Latency, Straggle time.Duration // of any call at most, and of a straggler
	Stragglers        float64
	Deaf              bool       // ignore the context
	Deadly            *check.Ref // a call that has this message ends the process
	HoldFirst         bool       // never finish the batch with offset 0

	// Until StuckUntil, the sink refuses every message of partition Stuck: by name,
	// or with StuckWhole by failing any call that has one.
	Stuck      int
	StuckUntil time.Time
	StuckWhole bool

	Errors, Panics float64 // for each call
	Throttles      float64 // likewise
	Partial        float64 // for each message: a passing failure in a BatchError
	Poison         float64 // for each message: a failure on every attempt
	Unnamed        bool    // poison fails the whole batch, and is found by bisection
	Bare           bool    // nothing takes failed messages, so poison ends when the other faults do
	OffsetIDs      bool    // without Repeatable, write each call under an id made of its first and last offset
	Handler        bool    // give up to an error handler instead of a dead-letter function
}

// DeadlyExit is the exit code of a process that has met Plan.Deadly.
const DeadlyExit = 3

// A Recorder takes what a sink does.
type Recorder interface {
	// Began returns what records the end of the call.
	Began(refs []check.Ref) (ended func(cutShort bool))
	Settled(refs []check.Ref, cutShort bool)
	Saw(refs []check.Ref, sums []uint32)
	Convicted(check.Ref)
	Identified(check.Batch, []check.Ref)
	Inserted(id string, refs []check.Ref, cutShort bool)
}

// Direct records into a History.
type Direct struct {
	*check.History
	Consumer string
}

// Began implements Recorder.
func (d Direct) Began(refs []check.Ref) func(bool) {
	call := d.History.Began(d.Consumer, refs)
	return func(cutShort bool) { d.Ended(call, cutShort) }
}

// Lanes returns the checker's name for an Ordering.
func Lanes(o kqbatch.Ordering) check.Lanes {
	return map[kqbatch.Ordering]check.Lanes{kqbatch.ByPartition: check.PartitionLanes, kqbatch.ByKey: check.KeyLanes}[o]
}

// A Sink is a kqbatch.BatchProcessor.
type Sink struct {
	Plan
	Ordering kqbatch.Ordering
	Recorder Recorder
	Calm     atomic.Bool // ends every fault but poison
	Revoked  atomic.Bool // has every call answer with Fatal

	mu    sync.Mutex
	calls map[check.Ref]uint64

	unwritten sync.Map // the ids that are known to have had no write
}

var (
	errPassing = errors.New("a passing failure")
	errPoison  = kqbatch.Permanent(errors.New("poison"))
)

// CutShort reports whether the consumer has cancelled a call.
func CutShort(ctx context.Context) bool {
	if batch, ok := ctx.Value(batchContext{}).(context.Context); ok {
		ctx = batch
	}
	return errors.Is(ctx.Err(), context.Canceled)
}

// batchContext keys the context of a batch. That of an attempt which has timed
// out no longer shows a cancellation.
type batchContext struct{}

func (s *Sink) dice(ref check.Ref, round uint64) *rand.Rand {
	return rand.New(rand.NewPCG(s.Seed+round*0x9e3779b97f4a7c15, uint64(ref.ID)<<40^uint64(ref.Offset)*0xbf58476d1ce4e5b9))
}

// callDice depend on the batch and its attempt, not on the order of calls.
func (s *Sink) callDice(first check.Ref) *rand.Rand {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.calls == nil {
		s.calls = map[check.Ref]uint64{}
	}
	s.calls[first]++
	return s.dice(first, s.Salt<<32+s.calls[first])
}

// ProcessBatch implements kqbatch.BatchProcessor.
func (s *Sink) ProcessBatch(ctx context.Context, msgs []kafka.Message) error {
	refs := check.Refs(msgs...)
	ended := s.Recorder.Began(refs)
	defer func() { ended(CutShort(ctx)) }()
	defer clear(msgs) // a processor may spoil its slice
	// At the end of the call, when a buffer that was recycled too soon has had the most time to change.
	defer func() { s.Recorder.Saw(refs, check.Sums(msgs...)) }()

	id, fresh := s.identify(ctx, refs)
	if s.Deadly != nil && slices.Contains(refs, *s.Deadly) {
		os.Exit(DeadlyExit)
	}
	if s.Revoked.Load() {
		return kqbatch.Fatal(errors.New("the credentials are revoked"))
	}
	dice := s.callDice(refs[0])
	chance := func(p float64) bool { return dice.Float64() < p && !s.Calm.Load() }
	pause := time.Duration(dice.Int64N(int64(s.Latency) + 1))
	if chance(s.Stragglers) {
		pause = s.Straggle
	}
	if s.HoldFirst && refs[0].Offset == 0 {
		pause = time.Hour
	}
	done := ctx.Done()
	if s.Deaf {
		done = nil
	}
	select {
	case <-time.After(pause):
	case <-done:
		return ctx.Err()
	}
	cured := s.Bare && s.Calm.Load()
	poisoned := func(ref check.Ref) bool { return s.Poison > 0 && !cured && s.dice(ref, 0).Float64() < s.Poison }
	stuck := func(m kafka.Message) bool { return m.Partition == s.Stuck && time.Now().Before(s.StuckUntil) }
	switch {
	case s.StuckWhole && slices.ContainsFunc(msgs, stuck):
		return errPassing
	case chance(s.Panics):
		panic("a planned panic")
	case chance(s.Errors):
		return errPassing
	case s.Throttles > 0 && chance(s.Throttles):
		return kqbatch.Throttled(errPassing, time.Duration(dice.IntN(3))*400*time.Millisecond)
	case s.Unnamed && slices.ContainsFunc(refs, poisoned):
		return errPoison
	}
	if id != "" {
		err := s.insert(ctx, id, msgs, func(i int) error {
			switch {
			case poisoned(refs[i]):
				return errPoison
			case stuck(msgs[i]), fresh && chance(s.Partial):
				return errPassing
			}
			return nil
		})
		if err == nil && chance(s.Errors) { // the answer is lost
			return errPassing
		}
		return err
	}

	var (
		failures kqbatch.BatchError
		written  []check.Ref
		broken   = map[lane]bool{}
	)
	for i, m := range msgs {
		l, ordered := s.lane(m)
		switch {
		case poisoned(refs[i]):
			failures.Add(m, errPoison)
			broken[l] = ordered
		case stuck(m), chance(s.Partial):
			failures.Add(m, errPassing)
			broken[l] = ordered
		case !broken[l]: // what follows a failure in its lane is not settled: it must come again
			written = append(written, refs[i])
		}
	}
	s.Recorder.Settled(written, CutShort(ctx))
	return &failures
}

type lane struct {
	partition int
	key       string
	keyed     bool
}

func (s *Sink) lane(m kafka.Message) (l lane, ordered bool) {
	if s.Ordering == kqbatch.ByKey {
		return lane{m.Partition, string(m.Key), m.Key != nil}, m.Key != nil
	}
	return lane{partition: m.Partition}, s.Ordering == kqbatch.ByPartition
}

// Options returns the options that settle what the sink gives up on.
func (s *Sink) Options() []kqbatch.Option {
	var opts []kqbatch.Option
	switch {
	case s.Bare:
	case s.Handler:
		opts = append(opts, kqbatch.WithErrorHandler(func(ctx context.Context, m kafka.Message, _ error) {
			s.Recorder.Saw(check.Refs(m), check.Sums(m))
			s.Recorder.Settled(check.Refs(m), CutShort(ctx))
		}))
	default:
		opts = append(opts, kqbatch.WithDeadLetter(s.deadLetter))
	}
	if s.Deaf {
		opts = append(opts, kqbatch.WithHooks(kqbatch.Hooks{OnBatchStart: func(ctx context.Context, _ kqbatch.BatchStart) context.Context {
			return context.WithValue(ctx, batchContext{}, ctx)
		}}))
	}
	if s.Unnamed && !s.Bare {
		opts = append(opts, kqbatch.WithBisect(1<<20))
	}
	return opts
}

func (s *Sink) deadLetter(ctx context.Context, failures []kqbatch.Failure) error {
	var msgs []kafka.Message
	for _, f := range failures {
		msgs = append(msgs, f.Message)
	}
	refs := check.Refs(msgs...)
	s.Recorder.Saw(refs, check.Sums(msgs...))
	if s.callDice(refs[0]).Float64() < s.Errors && !s.Calm.Load() {
		return errPassing
	}
	for i, f := range failures {
		if strings.Contains(f.Err.Error(), "ended the process") {
			s.Recorder.Convicted(refs[i])
		}
	}
	s.Recorder.Settled(refs, CutShort(ctx))
	return nil
}
