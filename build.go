package kqbatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/fetch"
	"github.com/kqbatch/kqbatch/internal/flow"
	"github.com/kqbatch/kqbatch/internal/group"
	"github.com/kqbatch/kqbatch/internal/produce"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/retry"
	"github.com/kqbatch/kqbatch/internal/sched"
	"github.com/kqbatch/kqbatch/internal/testhook"
	"github.com/kqbatch/kqbatch/worker"
)

// The decoder's limit for one record batch is BufferBytes, within these.
const (
	minBatchLimit = 128 << 20
	maxBatchLimit = 1 << 30
)

// cancelGrace is the time that a program has to call Stop, once it has cancelled a context
// that its sink uses and the consumer does not know of.
const cancelGrace = 5 * time.Second

// build turns a valid configuration into workers and their group members.
func (c *Consumer) build(brokers cluster.Config, processor BatchProcessor, o *options) {
	cfg := c.cfg
	c.client = cluster.New(brokers, cfg.Topics, cfg.requestTimeout())
	if cfg.TopicPattern != "" {
		c.client.Discover(c.reads)
	}
	if topic := cfg.DeadLetterTopic; topic != "" {
		sender := produce.NewSender(brokers, topic, c.log.With("topic", topic))
		c.deadLetters = &deadLetterTopic{name: topic, client: c.client, sender: sender, named: cfg.Topics}
	}
	c.limiter = flow.New(flow.Config{Ceiling: cfg.Workers * cfg.Processors, Adaptive: cfg.Adaptive, GiveUps: o.giveUps, Per: o.giveUpsPer})

	membership := cfg.membership(o, brokers.Rack)
	origin, _ := parseOffset(cfg.Offset) // which is valid
	if origin.Rule == group.Nowhere {
		membership.Fetch.Halt = c.halt
	}
	c.history = group.NewHistory(origin)
	c.observer = group.NewObserver(membership, c.client)

	pipeline := c.pipeline(processor, o)
	for id := range cfg.Workers {
		if cfg.InstanceID != "" {
			membership.InstanceID = fmt.Sprintf("%s-%d", cfg.InstanceID, id)
		}
		pipeline.Log = c.log.With("worker", id)
		var member testhook.Member
		if o.testCluster != nil {
			member = o.testCluster.Member(id, cfg.Workers)
		} else {
			member = group.NewMember(membership, c.client, c.history, pipeline.Log)
		}
		c.members = append(c.members, member)
		c.workers = append(c.workers, worker.New(id, pipeline, member))
	}
}

func (c Config) requestTimeout() time.Duration {
	return min(max(c.SessionTimeout/3, time.Second), 10*time.Second)
}

// prefetch is the part of BufferBytes for responses that are in flight or not yet decoded.
func (c Config) prefetch() int { return 2 * min(c.MaxBytes, c.BufferBytes/4) }

func (c Config) flushInterval(o *options) time.Duration {
	return cmp.Or(o.flushInterval, time.Duration(c.FlushInterval)*time.Second)
}

func (c Config) membership(o *options, rack string) group.Config {
	fetching := fetch.Config{
		MinBytes: c.MinBytes, MaxBytes: c.MaxBytes, Prefetch: c.prefetch(), MinShare: 1 << 20,
		MaxWait:       min(max(c.flushInterval(o), 10*time.Millisecond), 500*time.Millisecond),
		BatchLimit:    min(max(c.BufferBytes, minBatchLimit), maxBatchLimit),
		Memory:        &record.Memory{Recycle: c.ReuseBuffers, Large: min(c.BufferBytes/2, math.MaxInt/maxWorkers) * c.Workers},
		ReadCommitted: !c.ReadUncommitted,
		Rack:          rack,
	}
	if c.Ordering == ByPartition { // which needs many partitions in the buffer at once
		fetching.MinShare = 64 << 10
	}
	// A member needs time to hear of a rebalance, drain, commit and rejoin. That time also bounds
	// how long it may work unheard, so it is never far below the session.
	rejoin := c.DrainTimeout + 2*c.requestTimeout() + 2*time.Second
	return group.Config{
		Group:            c.Group,
		Protocol:         group.Protocol(c.Rebalance),
		SessionTimeout:   c.SessionTimeout,
		RebalanceTimeout: max(rejoin, c.SessionTimeout-c.SessionTimeout/20),
		ReadMetadata:     c.SkipFinished || c.CrashLimit > 0 || c.Repeatable,
		FenceCommits:     c.Repeatable,
		Fetch:            fetching,
	}
}

// decisions returns what a worker's core must know.
func (c Config) decisions(o *options) core.Config {
	return core.Config{
		CommitAtOnce: c.ManualCommit || c.OrderedCommit,
		Clamped:      c.clamped(),
		SkipFinished: c.SkipFinished && !c.Repeatable,
		Repeatable:   c.Repeatable,
		Order:        map[Ordering]resume.Order{ByKey: resume.ByKey, ByPartition: resume.ByPartition}[c.Ordering],
		Scope:        sched.Scope(c.BatchBy),

		ChunkSize:   c.ChunkSize,
		ChunkBytes:  c.ChunkBytes,
		BufferLen:   cmp.Or(o.bufferLen, int(min(int64(c.ChunkSize)*int64(c.Processors), math.MaxInt32))),
		BufferBytes: c.BufferBytes - c.prefetch(),
		Processors:  c.Processors,
		Window:      c.CommitWindow,

		FlushInterval:  c.flushInterval(o),
		CommitInterval: c.CommitInterval,
		StallTimeout:   c.StallTimeout,
		DrainTimeout:   c.DrainTimeout,
		CommitGrace:    c.requestTimeout(),
		CancelGrace:    cancelGrace,

		Policy:     c.retryPolicy(o),
		CrashLimit: c.CrashLimit,
		ErrCrashed: Permanent(errors.New("the message has ended the process twice while it ran alone")),
	}
}

func (c Config) retryPolicy(o *options) retry.Policy {
	policy := retry.Policy{MaxRetry: c.MaxRetry, PanicAsError: o.panicAsError, Whole: c.Repeatable}
	if !c.Repeatable {
		policy.MaxBad = o.maxBad
		policy.TooManyBad = func(err error) error {
			return ordinary(fmt.Errorf("more than %d messages of the batch fail: %w", o.maxBad, err))
		}
	}
	return policy
}

// pipeline returns the configuration of every worker, apart from its logger.
func (c *Consumer) pipeline(processor BatchProcessor, o *options) worker.Config {
	cfg := c.cfg
	w := worker.Config{
		Config:   cfg.decisions(o),
		Group:    cfg.Group,
		Ordering: int(cfg.Ordering),
		Limiter:  c.limiter,
		Halt:     c.halt,
		Stopping: c.stopRequested,

		Process:          caller{processor, cfg.ProcessTimeout}.call,
		ErrorHandler:     o.errorHandler,
		ErrorConcurrency: cfg.ErrorConcurrency,
		RetryInterval:    time.Duration(cfg.RetryInterval) * time.Second,
		Backoff:          o.backoff,

		IsFatal:     isFatal,
		IsPermanent: IsPermanent,
		PanicError:  func(value any, stack []byte) error { return &PanicError{value, stack} },

		Reuse:      cfg.ReuseBuffers,
		CheckBytes: racing,
	}
	for _, hooks := range o.hooks {
		w.Observers = append(w.Observers, hooks.observer(cfg))
	}
	if o.limiter != nil {
		w.RateLimiter = func(ctx context.Context, messages int) error { return probed(o.limiter(ctx, messages)) }
	}
	switch {
	case o.deadLetter != nil:
		w.DeadLetter = func(ctx context.Context, failures []worker.Failure) ([]int, error) {
			return nil, probed(o.deadLetter(ctx, failuresOf(failures)))
		}
	case c.deadLetters != nil && o.testCluster != nil:
		w.DeadLetter = func(context.Context, []worker.Failure) ([]int, error) { return nil, nil }
	case c.deadLetters != nil:
		w.DeadLetter = func(ctx context.Context, failures []worker.Failure) ([]int, error) {
			return c.deadLetters.store(ctx, failuresOf(failures))
		}
	}
	if o.testCluster != nil {
		skipWaits(&w, o.testCluster)
	}
	return w
}

func failuresOf(given []worker.Failure) []Failure {
	failures := make([]Failure, len(given))
	for i, f := range given {
		failures[i] = Failure(f)
	}
	return failures
}

// skipWaits sets a worker up for package kqtest.
func skipWaits(w *worker.Config, test testhook.Cluster) {
	w.FlushInterval = 2 * time.Millisecond
	w.CommitInterval = 0
	w.CancelGrace = 0
	w.Backoff = test.Pause
	w.NoHolds = true
	w.GaveUp = test.GaveUp
	w.CheckBytes = true
}
