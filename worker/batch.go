package worker

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"time"

	"github.com/kqbatch/kqbatch/accumulator"
	"github.com/kqbatch/kqbatch/ordered"
)

// An outcome is how a batch ended. The zero value commits nothing.
type outcome int

const (
	cutShort outcome = iota
	settled
	waived // settled after a panic in default mode: it earns no commit of its own
)

// A batch runs on its own goroutine, and holds a processor until it has an outcome.
type batch struct {
	accumulator.Batch[run]
	g       *generation
	ticket  *ordered.Ticket[*partition]
	extents []extent
	started time.Time
	stalled bool // logged as such; the loop's to set

	ended    atomic.Bool // the loop hears of it only within a generation
	attempts atomic.Int32
	lastErr  atomic.Pointer[error]

	// The batch's goroutine owns these until it reports.
	ctx     context.Context
	hookCtx []context.Context // what each of the hooks returned
	givenUp int
	outcome outcome
}

// A result is what a call into user code came to.
type result struct {
	err      error
	panicked bool // err is a *PanicError
}

// protect calls f and then next, even if f panics or ends its goroutine.
func protect(f func() error, next func(result)) {
	res := result{panicked: true}
	defer func() {
		if res.panicked {
			value := recover()
			if value == nil {
				value = "runtime.Goexit"
			}
			res.err = &PanicError{Value: value, Stack: debug.Stack()}
		}
		next(res)
	}()
	res = result{err: f()}
}

// guard is protect for a caller that has to survive f.
func guard(f func() error) result {
	results := make(chan result, 1)
	go protect(f, func(res result) { results <- res })
	return <-results
}

// shield calls user code whose panic changes nothing but the log.
func (w *Worker) shield(what string, f func()) {
	w.logPanic(what, guard(func() error { f(); return nil }))
}

func (w *Worker) logPanic(what string, res result, args ...any) {
	if p := (*PanicError)(nil); res.panicked && errors.As(res.err, &p) {
		w.monitor.totals.panics.Add(1)
		w.log.Error(what+" panicked", append(args, "panic", p.Value, "stack", string(p.Stack))...)
	}
}

func (b *batch) run() {
	b.ctx = b.g.work
	b.startHooks()
	if !b.g.gate.pass(b.g.steady) { // Pause returned after the dispatch
		b.report()
		return
	}
	protect(func() error { return b.call(b.Items) }, func(first result) {
		switch {
		case b.cut():
		case first.err == nil:
			b.outcome = settled
		default:
			b.outcome = b.settle(first)
		}
		b.report()
	})
}

// cut reports whether we have cancelled the work.
func (b *batch) cut() bool { return b.g.work.Err() != nil }

// call makes one attempt.
func (b *batch) call(runs []run) error {
	if b.cut() {
		return context.Canceled
	}
	b.attempts.Add(1)
	cfg := &b.g.cfg
	if cfg.ProcessTimeout == 0 {
		return probed(cfg.Process(b.ctx, materialize(runs)))
	}
	ctx, cancel := context.WithTimeout(b.ctx, cfg.ProcessTimeout)
	defer cancel()
	err := probed(cfg.Process(ctx, materialize(runs)))
	if _, partial := named(err, false); err != nil && !partial && ctx.Err() != nil {
		return ordinary(fmt.Errorf("ProcessTimeout of %v has passed: %w", cfg.ProcessTimeout, err))
	}
	return err
}

func (b *batch) report() {
	defer b.g.calls.Done()
	if b.outcome == cutShort {
		b.g.log.Warn("a batch was cut short and will be delivered again", "offsets", describe(b.extents))
	} else {
		b.g.monitor.totals.messages.Add(int64(count(b.Items)))
		b.g.monitor.totals.batches.Add(1)
	}
	b.endHooks()
	b.ended.Store(true)
	b.g.done <- b
}

func (b *batch) err() error {
	if err := b.lastErr.Load(); err != nil {
		return *err
	}
	return nil
}

// describe names partitions and offsets for a log line: "orders/3 100-299".
func describe(extents []extent) string {
	parts := make([]string, len(extents))
	for i, e := range extents {
		parts[i] = fmt.Sprintf("%s/%d %d-%d", e.partition.id.Topic, e.partition.id.ID, e.first, e.last)
	}
	return strings.Join(parts, ", ")
}
