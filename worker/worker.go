package worker

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/flow"
	"github.com/kqbatch/kqbatch/internal/logs"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// A Worker consumes one member's partitions, session after session.
type Worker struct {
	id      int
	cfg     Config
	log     *logs.Logger
	member  source.Member
	permits *flow.Client

	events  chan event    // from the goroutines that the loop has started
	changed chan struct{} // wakes the loop
	// As the core has them.
	paused           atomic.Bool
	pausedPartitions atomic.Pointer[func(record.Partition) bool]

	panics, deadLetters atomic.Int64
	kept                atomic.Pointer[Snapshot]
	callers             sync.Map // the Caller of each goroutine that runs user code

	// mu lets other goroutines see and steer the worker. It is never held while
	// user code or the broker is called.
	mu       sync.Mutex
	core     *core.Core
	tasks    map[*core.Batch]*task
	seeks    map[*core.Seek]chan<- core.SeekResult
	deadline time.Time // of the stop
	cutoff   time.Time // of the calls, before the deadline
	status   Status
}

// An event reports to the core. It runs on the loop, under the worker's lock.
type event func(now time.Time)

// maxReserve is the most of a stop's time that is kept for the last commit and the leave.
const maxReserve = time.Second

// New returns a worker that has not started.
func New(id int, cfg Config, member source.Member) *Worker {
	w := &Worker{
		id: id, cfg: cfg, log: cfg.Log, member: member, tasks: map[*core.Batch]*task{}, seeks: map[*core.Seek]chan<- core.SeekResult{},
		events: make(chan event, cfg.Processors), changed: make(chan struct{}, 1), status: Status{State: joining},
	}
	w.core = core.New(cfg.decisions())
	w.permits = cfg.Limiter.Client(w.wake)
	w.keepSnapshot(time.Now())
	return w
}

// Run consumes until stop ends, and then drains. work supplies the values of the
// processor's context; end it only together with Abort.
//
// Run calls drained exactly once, with the error that ended it if any. The worker
// keeps its partitions until drained returns, and then calls leave. Run returns
// when the calls that were cut short have.
func (w *Worker) Run(stop, work context.Context, drained func(error), leave func()) {
	l := &loop{Worker: w, stop: stop, work: work, values: context.WithoutCancel(work), idle: make(chan job), timer: time.NewTimer(time.Hour)}
	defer close(l.idle)
	defer l.timer.Stop()
	err := l.consume()
	var leaving sync.WaitGroup
	leaving.Go(func() {
		drained(err)
		if l.src != nil {
			l.src.Close()
		}
		w.setState(stopped)
		leave()
	})
	for l.pending > 0 {
		l.step(l.receive(<-w.events))
	}
	leaving.Wait()
}

// StopBy gives a stop its deadline. The calls get all but a fifth of the time, or
// all but maxReserve; the last commit and the leave share the rest.
func (w *Worker) StopBy(deadline time.Time) {
	w.steer(func() {
		if reserve := min(max(time.Until(deadline)/5, 0), maxReserve); w.deadline.IsZero() || deadline.Before(w.deadline) {
			w.cutoff = deadline.Add(-reserve)
			w.deadline = deadline.Add(-reserve / 2)
		}
	})
}

// Abort cancels the calls that are running. Run's work must have ended.
func (w *Worker) Abort() {
	w.steer(func() {
		for _, t := range w.tasks {
			t.cancel()
		}
	})
}

// steer changes the worker without waiting for its loop, so a hook may call it.
func (w *Worker) steer(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
	w.wake()
}

func (w *Worker) wake() {
	select {
	case w.changed <- struct{}{}:
	default:
	}
}

// unclean returns what a release left undone, or nil.
func (w *Worker) unclean(r *core.Released) error {
	if r.WithCuts > 0 {
		w.log.Warn("partitions are left with open ranges; their next owner must be Repeatable too", "partitions", r.WithCuts)
	}
	var errs []error
	if r.Cancelled > 0 {
		errs = append(errs, fmt.Errorf("the drain did not finish in time; %d batches were cut short, and will be delivered again: %w", r.Cancelled, context.DeadlineExceeded))
	}
	switch {
	case r.Uncommitted == 0:
	case r.Lost:
		errs = append(errs, fmt.Errorf("membership of the group was lost with work on %d partitions not committed", r.Uncommitted), r.CommitErr)
	default:
		err := errors.Join(fmt.Errorf("the last commit of %d partitions was not acknowledged", r.Uncommitted), r.CommitErr)
		w.log.Error("settled messages will be delivered again", "error", err)
		errs = append(errs, err)
		if r.Late {
			errs = append(errs, context.DeadlineExceeded)
		}
	}
	return errors.Join(errs...)
}
