// Package sched shares a worker's processors and commit window among its partitions. It says from
// which partitions the next batch is cut, and whether a retry may start.
//
// The caller describes each partition with a Status whenever that changes. The scheduler keeps the
// partitions in queues by what they offer, so a decision costs no more for thousands than for a few.
//
// share.go has the fair shares, next.go the choice of a batch, and outage.go the rule for a sink that is down.
package sched

import (
	"time"

	"github.com/kqbatch/kqbatch/internal/alarm"
	"github.com/kqbatch/kqbatch/internal/record"
)

// A Scope is what one batch may hold.
type Scope int

// The scopes, from the widest.
const (
	Mixed Scope = iota
	PerTopic
	PerPartition
)

// Config is validated.
type Config struct {
	Processors, Window    int
	ChunkSize, ChunkBytes int
	Scope                 Scope
	ByKey                 bool
	// Ahead, if it is set, says that a batch is cut before it has a processor. A partition may have so
	// many full ones waiting for each processor that it is using.
	Ahead int
}

// A Status is what the scheduler must know of a partition.
type Status struct {
	// Count and Bytes measure the messages that could go into a batch now. If they are not Full, they
	// are a partial batch, which is due at FlushAt.
	Count, Bytes int
	Full         bool
	FlushAt      time.Time

	Waiting  int  // admitted messages, with those whose lane is busy
	Inbox    bool // more have been fetched, and wait to be admitted
	Lagging  bool // more are at the broker
	Complete bool // no more will come

	Draining      bool
	Stopped       bool // no call may start
	Isolated      bool // its calls run alone, one batch at a time
	Degraded      bool // it is stuck or isolated
	CommitFailing bool

	Slots int // of the window
	// Jammed says that only a waiting message holds its commit back, so that running that message
	// is what frees the window. The window may go one over for it.
	Jammed bool
}

// growing reports whether a partial batch is only the start of a backlog.
func (s *Status) growing() bool { return !s.Draining && (s.Lagging || s.Inbox) }

// Conditions are what a decision must know of the worker as a whole.
type Conditions struct {
	Now       time.Time
	Width     int  // the most calls that it could have now
	AllBusy   bool // it has that many
	FreeSlots int  // of the window; -1 if that is one over
	// DrainOpen says that a partition which is draining may begin a batch.
	DrainOpen bool
	// The buffer has no room in which a partial batch could grow: of a healthy partition, and of a stuck one.
	HealthyFull, StuckFull bool
}

// A Scheduler is not safe for concurrent use.
type Scheduler struct {
	cfg   Config
	alarm *alarm.Alarm

	partitions int
	withWork   int       // of those, the ones that have messages, here or at the broker
	warmUntil  time.Time // until then all count as having work: a first fetch may be on its way
	steps      uint64    // started so far
	arrivals   uint64

	queues
	Outage
}

const warmUp = time.Second

// New returns a scheduler that sets wake for the time at which a decision could change.
func New(cfg Config, wake *alarm.Alarm) *Scheduler {
	return &Scheduler{cfg: cfg, alarm: wake, queues: newQueues()}
}

// A Partition is the scheduler's part of one ownership of a partition.
type Partition struct {
	id      record.Partition
	status  Status
	closed  bool
	hasWork bool

	active  int    // batches with unsettled messages of it
	running int    // of those, the ones that have a processor
	failed  int    // of those, the ones that have had a failure
	served  uint64 // the last step that it was given
	arrival uint64 // orders the partitions by when their waiting messages began

	concurrencyCap int  // one more than the calls that it had running at its last success
	failing        bool // a first call has failed for its messages, and none has succeeded since

	pool    *pool    // nil if it shares no batch
	queues  []*queue // that it is in
	unfiled bool
}

// Open adds a partition.
func (s *Scheduler) Open(id record.Partition) *Partition {
	s.partitions++
	return &Partition{id: id, pool: s.joinPool(id.Topic)}
}

// ExpectFetches keeps every partition's share free for a moment, after an assignment.
func (s *Scheduler) ExpectFetches(now time.Time) { s.warmUntil = now.Add(warmUp) }

// Close removes a partition. Its batches may still be counted out.
func (s *Scheduler) Close(p *Partition) {
	s.Update(p, Status{})
	s.leavePool(p)
	p.closed = true
	s.partitions--
}

// ID returns the partition's name.
func (p *Partition) ID() record.Partition { return p.id }

// Active returns the number of batches that have unsettled messages of the partition.
func (p *Partition) Active() int { return p.active }

// Running returns how many of those have a processor.
func (p *Partition) Running() int { return p.running }

// HasFailedBatch reports whether any of those has had a failure.
func (p *Partition) HasFailedBatch() bool { return p.failed > 0 }

// Update takes a partition's new status.
func (s *Scheduler) Update(p *Partition, status Status) {
	if p.closed {
		return
	}
	s.unfile(p)
	if p.status.Waiting == 0 && status.Waiting > 0 {
		s.arrivals++
		p.arrival = s.arrivals
	}
	p.status = status
	if p.hasWork {
		s.withWork--
	}
	backlog := status.Lagging && !status.Draining
	p.hasWork = !status.Stopped && (backlog || status.Inbox || status.Waiting > 0)
	if p.hasWork {
		s.withWork++
	}
}

// Count adds a batch to those of a partition, or with a delta of -1 takes it away.
func (s *Scheduler) Count(p *Partition, delta int, running, failed bool) {
	s.unfile(p)
	p.active += delta
	if running {
		p.running += delta
	}
	if failed {
		p.failed += delta
	}
}

// NextStep returns the number of a step that takes a processor. Pass it to Served.
func (s *Scheduler) NextStep() uint64 {
	s.steps++
	return s.steps
}

// Served says that a step has messages of a partition.
func (s *Scheduler) Served(p *Partition, step uint64) {
	s.unfile(p)
	p.served = step
}

// Succeeded says that a call has written messages of the partition. That call must not be counted as running.
func (p *Partition) Succeeded() {
	p.failing = false
	p.concurrencyCap = p.running + 2
}

// Failed says that the first call of a batch has failed for messages of the partition.
func (p *Partition) Failed() {
	p.failing = true
	p.concurrencyCap = 0
}
