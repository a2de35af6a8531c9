package worker

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/call"
	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/retry"
)

// A task is the edge's side of a batch. One goroutine at a time has it.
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
	for _, permit := range ready.RateWaits {
		t := l.task(permit.Batch)
		l.spawn(func() event { return t.permit(permit.Messages) })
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
		if end.CutShort || len(l.cfg.Hooks) > 0 {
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
		t.root = call.Context{Context: l.values, Batch: b, Group: l.cfg.Group, Ordering: int(l.cfg.Ordering), Log: l.log}
		t.ctx, t.cancel = context.WithCancel(&t.root)
		l.tasks[b] = t
	} else if t.ctx.Err() != nil && l.work.Err() == nil {
		t.ctx, t.cancel = context.WithCancel(context.WithoutCancel(t.ctx))
	}
	return t
}

// A job is a call that is ready to be made.
type job struct {
	task *task
	call core.Call
}

// runThen keeps its goroutine for later jobs: a new one would grow its stack again.
func (j job) runThen(more <-chan job) {
	var t messageBuf
	for ok := true; ok; j, ok = <-more {
		j.task.call(j.call, &t)
	}
}

// call makes one attempt, and reports it even if the processor ends the goroutine.
func (t *task) call(call core.Call, buf *messageBuf) {
	report := func(res core.Result) { t.events <- func(now time.Time) { t.core.Returned(now, t.batch, res) } }
	if !t.started {
		t.started = true
		t.startHooks(call.Runs)
	}
	if t.ctx.Err() != nil || t.overtaken(call) {
		report(core.Result{Outcome: core.NotCalled})
		return
	}
	t.root.Begin()
	var res core.Result
	before := t.checksum(call.Runs)
	protect(func() error {
		err := t.process(t.serve(buf, call.Runs))
		res = t.classify(t.awaitPushes(err), call.Runs)
		if res.Err != nil {
			if t.halt(res.Err) {
				res.Outcome = core.Fatal
			}
			t.throttle(&res, call.Attempt)
		}
		return nil
	}, func(out outcome) {
		buf.takeBack()
		if out.panicked {
			t.root.Pushes.Forget()
			t.logPanic("ProcessBatch", out, "offsets", describe(t.batch.Extents))
			res = failed(retry.Fault{Err: out.err})
			res.Panicked = true
		}
		if res.Err != nil && t.checksum(call.Runs) != before {
			res.Err = Fatal(fmt.Errorf("%s: %w", describe(buffer.Extents(call.Runs)), ErrBytesChanged))
			res.Outcome = core.Fatal
			t.halt(res.Err)
		}
		if res.Err != nil {
			t.cfg.Stopping() // so that the core hears of a stop before the failure that it has caused
		}
		report(res)
	})
}

// halt stops the consumer if err is Fatal, and is not the result of a cancelled step.
func (t *task) halt(err error) bool {
	_, isFatal := errors.AsType[*fatal](err)
	isFatal = isFatal && t.ctx.Err() == nil
	if isFatal {
		t.cfg.Gate.Halt()
		t.cfg.Halt(err)
	}
	return isFatal
}

func (t *task) process(msgs []kafka.Message) error {
	timeout := t.cfg.ProcessTimeout
	if timeout == 0 {
		return t.cfg.Process(t.ctx, msgs)
	}
	ctx, cancel := context.WithTimeout(t.ctx, timeout)
	defer cancel()
	err := probed(t.cfg.Process(ctx, msgs))
	if _, partial := named(err, false); err != nil && !partial && ctx.Err() != nil {
		return ordinary(fmt.Errorf("ProcessTimeout of %v has passed: %w", timeout, err))
	}
	return err
}

// awaitPushes returns the result of a call that has returned err, once what it pushed is stored.
// ProcessTimeout does not bound this wait: a retry would only push the same again.
func (t *task) awaitPushes(err error) error {
	_, partial := named(err, false)
	failed := err != nil && !partial
	if failed && Steers(err) { // which settles nothing, and must be heard at once
		t.root.Pushes.Forget()
		return err
	}
	pushErr := t.root.Pushes.Wait(t.ctx)
	if pushErr != nil && !failed {
		return pushErr
	}
	return err
}

// classify turns the processor's answer into plain data. It calls the methods of
// the user's errors, so it runs where a panic is caught.
func (t *task) classify(err error, runs []buffer.Run) core.Result {
	if probed(err) == nil {
		return core.Result{Outcome: core.Succeeded}
	}
	failures, partial := named(err, false)
	switch {
	case !partial:
		return failed(faultOf(wholeBatch(err)))
	case len(failures) > 0:
		var places []place
		for m := range buffer.Singles(runs) {
			places = append(places, place{m.Partition().Topic, int(m.Partition().ID), m.First()})
		}
		errs, stranger := attribute(failures, places)
		if stranger != nil {
			res := failed(faultOf(stranger))
			if t.halt(err) {
				res.Outcome = core.Fatal
			}
			return res
		}
		res := failed(retry.Fault{Err: err})
		for _, err := range errs {
			res.Each = append(res.Each, faultOf(err))
		}
		return res
	}
	return core.Result{Outcome: core.Succeeded}
}

func failed(f retry.Fault) core.Result {
	return core.Result{Outcome: core.Failed, Answer: retry.Answer{Fault: f}}
}

func faultOf(err error) retry.Fault {
	switch {
	case errors.As(err, new(*throttled)):
		return retry.Fault{Err: err, Throttled: true}
	case notAttempted(err) && !errors.As(err, new(*BatchError)): // there, it is about some messages only
		return retry.Fault{Err: err, NotAttempted: true}
	}
	if IsPermanent(err) {
		return retry.Fault{Err: err, Permanent: true}
	}
	return retry.Fault{Err: err, Canceled: errors.Is(err, context.Canceled)}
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
	w.log.Retrying(what, cause, "offsets", describe(b.Batch.Extents), "attempt", b.Attempt)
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
		t.log.Warn("a batch was cut short and will be delivered again", "offsets", describe(t.batch.Extents))
	}
	if len(t.cfg.Hooks) == 0 {
		return func(time.Time) {}
	}
	t.endHooks(end)
	return func(time.Time) { t.core.Ended(t.batch) }
}
