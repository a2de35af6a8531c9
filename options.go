package kqbatch

import (
	"context"
	"math"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/testhook"
)

// An Option configures a Consumer with what is not a plain value of Config.
// Start reports the faults of options together with those of the Config.
type Option func(*options)

type options struct {
	logger          Logger
	errorHandler    func(context.Context, kafka.Message, error)
	bufferLen       int
	flushInterval   time.Duration
	orderedCommit   bool
	backoff         func(int, error) time.Duration
	deadLetter      func(context.Context, []Failure) error
	deadLetterTopic string
	limiter         func(context.Context, int) error
	maxBad          int
	bisects         bool // by WithBisect, and not by default
	giveUps         int
	giveUpsPer      time.Duration
	panicAsError    bool
	hooks           []Hooks
	testCluster     testhook.Cluster // nil except under package kqtest
	invalid         faults
}

// UseTestCluster implements testhook.Options.
func (o *options) UseTestCluster(c testhook.Cluster) { o.testCluster = c }

// WithLogger replaces slog.Default().
func WithLogger(logger Logger) Option { return func(o *options) { o.logger = logger } }

// WithErrorHandler has handle called once for each message that is given up on,
// ErrorConcurrency calls at once for each batch, and in the order that Config.Ordering
// asks for. The message is settled when the call returns or panics, so a handler cannot
// refuse it; WithDeadLetter can. If both are set, the handler is called after the dead
// letter is stored. To drop failed messages, pass a handler that does nothing.
func WithErrorHandler(handle func(ctx context.Context, msg kafka.Message, err error)) Option {
	return func(o *options) { o.errorHandler = handle }
}

// WithBufferLen bounds the messages that wait for a batch in each worker, and so
// what a stop has left to run. Partitions that are held have as many again, apart
// from the others. Under PerPartition, each partition may have one batch in any case.
// Default ChunkSize × Processors.
func WithBufferLen(n int) Option {
	return func(o *options) {
		o.bufferLen = n
		o.invalid.count("WithBufferLen", n, 1<<31-1, "ChunkSize × Processors")
	}
}

// WithFlushInterval replaces Config.FlushInterval, for waits finer than a second.
func WithFlushInterval(d time.Duration) Option {
	return func(o *options) {
		o.flushInterval = d
		o.invalid.duration("WithFlushInterval", d)
	}
}

// WithOrderedCommit sets Config.OrderedCommit.
func WithOrderedCommit() Option { return func(o *options) { o.orderedCommit = true } }

// WithBackoff replaces Config.RetryInterval. pause is given the number of the
// attempt that failed, from 1, and its error. It also paces dead-letter retries,
// and is called from many goroutines.
func WithBackoff(pause func(attempt int, err error) time.Duration) Option {
	return func(o *options) { o.backoff = pause }
}

// ExponentialBackoff returns a function for WithBackoff whose ceiling starts at
// first, 1 ms at least, and doubles up to limit. Each pause is drawn from the
// upper half of its ceiling, so that batches do not retry in step.
func ExponentialBackoff(first, limit time.Duration) func(attempt int, err error) time.Duration {
	first = max(first, time.Millisecond)
	limit = max(limit, first)
	return func(attempt int, _ error) time.Duration {
		ceiling := limit
		if doublings := max(attempt-1, 0); first <= limit>>doublings {
			ceiling = first << doublings
		}
		return ceiling - rand.N(ceiling/2)
	}
}

// WithLimiter has wait asked before every call of the processor, retries included,
// with the number of its messages. It fits the WaitN of a rate.Limiter whose burst is
// ChunkSize or more. Each worker asks for one call at a time.
//
// The wait does not count towards ProcessTimeout or StallTimeout, and a drain ends
// its context within 100 ms. An error is logged, reported by Healthy, and followed by
// another try after the retry pause: it never gives a message up.
func WithLimiter(wait func(ctx context.Context, messages int) error) Option {
	return func(o *options) { o.limiter = wait }
}

// WithDeadLetter has store called with the messages that are given up on, in
// batch order. They are settled only once it returns nil; until then it is
// called again after each retry pause, and no commit passes them. It is called
// from many goroutines, and may keep the slice.
func WithDeadLetter(store func(context.Context, []Failure) error) Option {
	return func(o *options) { o.deadLetter = store }
}

// WithDeadLetterTopic is WithDeadLetter for a topic on the same cluster. Each
// record has the original key, value and headers, followed by headers
// that say where it was read and why it failed: see docs/failures.md. While the topic is
// compacted, or refuses a record as too large, the commit waits.
func WithDeadLetterTopic(topic string) Option {
	return func(o *options) {
		o.deadLetterTopic = strings.TrimSpace(topic)
		if o.deadLetterTopic == "" {
			o.invalid.add("WithDeadLetterTopic is empty; want the name of a topic")
		}
	}
}

// WithDeadLetterLimit lets the Consumer give up on at most n messages within any time of per,
// however they fail. A further one waits and is retried, and Healthy says why. So a bad deploy
// that refuses everything holds the topic instead of emptying it into dead letters.
func WithDeadLetterLimit(n int, per time.Duration) Option {
	return func(o *options) {
		o.giveUps = n
		o.giveUpsPer = per
		if n < 0 || per < time.Millisecond {
			o.invalid.add("WithDeadLetterLimit is %d in %v; want 0 or more messages, and a Duration such as time.Minute", n, per)
		}
	}
}

// WithBisect sets the most bad messages that are looked for in one batch. Default 10.
//
// A call that fails with a Permanent error and names no message is run again in halves,
// in order, until the bad messages stand alone. Once maxBad are found, a further failure is an
// ordinary one for all that is left, so that with RetryForever a broken schema stalls the
// consumer instead of emptying the topic into dead letters. With 0 there is no search, and
// the error counts for every message of the call. That is always so under Repeatable.
func WithBisect(maxBad int) Option {
	return func(o *options) {
		o.maxBad = maxBad
		o.bisects = maxBad > 0
		o.invalid.count("WithBisect", maxBad, math.MaxInt, "no bisection")
	}
}

// WithPanicAsError makes a processor's panic an ordinary failure, a *PanicError.
// Without it, a call that panics settles nothing and runs again, whatever MaxRetry is. Under
// Repeatable it does so in any case.
func WithPanicAsError() Option { return func(o *options) { o.panicAsError = true } }

// WithHooks adds hooks. It may be given more than once.
func WithHooks(hooks Hooks) Option { return func(o *options) { o.hooks = append(o.hooks, hooks) } }
