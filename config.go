package kqbatch

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
	"time"
)

// Config configures a Consumer. A zero field takes its default.
type Config struct {
	// Name labels log lines and hook events.
	Name string
	// Topic is the topic to read. It, Topics or TopicPattern is required.
	Topic string
	// Topics are read in addition to Topic, or instead of it.
	Topics []string
	// TopicPattern adds the topics whose whole name matches a Go regular expression, such as
	// `events\..*`, as they come and go. It never matches Kafka's internal topics or the
	// dead-letter topic.
	TopicPattern string `json:",omitempty"`
	// Group is the consumer group. It is required.
	Group string
	// Offset is where a new group begins, and a topic that has just been added by name: "first",
	// "last" (the end at the moment of Start), an age such as "24h", or a time in RFC 3339. Any other
	// partition without a usable commit is read from its beginning. With "none", the consumer stops
	// with an error rather than choose a position. The default is "last", and under StopAtEnd "first".
	Offset string
	// ReadUncommitted also delivers the messages of aborted and open transactions.
	ReadUncommitted bool `json:",omitempty"`
	// StopAtEnd reads every partition up to the end that it had at Start, and no further. Once
	// the group has committed all that, the consumer stops, and Run returns nil. If it stops
	// sooner, Run returns an error.
	StopAtEnd bool `json:",omitempty"`
	// Rebalance is how the group moves partitions between its members. Default Eager.
	Rebalance Rebalance `json:",omitempty"`
	// InstanceID makes the workers static members, named InstanceID-0 and so on.
	// Stop then does not leave the group, and a restart within SessionTimeout
	// causes no rebalance. Each process needs its own.
	InstanceID string

	// Workers is the number of group members, each with its own fetching,
	// batching, processors and commits. Default 3.
	Workers int
	// Processors is the number of batches that each worker runs at once. Default 10.
	Processors int
	// Adaptive finds the number of calls at once at which the sink is full and not yet
	// queueing, for the Consumer as a whole. Workers × Processors is then the ceiling.
	Adaptive bool `json:",omitempty"`
	// ChunkSize is the most messages in a batch. Default 200.
	ChunkSize int
	// ChunkBytes, if set, is the most bytes of keys, values and headers in a
	// batch. A larger message goes alone.
	ChunkBytes int
	// FlushInterval is the longest wait of a partial batch, from its first
	// message, in seconds. Default 1. WithFlushInterval takes a Duration.
	FlushInterval int
	// Ordering keeps the messages of a partition or a key in order.
	Ordering Ordering
	// BatchBy keeps each batch to one topic or one partition. A call that fails as
	// a whole, or hangs, then holds back no other.
	BatchBy BatchBy `json:",omitempty"`

	// OrderedCommit runs Processors batches at once and commits the finished
	// prefix as soon as it grows. It overrides ManualCommit.
	OrderedCommit bool
	// ManualCommit runs one batch at a time in each worker, and has its commit
	// acknowledged before the next starts. With neither, the finished prefix is
	// committed about once a second.
	ManualCommit bool
	// CommitWindow is the most batches that a worker has dispatched and not
	// committed, and so bounds the replay after a crash. Default 32 × Processors.
	CommitWindow int
	// CommitInterval, if set, is the least time between a worker's commits, except in
	// a drain. A worker then runs at most CommitWindow batches in each interval.
	CommitInterval time.Duration `json:",omitempty"`
	// SkipFinished stores with each commit the settled ranges above its offset,
	// so that the next owner does not repeat them.
	SkipFinished bool
	// Repeatable gives each batch bounds and an id that are the same on every retry and replay: see
	// BatchOf. A sink that ignores an id that it has written then gets each message once. A call must
	// write all of its messages or none, and after an ordinary failure it runs again whatever MaxRetry
	// is. It implies PerPartition, and does what SkipFinished does.
	Repeatable bool `json:",omitempty"`

	// MaxRetry is the number of further attempts after a failure, or RetryForever. After
	// them a message is given up on, if there is an error handler or a place for dead letters.
	// With neither, it holds its partition and is retried.
	MaxRetry int
	// RetryInterval is the pause between attempts, in seconds. Default 3.
	// WithBackoff replaces it.
	RetryInterval int
	// ProcessTimeout, if set, is the deadline of each attempt's context.
	ProcessTimeout time.Duration
	// ErrorConcurrency is the number of error-handler calls at once for one
	// batch. Zero is one at a time, in order; DefaultConfig has 10.
	ErrorConcurrency int
	// DeadLetterTopic, if set, stores the messages that are given up on, as WithDeadLetterTopic
	// does. That option replaces it.
	DeadLetterTopic string `json:",omitempty"`
	// CrashLimit, if set, is the number of crashes in a row after which the consumer runs
	// its batches alone, and then their messages, to find one that ends the process. That
	// one is given up on. It needs a dead-letter topic, or WithDeadLetter.
	CrashLimit int `json:",omitempty"`

	// BufferBytes bounds each worker's memory for unsettled messages. One record
	// batch that is larger still passes, and under PerPartition so does one batch. Default 64 MiB.
	BufferBytes int
	// ReuseBuffers recycles memory, for speed: the slice and the bytes that a processor is given are
	// valid only until it returns. Error handlers and dead-letter functions may still keep theirs.
	// With -race and in kqtest, buffers are overwritten after each call, so a processor that keeps them fails its tests.
	ReuseBuffers bool `json:",omitempty"`
	// MinBytes and MaxBytes are the sizes of a fetch. Default 1024 and 10 MiB.
	MinBytes, MaxBytes int

	// DrainTimeout is the time that running batches get on a rebalance, or when
	// Run's context ends. Default 20 s, or ProcessTimeout if that is longer.
	DrainTimeout time.Duration
	// SessionTimeout is how long the group waits for a silent member. Default 30 s.
	SessionTimeout time.Duration
	// StallTimeout is the age of a running batch at which Healthy reports
	// ErrStalled. Default 5 min.
	StallTimeout time.Duration
}

const (
	windowPerProcessor = 32
	defaultMaxBad      = 10
	defaultDrain       = 20 * time.Second
)

// DefaultConfig returns the defaults, with an ErrorConcurrency of 10. It leaves Offset,
// CommitWindow and DrainTimeout unset, so that they follow StopAtEnd, Processors and
// ProcessTimeout.
func DefaultConfig() Config {
	return Config{
		Workers: 3, Processors: 10, ChunkSize: 200, FlushInterval: 1,
		RetryInterval: 3, ErrorConcurrency: 10, BufferBytes: 64 << 20, MinBytes: 1024, MaxBytes: 10 << 20,
		SessionTimeout: 30 * time.Second, StallTimeout: 5 * time.Minute,
	}
}

func (c Config) clamped() bool { return c.ManualCommit && !c.OrderedCommit }

// matcher returns what tells the topics of TopicPattern.
func (c Config) matcher() func(topic string) bool {
	pattern, err := regexp.Compile(c.TopicPattern)
	if err != nil { // Start reports it
		return func(string) bool { return false }
	}
	pattern.Longest()
	return func(topic string) bool { return topic != c.DeadLetterTopic && pattern.FindString(topic) == topic }
}

// resolved returns c tidied, with its defaults, and with every topic in Topics.
func (c Config) resolved() Config {
	d := DefaultConfig()
	topics := append([]string{c.Topic}, c.Topics...)
	for i := range topics {
		topics[i] = strings.TrimSpace(topics[i])
	}
	slices.Sort(topics)
	c.Topics = slices.DeleteFunc(slices.Compact(topics), func(t string) bool { return t == "" })
	c.Group = strings.TrimSpace(c.Group)
	c.InstanceID = strings.TrimSpace(c.InstanceID)
	c.TopicPattern = strings.TrimSpace(c.TopicPattern)
	c.DeadLetterTopic = strings.TrimSpace(c.DeadLetterTopic)
	c.Offset = strings.ToLower(strings.TrimSpace(c.Offset))
	if c.StopAtEnd { // from "last" there would be nothing to read
		c.Offset = cmp.Or(c.Offset, offsetFirst)
	}
	c.Offset = cmp.Or(c.Offset, offsetLast)

	if c.Repeatable {
		c.BatchBy = PerPartition
	}

	c.Workers = cmp.Or(c.Workers, d.Workers)
	c.Processors = cmp.Or(c.Processors, d.Processors)
	c.CommitWindow = cmp.Or(c.CommitWindow, windowPerProcessor*c.Processors)
	if c.clamped() {
		c.Processors = 1
		c.CommitWindow = 1
	}
	c.ChunkSize = cmp.Or(c.ChunkSize, d.ChunkSize)
	c.FlushInterval = cmp.Or(c.FlushInterval, d.FlushInterval)
	c.RetryInterval = cmp.Or(c.RetryInterval, d.RetryInterval)
	c.BufferBytes = cmp.Or(c.BufferBytes, d.BufferBytes)
	c.MaxBytes = cmp.Or(c.MaxBytes, d.MaxBytes)
	c.MinBytes = cmp.Or(c.MinBytes, min(d.MinBytes, c.MaxBytes))
	c.DrainTimeout = cmp.Or(c.DrainTimeout, max(defaultDrain, c.ProcessTimeout))
	c.SessionTimeout = cmp.Or(c.SessionTimeout, d.SessionTimeout)
	c.StallTimeout = cmp.Or(c.StallTimeout, d.StallTimeout)
	return c
}
