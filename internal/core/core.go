// Package core makes every decision of a worker: what is fetched, batched, run,
// retried, given up on and committed. It is plain data, with no goroutine,
// context, clock or logger, and the same events always give the same effects.
//
// The caller reports events through the methods of Core, then calls Advance and
// performs what that returns, and calls it again no later than Deadline.
//
// ledger.go has the argument that no commit passes an unsettled message.
// intake.go shares out memory, dispatch.go calls and the window, and pass.go keeps
// calls to what the sink takes. batch.go and verdict.go follow a batch until it is settled, and drain.go ends leases.
// operate.go has pauses and seeks, and crash.go the hunt for a message that ends the process.
package core

import (
	"time"

	"github.com/kqbatch/kqbatch/internal/flow"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/source"
	"github.com/kqbatch/kqbatch/ordered"
)

// A Scope is what one batch may hold.
type Scope int

// The scopes, from the widest.
const (
	Mixed Scope = iota
	PerTopic
	PerPartition
)

// Config is a worker's settings, validated and with their defaults applied.
type Config struct {
	// Eager commits the prefix as soon as it grows.
	// Clamped goes with Eager, one processor and a window of one.
	Eager, Clamped bool
	SkipFinished   bool
	Order          resume.Order
	Scope          Scope

	ChunkSize, ChunkBytes  int
	BufferLen, BufferBytes int
	Processors, Window     int

	FlushInterval, CommitInterval, StallTimeout time.Duration
	// A rebalance allows running batches DrainTimeout, and then the last commit CommitGrace.
	DrainTimeout, CommitGrace time.Duration
	// CancelGrace is how long a Canceled message waits for a stop, before it is given up on.
	CancelGrace time.Duration

	// CanGiveUp says that something takes the messages that are given up on. Without that,
	// they are retried for ever.
	CanGiveUp    bool
	MaxRetry     int // negative for no limit
	MaxBad       int // 0 for no bisection
	PanicAsError bool
	CrashLimit   int
	// AwaitEnd keeps a batch's processor, and its last messages unsettled, from
	// its End until Ended.
	AwaitEnd bool
	Limited  bool // each call needs a Permit

	// Hash gives a key its lane. Two keys that collide only wait for each other.
	Hash func(key []byte) uint64
	// TooManyBad turns a permanent error into the ordinary one for a batch that is past MaxBad.
	TooManyBad func(error) error
	ErrCrashed error // for a message that has ended the process
}

// A Core is the state of one worker. It is not safe for concurrent use.
type Core struct {
	cfg    Config
	totals Totals

	leases  []*lease // live ones, by topic and partition
	byID    map[record.Partition]*lease
	lanes   map[record.Partition]*lanes
	streams uint64 // the last number given to a stream
	stirred []*lease

	intake
	dispatcher
	passage
	ledger
	operator
	hunter
	drain drain

	ends map[record.Partition]int64 // nil unless the worker is to stop at them

	batches []*Batch // those that are not over, oldest first
	watchAt time.Time
	pace    pace

	wake        time.Time
	ready, last Ready
}

// Totals count from New.
type Totals struct{ Messages, Batches, Failed, Retries, Commits, Expired int64 }

// New returns a core that has no partition.
func New(cfg Config, seat *flow.Client) *Core {
	c := &Core{cfg: cfg, byID: map[record.Partition]*lease{}, lanes: map[record.Partition]*lanes{}}
	c.queue = ordered.New[*lease]()
	c.seat = seat
	c.metadataLimit = resume.MaxLen
	return c
}

// Ready is the effects that the caller is to perform, in the order of the fields.
type Ready struct {
	Notices []Notice
	Cancels []*Batch // end the context of the call or the giving up that is in progress
	Demands []source.FetchCredit

	Permits  []Permit  // answer each with Permitted
	Calls    []Call    // with Returned
	GiveUps  []GiveUp  // with GaveUp
	Backoffs []Backoff // with Rest
	Ends     []End     // with Ended, if Config.AwaitEnd is set

	Commit        []source.Position // answer with Committed
	CommitHasNews bool              // Commit does more than renew what is stored
	Freed         []*record.Block   // no step has a record of them, or will
	Sought        []*Seek           // that are over
	Released      *Released
}

// Advance makes every decision that the state allows. Its result is valid until
// the next call.
func (c *Core) Advance(now time.Time) *Ready {
	c.wake, c.gate = time.Time{}, c.seat.State(now)
	c.steerDrain(now)
	c.steerSeeks(now)
	c.steerTrial(now)
	c.watch(now)
	c.absorb()
	c.acquit()
	c.dispatch(now)
	c.absorb()
	c.commit(now)
	c.finishDrain(now)
	c.endSeeks(func(s *Seek) bool { return s.lease.ended })
	c.excuse(now)
	c.shed()
	c.review()
	if len(c.batches) > 0 {
		c.wakeAt(c.watchAt)
	}

	spent := c.last
	c.last = c.ready
	c.ready = Ready{Demands: spent.Demands[:0], Calls: emptied(spent.Calls), Ends: emptied(spent.Ends), Freed: emptied(spent.Freed)}
	return &c.last
}

func emptied[T any](s []T) []T {
	clear(s)
	return s[:0]
}

// Deadline returns the time at which Advance has more to do, unless an event comes first.
func (c *Core) Deadline() (time.Time, bool) { return c.wake, !c.wake.IsZero() }

func (c *Core) wakeAt(at time.Time) { c.wake = earliest(c.wake, at) }

// due reports whether at has come, and otherwise sets the deadline for it.
func (c *Core) due(now, at time.Time) bool {
	if now.Before(at) {
		c.wakeAt(at)
		return false
	}
	return true
}

// earliest takes the zero time as never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

func (c *Core) notify(n Notice) { c.ready.Notices = append(c.ready.Notices, n) }
