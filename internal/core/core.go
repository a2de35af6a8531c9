// Package core connects the decisions of a worker. It is plain data, with no goroutine, context,
// clock, lock or logger, so the same events always give the same effects.
//
// It has two state machines, for a partition and for a batch. The policies that they consult are
// packages of their own: offsets, commit, buffer, sched, retry, quarantine, cuts and resume. Read:
//
//   - settle.go, the only file that acknowledges or skips offsets, and so decides what is committed
//   - partition.go and batch.go, the state machines
//   - dispatch.go and call.go, how a batch begins and gets its calls
//   - commit.go, drain.go, operate.go (pauses and seeks), crash.go (CrashLimit), repeatable.go and watch.go
//
// The caller reports an event through a method of Core, and then takes a turn: Begin, then
// NextRequest until that has none, and then Finish, whose effects it performs. It takes another turn
// no later than Deadline. The workers of a consumer share one flow.Limiter, which the core never
// calls. The caller answers its requests from there, and passes its Reports on.
package core

import (
	"time"

	"github.com/kqbatch/kqbatch/internal/alarm"
	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/commit"
	"github.com/kqbatch/kqbatch/internal/flow"
	"github.com/kqbatch/kqbatch/internal/offsets"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/retry"
	"github.com/kqbatch/kqbatch/internal/sched"
	"github.com/kqbatch/kqbatch/internal/source"
	"github.com/kqbatch/kqbatch/internal/spans"
)

// Config is a worker's settings, validated and with their defaults applied.
type Config struct {
	// CommitAtOnce commits the finished prefix as soon as it grows. Clamped goes with CommitAtOnce, one
	// processor and a window of one.
	CommitAtOnce, Clamped bool
	SkipFinished          bool
	// Repeatable goes with PerPartition and Policy.Whole, and without SkipFinished, ByKey and CrashLimit.
	Repeatable bool
	Order      resume.Order
	Scope      sched.Scope

	ChunkSize, ChunkBytes  int
	BufferLen, BufferBytes int
	Processors, Window     int

	FlushInterval, CommitInterval, StallTimeout time.Duration
	// A rebalance allows running batches DrainTimeout, and then the last commit CommitGrace.
	DrainTimeout, CommitGrace time.Duration
	// CancelGrace is how long a Canceled message waits for a stop, before it is given up on.
	CancelGrace time.Duration

	retry.Policy
	CrashLimit int
	ErrCrashed error // for a message that has ended the process

	// AwaitEnd keeps a batch's processor, and its last messages unacknowledged, from its End until Ended.
	AwaitEnd    bool
	RateLimited bool // each call needs a RateWait first

	Hash   func(key []byte) uint64 // gives a key its lane
	Random func() uint64           // gives an ownership the number that its ids begin with
}

// ahead returns how many batches are cut ahead for each processor. Three cover two commits that
// each take as long as a call: the one in flight, and their own.
func (cfg *Config) ahead() int {
	switch {
	case !cfg.Repeatable:
		return 0
	case cfg.CommitInterval > 0:
		return max(3, cfg.Window/cfg.Processors)
	}
	return 3
}

// A Core is the state of one worker. It is not safe for concurrent use.
type Core struct {
	cfg     Config
	totals  Totals
	alarm   alarm.Alarm
	tracker *offsets.Tracker
	commits *commit.Committer
	buffer  *buffer.Buffer
	sched   *sched.Scheduler

	partitions []*partition // those that have not ended, by topic and number
	byID       map[record.Partition]*partition
	stale      []*partition // whose status has changed: see refresh
	batches    []*Batch     // those that are not over, oldest first

	calls    dispatcher
	drain    drain
	operator operator
	search   search
	watcher  watcher

	scratch      spans.Set
	ready, spare Ready
}

// Totals count from New.
type Totals struct{ Messages, Batches, Failed, Retries, Commits, Expired int64 }

// New returns a core that has no partition.
func New(cfg Config) *Core {
	c := &Core{cfg: cfg, tracker: offsets.New(), byID: map[record.Partition]*partition{}}
	c.calls.hung = map[record.Partition]int{}
	c.commits = commit.New(commit.Config{
		CommitAtOnce: cfg.CommitAtOnce, Interval: cfg.CommitInterval, Window: cfg.Window, MetadataLimit: resume.MaxLen,
		// Where nothing is cut ahead, that would leave a partition one batch in each interval.
		PaceBarriers: cfg.Repeatable && cfg.Processors > 1 && cfg.Order == resume.Unordered,
	}, &c.alarm)
	c.sched = sched.New(sched.Config{
		Processors: cfg.Processors, Window: cfg.Window, ChunkSize: cfg.ChunkSize, ChunkBytes: cfg.ChunkBytes,
		Scope: cfg.Scope, ByKey: cfg.Order == resume.ByKey, Ahead: cfg.ahead(),
	}, &c.alarm)
	limits := buffer.Config{
		ChunkSize: cfg.ChunkSize, ChunkBytes: cfg.ChunkBytes, BufferLen: cfg.BufferLen, BufferBytes: cfg.BufferBytes,
		FlushInterval: cfg.FlushInterval, ByPartition: cfg.Order == resume.ByPartition, Serial: cfg.Processors == 1,
		// Under ByKey, the keys that are busy decide a batch, and the log's end cannot tell when it is full.
		PerPartition: cfg.Scope == sched.PerPartition && cfg.Order != resume.ByKey,
	}
	if cfg.Order == resume.ByKey {
		limits.KeyHash = cfg.Hash
	}
	c.buffer = buffer.New(limits)
	return c
}

// Ready is the effects of a turn, which the caller performs in the order of the fields.
type Ready struct {
	Notices []Notice
	Cancels []*Batch // end the context of the step that is in progress

	RateWaits []RateWait // answer each with RateWaited
	Calls     []Call     // with Returned
	GiveUps   []GiveUp   // with GaveUp
	Backoffs  []Backoff  // with RetryAfter
	Ends      []End      // with Ended, if Config.AwaitEnd is set

	buffer.Effects
	Commit        []source.Position // answer with Committed
	CommitHasNews bool              // Commit does more than renew what is stored
	Sought        []*Seek           // that are over
	Released      *Released
}

// Begin starts a turn, given the shared limiter as it is now.
func (c *Core) Begin(now time.Time, limits flow.State) {
	c.alarm.Clear()
	c.calls.limits = limits
	c.steerDrain(now)
	c.steerSeeks(now)
	c.steerTrial(now)
	c.watch(now)
	c.collectReleased()
	c.forgive()
	c.beginDispatch()
}

// Finish ends a turn. Its result is valid until the next call.
func (c *Core) Finish(now time.Time) *Ready {
	c.endDispatch()
	c.collectReleased()
	c.commit(now)
	c.finishDrain(now)
	c.endSeeks(func(s *Seek) bool { return s.partition.state == ended })
	c.excuseWaiting(now)
	c.refresh()
	c.buffer.Compact()
	for _, p := range c.buffer.ToShed() {
		c.rewind(c.byID[p.ID()])
	}
	c.refresh()
	if len(c.batches) > 0 {
		c.alarm.Set(c.watcher.next)
	}
	c.ready.Effects = c.buffer.Effects()
	c.alarm.Set(c.buffer.Deadline())
	if bytes, oversized := c.buffer.Oversized(); oversized {
		c.warnOnce(OversizedBatch{bytes})
	}

	c.ready, c.spare = Ready{Calls: emptied(c.spare.Calls), Ends: emptied(c.spare.Ends)}, c.ready
	return &c.spare
}

// Deadline returns the time at which a turn has more to do, unless an event comes first.
func (c *Core) Deadline() (time.Time, bool) { return c.alarm.Next() }

func emptied[T any](s []T) []T {
	clear(s)
	return s[:0]
}
