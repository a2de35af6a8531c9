package kqbatch

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/flow"
	"github.com/kqbatch/kqbatch/internal/group"
	"github.com/kqbatch/kqbatch/internal/logs"
	"github.com/kqbatch/kqbatch/internal/testhook"
	"github.com/kqbatch/kqbatch/worker"
)

// A Consumer reads topics as Workers members of a group. It runs once: to start
// again, make another. Its methods are safe for concurrent use.
type Consumer struct {
	cfg      Config // resolved
	invalid  error
	warnings []string // for Start
	reads    func(topic string) bool
	log      *logs.Logger

	client      *cluster.Client
	limiter     *flow.Limiter
	deadLetters *deadLetterTopic
	observer    *group.Observer
	history     *group.History
	members     []testhook.Member
	workers     []*worker.Worker

	lifecycle
	ends endsState // for StopAtEnd

	suspended map[string]suspension // by topic; mu guards it
}

// lifecycle is how far a consumer has come, from Start to its result.
type lifecycle struct {
	mu       sync.Mutex
	used     bool               // by Start or Stop
	caller   context.Context    // that of Start or Run
	stopping context.Context    // nil unless started
	drain    context.CancelFunc // ends stopping
	abort    context.CancelCauseFunc

	fatal  atomic.Pointer[error] // the first
	finish sync.Once
	done   chan struct{}
	err    error // set before done is closed
}

// Start starts the workers and returns at once. Cancelling ctx stops fetching
// and begins the drain, which Stop waits for.
//
// The error, which is also logged, is for a bad configuration or a second start.
// Brokers that are out of reach, missing topics and refused logins are logged
// and retried; Healthy reports them.
func (c *Consumer) Start(ctx context.Context) error { return c.start(ctx, ctx) }

// start has the drain begin by itself when stop ends. The end of caller only announces one.
func (c *Consumer) start(caller, stop context.Context) error {
	started, err := c.launch(caller, stop)
	if err != nil {
		c.log.Error("cannot start", "error", err)
		return err
	}
	time.Sleep(time.Until(started)) // under a millisecond
	for _, warning := range c.warnings {
		c.log.Warn(warning)
	}
	return nil
}

// launch returns the moment that Offset counts from.
func (c *Consumer) launch(caller, stop context.Context) (started time.Time, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.invalid != nil:
		return started, c.invalid
	case c.used:
		return started, errors.New("kqbatch: the consumer has already been started or stopped; make another with New")
	}
	c.used = true
	c.caller = caller
	c.stopping, c.drain = context.WithCancel(stop)
	// Were the work cancelled with the caller's context, every deploy would fail the
	// batches that are draining.
	var work context.Context
	work, c.abort = context.WithCancelCause(context.WithoutCancel(caller))
	started = c.history.Begin()
	go c.run(work)
	return started, nil
}

// stopRequested begins the drain if the caller's context has ended, and reports whether it has
// begun. A sink that uses that context can see its end before the contexts derived from it do.
func (c *Consumer) stopRequested() bool {
	if c.caller.Err() != nil {
		c.drain()
	}
	return c.stopping.Err() != nil
}

// running reports whether the consumer has started, and has not begun to stop.
func (c *Consumer) running() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.stopping != nil && c.stopping.Err() == nil
}

// halt is called inside a call that the stop will wait for.
func (c *Consumer) halt(cause error) {
	if err := fmt.Errorf("kqbatch: a fatal error has stopped the consumer: %w", cause); c.fatal.CompareAndSwap(nil, &err) {
		c.log.Error("a fatal error; stopping", "error", cause)
		go c.stopInTime() //nolint:errcheck // Run and Stop return it
	}
	c.drain()
}

func (c *Consumer) stopInTime() error {
	ctx, cancel := context.WithTimeout(context.Background(), c.cfg.DrainTimeout)
	defer cancel()
	return c.Stop(ctx)
}

// run sees the workers through to the end. They leave the group together, so
// that none takes over the partitions of a sibling that is done.
func (c *Consumer) run(work context.Context) {
	if c.cfg.StopAtEnd {
		c.fixEnds()
	}
	var draining, running sync.WaitGroup
	draining.Add(len(c.workers))
	running.Add(len(c.workers))
	errs := make([]error, len(c.workers))
	for i, w := range c.workers {
		go func() {
			defer running.Done()
			var err error
			w.Run(c.stopping, work, func(cause error) {
				err = cause
				c.drain() // a worker that can never join again stops the rest
				draining.Done()
				draining.Wait()
			}, func() {
				err = errors.Join(err, c.members[i].Leave(work))
				if err != nil {
					errs[i] = fmt.Errorf("kqbatch: worker %d: %w", i, err)
				}
			})
		}()
	}
	running.Wait()
	c.end(errors.Join(errs...))
}

// end cancels any work that is left, closes the connections and fixes the
// consumer's result. The first call counts.
func (c *Consumer) end(err error) {
	first := false
	c.finish.Do(func() {
		if fatal := c.fatal.Load(); fatal != nil {
			err = errors.Join(*fatal, err)
		} else if c.cfg.StopAtEnd && !c.ends.reached.Load() {
			err = errors.Join(errShortOfEnds, c.caller.Err(), err)
		}
		first = true
		c.err = err
		c.abort(err)
		for _, w := range c.workers {
			w.Abort()
		}
		c.client.Close()
		if c.deadLetters != nil {
			c.deadLetters.sender.Close()
		}
	})
	if !first {
		return
	}
	defer close(c.done)
	if err != nil {
		c.log.Error("stopped", "error", err)
	} else {
		c.log.Info("stopped")
	}
}

// Stop drains: it stops fetching, runs what is buffered, commits, and leaves the
// group. A batch that is waiting to retry, or fails now with an error that is not
// Permanent, is not given up on: it will be delivered again. After a nil result, no call of the processor is running.
//
// Only ctx bounds the drain. If it has a deadline, no batch starts that is unlikely
// to finish, and the last fifth of the time, 1 s at most, is kept to commit and
// leave: calls that are still running then are cancelled, which is an error. When
// ctx ends, Stop closes the connections and returns an error at once. What was not
// committed will be delivered again.
//
// Stop needs no earlier cancel, and is safe twice and concurrently. Before
// Start, it returns nil and the consumer never starts.
//
// The drain waits for the consumer's own processor, handlers and hooks. Called from one of
// those, Stop therefore only begins it, gives it DrainTimeout, and returns an error that says so.
func (c *Consumer) Stop(ctx context.Context) error {
	c.mu.Lock()
	c.used = true
	started := c.stopping != nil
	c.mu.Unlock()
	if !started {
		return nil
	}
	if c.calledFrom() != nil {
		go c.stopInTime() //nolint:errcheck // Run returns it
		c.drain()
		return errStopFromInside
	}
	if deadline, ok := ctx.Deadline(); ok {
		for _, w := range c.workers {
			w.StopBy(deadline)
		}
	}
	c.drain()
	select {
	case <-c.done:
	case <-ctx.Done():
		c.end(fmt.Errorf("kqbatch: the drain did not finish in time; what was not committed will be delivered again: %w", ctx.Err()))
		<-c.done
	}
	return c.err
}

var errStopFromInside = errors.New("kqbatch: the stop has begun, but the consumer's own processor, handlers and hooks cannot wait for it; Run returns its result")

// calledFrom returns nil unless the present goroutine is running user code for this consumer.
func (c *Consumer) calledFrom() *worker.Caller {
	for _, w := range c.workers {
		if caller := w.Caller(); caller != nil {
			return caller
		}
	}
	return nil
}

// Run starts the consumer, waits for ctx to end, and drains for DrainTimeout at
// most. It returns nil after a clean drain, but under StopAtEnd only if the ends were
// reached. It returns early if Start fails, for
// Stop, StopAtEnd or a Fatal error, if another consumer takes this one's InstanceID, or
// if the brokers are too old for InstanceID or ServerSide.
func (c *Consumer) Run(ctx context.Context) error {
	if err := c.start(ctx, context.WithoutCancel(ctx)); err != nil { // the drain begins with its deadline known
		return err
	}
	select {
	case <-c.done:
		return c.err
	case <-ctx.Done():
		return c.stopInTime()
	}
}
