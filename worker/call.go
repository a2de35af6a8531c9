package worker

import (
	"fmt"
	"time"

	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/testhook"
)

// A job is a call that is ready to be made.
type job struct {
	task *task
	call core.Call
}

// runThen keeps its goroutine for later jobs: a new one would grow its stack again.
func (j job) runThen(more <-chan job) {
	defer j.task.enterUserCode(Caller{})()
	var buf messageBuf
	j.task.call(j.call, &buf)
	for j := range more {
		j.task.call(j.call, &buf)
	}
}

// call makes one attempt, and reports it even if the processor ends the goroutine.
func (t *task) call(call core.Call, buf *messageBuf) {
	report := func(res core.Result) { t.events <- func(now time.Time) { t.core.Returned(now, t.batch, res) } }
	if !t.started {
		t.started = true
		t.announceStart(call.Runs)
	}
	if t.ctx.Err() != nil || t.overtaken(call) {
		report(core.Result{Outcome: core.NotCalled})
		return
	}
	t.root.Begin()
	before := t.checksum(call.Runs)
	var answer Answer
	process := func() error {
		answer = t.cfg.Process(t.ctx, Input{t.messages(buf, call.Runs), call.Runs, &t.root.Pushes})
		return nil
	}
	protect(process, func(out outcome) {
		buf.clear()
		if out.panicked {
			t.root.Pushes.Forget()
			answer = Answer{}
			answer.Outcome = core.Failed
			answer.Panicked = true
			answer.Err = t.errorOf(out, "ProcessBatch", "offsets", t.batch.Extents.String())
		}
		if answer.Outcome != core.Succeeded {
			t.actOnFailure(&answer, call, before)
		}
		report(answer.Result)
	})
}

// actOnFailure does what must not wait for the loop.
func (t *task) actOnFailure(answer *Answer, call core.Call, checksumBefore uint32) {
	if t.checksum(call.Runs) != checksumBefore {
		answer.Outcome = core.Fatal
		answer.Err = fmt.Errorf("%s: %w", buffer.ExtentsOf(call.Runs), testhook.ErrBytesChanged)
	}
	switch {
	case answer.Outcome == core.Fatal:
		t.halt(answer.Err)
	case answer.HoldCause != nil:
		t.throttle(answer, call.Attempt)
	}
	t.cfg.Stopping() // so that the core hears of a stop before the failure that it has caused
}

// halt stops the consumer for a Fatal error, unless that is the result of a cancelled step.
func (t *task) halt(err error) {
	if t.ctx.Err() == nil {
		t.cfg.Limiter.Halt()
		t.cfg.Halt(err)
	}
}

// throttle begins the hold that a failed call asks for.
func (t *task) throttle(answer *Answer, attempt int) {
	switch {
	case t.cfg.NoHolds:
		answer.Hold = t.pause(attempt, answer.HoldCause)
	case answer.UsualHold:
		answer.Hold = max(answer.Hold, t.pause(attempt, answer.HoldCause))
	}
	t.cfg.Limiter.Hold(time.Now(), answer.Hold, answer.HoldCause)
	t.log.Seldom("the sink is throttling; every call waits", "pause", answer.Hold, "error", answer.HoldCause)
}

// awaitRate asks the rate limiter until it agrees, or the batch is cancelled. It does not wait
// for a limiter that ignores its context.
func (t *task) awaitRate(messages int) event {
	ctx := t.ctx
	for attempt := 1; ctx.Err() == nil; attempt++ {
		var out outcome
		select {
		case out = <-t.goProtected(Caller{}, func() error { return t.cfg.RateLimiter(ctx, messages) }):
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			break
		}
		err := t.errorOf(out, "the limiter")
		if err == nil {
			break
		}
		t.log.Retrying("the limiter failed; no call starts until it agrees", err, "messages", messages)
		t.steer(func() { t.status.RateLimiter.Observe(time.Now(), err) })
		select {
		case <-time.After(t.pause(attempt, err)):
		case <-ctx.Done():
		}
	}
	return func(now time.Time) {
		t.status.RateLimiter.Observe(now, nil)
		t.core.RateWaited(now, t.batch)
	}
}
