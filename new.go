package kqbatch

import (
	"cmp"
	"log/slog"
	"slices"

	"github.com/kqbatch/kqbatch/internal/logs"
)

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
	c := &Consumer{cfg: cfg.resolved(), warnings: warnings}
	c.done = make(chan struct{})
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
	if cfg.Repeatable && o.bisects {
		invalid.add("Repeatable is set with WithBisect, which splits batches; want the processor to name its bad messages in a BatchError instead")
	}
	c.invalid = invalid.err()
	if c.invalid == nil {
		c.build(brokers, processor, &o)
	}
	return c
}
