package kqbatch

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
	"github.com/kqbatch/kqbatch/worker"
)

// A caller makes one call of the user's processor, and turns its answer into plain data for the
// core. That calls the methods of the user's errors, so the worker runs it where a panic is caught.
type caller struct {
	processor BatchProcessor
	timeout   time.Duration
}

func (c caller) call(ctx context.Context, in worker.Input) worker.Answer {
	err := c.process(ctx, in.Messages)
	err = probed(awaitPushes(ctx, in.Pushes, err))
	if isFatal(err) {
		return worker.Answer{Result: failure(core.Fatal, retry.Fault{Err: err})}
	}
	answer := worker.Answer{Result: classify(err, in.Runs)}
	noteThrottling(&answer, answer.Fault)
	for _, f := range answer.Each {
		noteThrottling(&answer, f)
	}
	return answer
}

func (c caller) process(ctx context.Context, msgs []kafka.Message) error {
	if c.timeout == 0 {
		return c.processor.ProcessBatch(ctx, msgs)
	}
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	err := probed(c.processor.ProcessBatch(ctx, msgs))
	if failsWhole(err) && ctx.Err() != nil {
		return ordinary(fmt.Errorf("ProcessTimeout of %v has passed: %w", c.timeout, err))
	}
	return err
}

// failsWhole reports whether err is a failure that does not say what became of each message.
func failsWhole(err error) bool {
	_, onlyNames := named(err, false)
	return err != nil && !onlyNames
}

// awaitPushes returns the result of a call that has returned err, once what it pushed is stored.
// ProcessTimeout does not bound this wait: a retry would only push the same again.
func awaitPushes(ctx context.Context, pushes *call.Pushes, err error) error {
	failed := failsWhole(err)
	if failed && concernsConsumer(err) { // which settles nothing, and must be heard at once
		pushes.Forget()
		return err
	}
	pushErr := pushes.Wait(ctx)
	if pushErr != nil && !failed {
		return pushErr
	}
	return err
}

// classify reads the answer for the messages of runs. It takes those from the runs, and not from
// the slice, which the processor may have changed.
func classify(err error, runs []buffer.Run) core.Result {
	if failsWhole(err) {
		return failure(core.Failed, faultOf(wholeBatch(err)))
	}
	failures, _ := named(err, false)
	if len(failures) == 0 {
		return core.Result{Outcome: core.Succeeded}
	}
	places := make([]place, 0, buffer.Count(runs))
	for m := range buffer.Singles(runs) {
		places = append(places, place{m.Partition().Topic, int(m.Partition().ID), m.First()})
	}
	errs, stranger := attribute(failures, places)
	if stranger != nil {
		return failure(core.Failed, faultOf(stranger))
	}
	res := failure(core.Failed, retry.Fault{Err: err})
	res.Each = make([]retry.Fault, len(errs))
	for i, err := range errs {
		res.Each[i] = faultOf(err)
	}
	return res
}

func failure(outcome core.Outcome, f retry.Fault) core.Result {
	return core.Result{Outcome: outcome, Answer: retry.Answer{Fault: f}}
}

func faultOf(err error) retry.Fault {
	switch {
	case err == nil:
		return retry.Fault{}
	case errors.As(err, new(*throttled)):
		return retry.Fault{Err: err, Throttled: true}
	case notAttempted(err) && !errors.As(err, new(*BatchError)): // there, it is about some messages only
		return retry.Fault{Err: err, NotAttempted: true}
	case IsPermanent(err):
		return retry.Fault{Err: err, Permanent: true}
	}
	return retry.Fault{Err: err, Canceled: errors.Is(err, context.Canceled)}
}

// noteThrottling has an answer ask for the longest hold that any of its faults does.
func noteThrottling(answer *worker.Answer, f retry.Fault) {
	asked, ok := errors.AsType[*throttled](f.Err)
	if !ok || !f.Throttled {
		return
	}
	answer.Throttled = true
	answer.Hold = max(answer.Hold, asked.hold)
	answer.HoldCause = f.Err
	answer.UsualHold = answer.UsualHold || asked.hold <= 0
}

// probed calls the methods of a user's error while a panic can still be caught.
// Those of a nil pointer in an error often do panic.
func probed(err error) error {
	if err != nil {
		failures, _ := named(err, false)
		for _, f := range failures {
			_ = f.err.Error()
		}
		_ = IsPermanent(err)
		_ = err.Error()
	}
	return err
}

// wholeBatch returns err as the failure of every message. One message's
// Permanent, inside a BatchError, does not condemn the others.
func wholeBatch(err error) error {
	if partial := (*BatchError)(nil); errors.As(err, &partial) && partial != nil {
		return ordinary(err)
	}
	return err
}
