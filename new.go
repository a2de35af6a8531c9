package kqbatch

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/fetch"
	"github.com/kqbatch/kqbatch/internal/flow"
	"github.com/kqbatch/kqbatch/internal/group"
	"github.com/kqbatch/kqbatch/internal/logs"
	"github.com/kqbatch/kqbatch/internal/produce"
	"github.com/kqbatch/kqbatch/internal/record"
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

// New returns a consumer that has not started. It does no I/O. Whatever is wrong
// with its arguments is reported, all at once, by Start.
func New(k *Kafka, cfg Config, processor BatchProcessor, opts ...Option) *Consumer {
	o := options{maxBad: defaultMaxBad}
	for _, opt := range opts {
		if opt != nil {
			opt(&o)
		}
	}
	cfg.OrderedCommit = cfg.OrderedCommit || o.orderedCommit
	if o.logger == nil || o.logger == (*slog.Logger)(nil) {
		o.logger = slog.Default()
	}
	warnings := cfg.warnings(&o)
	cfg.DeadLetterTopic = cmp.Or(o.deadLetterTopic, cfg.DeadLetterTopic)
	c := &Consumer{cfg: cfg.resolved(), warnings: warnings, done: make(chan struct{})}
	matches := c.cfg.matcher()
	c.reads = func(topic string) bool { return slices.Contains(c.cfg.Topics, topic) || matches(topic) }
	c.log = logs.New(o.logger).With("group", c.cfg.Group)
	if cfg.Name != "" {
		c.log = c.log.With("name", cfg.Name)
	}

	invalid := append(cfg.faults(), o.invalid...)
	brokers := k.settings(&invalid)
	if isNil(processor) {
		invalid.add("the processor is nil; want a BatchProcessor, such as a ProcessorFunc")
	}
	if o.deadLetter != nil && c.cfg.DeadLetterTopic != "" {
		invalid.add("WithDeadLetter and a dead-letter topic are both set; want one of them")
	}
	if cfg.CrashLimit > 0 && o.deadLetter == nil && c.cfg.DeadLetterTopic == "" {
		invalid.add("CrashLimit is set with nowhere to keep the message that it finds; want WithDeadLetterTopic or WithDeadLetter too")
	}
	c.invalid = invalid.err()
	if c.invalid == nil {
		c.build(brokers, processor, &o)
	}
	return c
}

// deadLetterFunc returns the worker's dead-letter function, or nil.
func (c *Consumer) deadLetterFunc(o *options) func(context.Context, []Failure) ([]int, error) {
	switch {
	case o.deadLetter != nil:
		return func(ctx context.Context, failures []Failure) ([]int, error) { return nil, o.deadLetter(ctx, failures) }
	case c.deadLetters != nil:
		return c.deadLetters.store
	}
	return nil
}

// build turns a valid configuration into workers and their group members.
func (c *Consumer) build(brokers cluster.Config, processor BatchProcessor, o *options) {
	cfg := c.cfg
	var (
		flush          = cmp.Or(o.flushInterval, time.Duration(cfg.FlushInterval)*time.Second)
		requestTimeout = min(max(cfg.SessionTimeout/3, time.Second), 10*time.Second)
		prefetch       = 2 * min(cfg.MaxBytes, cfg.BufferBytes/4)
	)
	c.client = cluster.New(brokers, cfg.Topics, requestTimeout)
	if cfg.TopicPattern != "" {
		c.client.Discover(c.reads)
	}
	if topic := cfg.DeadLetterTopic; topic != "" {
		c.deadLetters = &deadLetterTopic{name: topic, client: c.client, sender: produce.NewSender(brokers, topic, c.log.With("topic", topic)), named: cfg.Topics}
	}
	membership := group.Config{
		Group: cfg.Group, Protocol: group.Protocol(cfg.Rebalance), SessionTimeout: cfg.SessionTimeout, ReadMetadata: cfg.SkipFinished || cfg.CrashLimit > 0,
		// Time to hear of the rebalance, drain, commit and rejoin. It also bounds how long a
		// member may work unheard, so it is never far below the session.
		RebalanceTimeout: max(cfg.DrainTimeout+2*requestTimeout+2*time.Second, cfg.SessionTimeout-cfg.SessionTimeout/20),
		Fetch: fetch.Config{
			MinBytes: cfg.MinBytes, MaxBytes: cfg.MaxBytes, Prefetch: prefetch, MinShare: 1 << 20,
			MaxWait:       min(max(flush, 10*time.Millisecond), 500*time.Millisecond),
			BatchLimit:    min(max(cfg.BufferBytes, minBatchLimit), maxBatchLimit),
			Memory:        &record.Memory{Recycle: cfg.ReuseBuffers, Large: min(cfg.BufferBytes/2, math.MaxInt/maxWorkers) * cfg.Workers},
			ReadCommitted: !cfg.ReadUncommitted, Rack: brokers.Rack},
	}
	origin, _ := parseOffset(cfg.Offset) // which is valid
	c.history = group.NewHistory(origin)
	if origin.Rule == group.Nowhere {
		membership.Fetch.Halt = c.halt
	}
	if cfg.Ordering == ByPartition { // which needs many partitions in the buffer at once
		membership.Fetch.MinShare = 64 << 10
	}
	c.gate = flow.New(flow.Config{Ceiling: cfg.Workers * cfg.Processors, Adaptive: cfg.Adaptive, GiveUps: o.giveUps, Per: o.giveUpsPer})
	pipeline := worker.Config{
		Config: core.Config{
			Eager: cfg.ManualCommit || cfg.OrderedCommit, Clamped: cfg.clamped(), SkipFinished: cfg.SkipFinished, Scope: sched.Scope(cfg.BatchBy),
			ChunkSize: cfg.ChunkSize, ChunkBytes: cfg.ChunkBytes, Processors: cfg.Processors, Window: cfg.CommitWindow,
			BufferLen:     cmp.Or(o.bufferLen, int(min(int64(cfg.ChunkSize)*int64(cfg.Processors), math.MaxInt32))),
			BufferBytes:   cfg.BufferBytes - prefetch,
			FlushInterval: flush, CommitInterval: cfg.CommitInterval, StallTimeout: cfg.StallTimeout, DrainTimeout: cfg.DrainTimeout, CommitGrace: requestTimeout, CancelGrace: cancelGrace,
			Policy: retry.Policy{MaxRetry: cfg.MaxRetry, MaxBad: o.maxBad, PanicAsError: o.panicAsError}, CrashLimit: cfg.CrashLimit,
		},
		Name: cfg.Name, Group: cfg.Group, Process: processor.ProcessBatch, Hooks: o.hooks, Ordering: cfg.Ordering,
		Gate: c.gate, Limiter: o.limiter, Halt: c.halt, Stopping: c.stopRequested,
		ProcessTimeout: cfg.ProcessTimeout, RetryInterval: time.Duration(cfg.RetryInterval) * time.Second, Backoff: o.backoff,
		ErrorHandler: o.errorHandler, ErrorConcurrency: cfg.ErrorConcurrency, DeadLetter: c.deadLetterFunc(o),
	}
	standIn, rehearsal := processor.(testhook.Cluster)
	pipeline.CheckBytes = racing || rehearsal
	pipeline.Reuse = cfg.ReuseBuffers
	pipeline.Spoil = cfg.ReuseBuffers && pipeline.CheckBytes
	if rehearsal {
		pipeline.FlushInterval = 2 * time.Millisecond
		pipeline.CommitInterval = 0
		pipeline.CancelGrace = 0
		pipeline.Backoff = standIn.Pause
		pipeline.NoHolds = true
		pipeline.GaveUp = standIn.GaveUp
		if c.deadLetters != nil {
			pipeline.DeadLetter = func(context.Context, []Failure) ([]int, error) { return nil, nil }
		}
	}

	c.observer = group.NewObserver(membership, c.client)
	for id := range cfg.Workers {
		if cfg.InstanceID != "" {
			membership.InstanceID = fmt.Sprintf("%s-%d", cfg.InstanceID, id)
		}
		pipeline.Log = c.log.With("worker", id)
		var member testhook.Member = group.NewMember(membership, c.client, c.history, pipeline.Log)
		if rehearsal {
			member = standIn.Member(id, cfg.Workers)
		}
		c.members = append(c.members, member)
		c.workers = append(c.workers, worker.New(id, pipeline, member))
	}
}
