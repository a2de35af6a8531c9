package worker

import (
	"context"
	"time"

	"github.com/kqbatch/kqbatch/internal/call"
	"github.com/kqbatch/kqbatch/internal/core"
)

// A task is the worker's side of a batch. One goroutine at a time has it.
type task struct {
	*Worker
	batch  *core.Batch
	origin Origin
	root   call.Context
	// The context is not a child of the consumer's: it must not end with a success,
	// and a child that is never cancelled would stay with its parent.
	ctx     context.Context
	cancel  context.CancelFunc
	started bool
	hookCtx []context.Context // what each of the hooks returned
}

// startTasks performs the effects that concern batches. The caller holds l.mu.
func (l *loop) startTasks(ready *core.Ready) {
	for _, b := range ready.Cancels {
		if t := l.tasks[b]; t != nil {
			t.cancel()
		}
	}
	for _, wait := range ready.RateWaits {
		t := l.task(wait.Batch)
		l.spawn(func() event { return t.awaitRate(wait.Messages) })
	}
	for _, call := range ready.Calls {
		t := l.task(call.Batch)
		l.pending++
		select {
		case l.idle <- job{t, call}:
		default:
			go job{t, call}.runThen(l.idle)
		}
	}
	for _, giveUp := range ready.GiveUps {
		t := l.task(giveUp.Batch)
		l.spawn(func() event { return t.giveUp(giveUp.Messages) })
	}
	for _, backoff := range ready.Backoffs {
		l.spawn(func() event { return l.backoff(backoff) })
	}
	for _, end := range ready.Ends {
		t := l.task(end.Batch)
		delete(l.tasks, end.Batch)
		if end.CutShort || len(l.cfg.Observers) > 0 {
			l.spawn(func() event { return t.end(end) })
		}
	}
}

// task returns b's task, ready for a step. A batch that was cancelled for some of its
// partitions goes on for the others, with a new context that has the same values.
func (l *loop) task(b *core.Batch) *task {
	t := l.tasks[b]
	if t == nil {
		t = &task{Worker: l.Worker, batch: b, origin: l.origin}
		t.root = call.Context{Context: l.values, Batch: b, Group: l.cfg.Group, Ordering: l.cfg.Ordering, Log: l.log}
		t.ctx, t.cancel = context.WithCancel(&t.root)
		l.tasks[b] = t
	} else if t.ctx.Err() != nil && l.work.Err() == nil {
		t.ctx, t.cancel = context.WithCancel(context.WithoutCancel(t.ctx))
	}
	return t
}

func (w *Worker) backoff(b core.Backoff) event {
	what := "a batch failed and will be retried"
	cause := b.Err
	switch {
	case b.DeadLetters:
		what = "cannot store dead letters; the commit waits for them"
	case b.Unhandled != nil:
		what = "a failed message holds its partition"
		cause = b.Unhandled
	}
	w.log.Retrying(what, cause, "offsets", b.Batch.Extents.String(), "attempt", b.Attempt)
	pause := w.pause(b.Attempt, b.Err)
	return func(now time.Time) { w.core.RetryAfter(now, b.Batch, pause) }
}

func (w *Worker) pause(attempt int, err error) time.Duration {
	pause := w.cfg.RetryInterval
	if w.cfg.Backoff != nil {
		w.shield("the backoff function", func() { pause = w.cfg.Backoff(attempt, err) })
	}
	return pause
}

func (t *task) end(end core.End) event {
	if end.CutShort && t.started {
		t.log.Warn("a batch was cut short and will be delivered again", "offsets", t.batch.Extents.String())
	}
	if len(t.cfg.Observers) == 0 {
		return func(time.Time) {}
	}
	t.announceEnd(end)
	return func(time.Time) { t.core.Ended(t.batch) }
}
