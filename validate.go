package kqbatch

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
	"time"
)

const (
	maxWorkers    = 1024
	maxProcessors = 1 << 16
	maxCount      = 1 << 24
	maxNameLen    = 1024
	day           = 24 * time.Hour
)

// legalName is Kafka's rule for topics and instance ids.
var legalName = regexp.MustCompile(`^[a-zA-Z0-9._-]+$`)

// Validate returns an error that names every bad field and its fix, or nil.
// Start validates too.
func (c Config) Validate() error { return c.faults().err() }

func (c Config) faults() (f faults) {
	r := c.resolved()
	d := DefaultConfig()
	if len(r.Topics) == 0 && r.TopicPattern == "" {
		f.add("Topic is empty; want the topic to read, here, in Topics or in TopicPattern")
	}
	if _, err := regexp.Compile(r.TopicPattern); err != nil {
		f.add(`TopicPattern is %.60q; want a Go regular expression for the whole name, such as events\..*: %.100s`, r.TopicPattern, err.Error())
	}
	for _, topic := range r.Topics {
		if topic == strings.TrimSpace(c.Topic) {
			f.topic("Topic", topic)
		} else {
			f.topic("an entry of Topics", topic)
		}
	}
	if r.DeadLetterTopic != "" {
		f.topic("DeadLetterTopic", r.DeadLetterTopic)
	}
	if slices.Contains(r.Topics, r.DeadLetterTopic) {
		f.add("DeadLetterTopic is %q, which this consumer reads; want another topic", r.DeadLetterTopic)
	}
	f.name("Group", r.Group)
	if r.Group == "" {
		f.add("Group is empty; want the name of the consumer group")
	}
	if _, err := parseOffset(r.Offset); err != nil {
		f.add("Offset is %.40q; %w", c.Offset, err)
	}
	if id := r.InstanceID; id != "" && (len(id) > 240 || !legalName.MatchString(id)) {
		f.add("InstanceID is %.60q; want up to 240 letters, digits, '.', '_' and '-'", id)
	}
	if c.Ordering < Unordered || c.Ordering > ByKey {
		f.add("Ordering is %d; want Unordered, ByPartition or ByKey", int(c.Ordering))
	}
	if c.Rebalance < Eager || c.Rebalance > ServerSide {
		f.add("Rebalance is %d; want Eager, Cooperative or ServerSide", int(c.Rebalance))
	}
	if c.BatchBy < Mixed || c.BatchBy > PerPartition {
		f.add("BatchBy is %d; want Mixed, PerTopic or PerPartition", int(c.BatchBy))
	}
	if c.Repeatable && c.Ordering == ByKey {
		f.add("Repeatable is set with ByKey, whose batches are no ranges of offsets; want ByPartition or Unordered")
	}
	if c.Repeatable && c.CrashLimit > 0 {
		f.add("Repeatable is set with CrashLimit, whose search splits batches; want one of them")
	}
	if c.MaxRetry < RetryForever {
		f.add("MaxRetry is %d; want 0 or more, or RetryForever", c.MaxRetry)
	}

	f.count("Workers", c.Workers, maxWorkers, fmt.Sprint(d.Workers))
	f.count("Processors", c.Processors, maxProcessors, fmt.Sprint(d.Processors))
	f.count("ChunkSize", c.ChunkSize, maxCount, fmt.Sprint(d.ChunkSize))
	f.count("CommitWindow", c.CommitWindow, maxCount, "32 × Processors")
	f.count("ErrorConcurrency", c.ErrorConcurrency, maxCount, "one at a time")
	f.count("CrashLimit", c.CrashLimit, maxCount, "none")
	f.count("ChunkBytes", c.ChunkBytes, math.MaxInt, "no limit")
	f.count("BufferBytes", c.BufferBytes, math.MaxInt, "64 MiB")
	f.count("MinBytes", c.MinBytes, math.MaxInt32, fmt.Sprint(d.MinBytes))
	f.count("MaxBytes", c.MaxBytes, math.MaxInt32, "10 MiB")
	if r.MinBytes > r.MaxBytes && r.MaxBytes > 0 {
		f.add("MinBytes is %d; want no more than MaxBytes, which is %d", r.MinBytes, r.MaxBytes)
	}

	f.seconds("FlushInterval", c.FlushInterval, d.FlushInterval, "WithFlushInterval")
	f.seconds("RetryInterval", c.RetryInterval, d.RetryInterval, "WithBackoff")
	f.duration("CommitInterval", c.CommitInterval)
	f.duration("ProcessTimeout", c.ProcessTimeout)
	f.duration("DrainTimeout", c.DrainTimeout)
	f.duration("SessionTimeout", c.SessionTimeout)
	f.duration("StallTimeout", c.StallTimeout)
	return f
}

// warnings lists what is valid, but seldom meant.
func (c Config) warnings(o *options) (warnings []string) {
	if c.clamped() && c.Processors > 1 {
		warnings = append(warnings, "ManualCommit runs one batch at a time, so Processors is clamped to 1; set OrderedCommit to use them all")
	}
	if set := strings.TrimSpace(c.DeadLetterTopic); set != "" && o.deadLetterTopic != "" && set != o.deadLetterTopic {
		warnings = append(warnings, fmt.Sprintf("DeadLetterTopic is %.60q, and WithDeadLetterTopic replaces it with %q", set, o.deadLetterTopic))
	}
	const likeMillis = "%s is %d seconds; if milliseconds were meant, use %s"
	if c.FlushInterval >= 100 && o.flushInterval == 0 {
		warnings = append(warnings, fmt.Sprintf(likeMillis, "FlushInterval", c.FlushInterval, "WithFlushInterval"))
	}
	if c.RetryInterval >= 100 && o.backoff == nil {
		warnings = append(warnings, fmt.Sprintf(likeMillis, "RetryInterval", c.RetryInterval, "WithBackoff"))
	}
	return warnings
}

// faults collects what is wrong with a configuration.
type faults []error

func (f faults) err() error { return errors.Join(f...) }

func (f *faults) add(format string, args ...any) {
	*f = append(*f, fmt.Errorf("kqbatch: "+format, args...))
}

func (f *faults) topic(field, name string) {
	if len(name) > 249 || name == "." || name == ".." || !legalName.MatchString(name) {
		f.add("%s is %.60q; want one topic name of 1 to 249 letters, digits, '.', '_' and '-'", field, name)
	}
}

func (f *faults) name(field, name string) {
	if len(name) > maxNameLen {
		f.add("%s is %d bytes long; want at most %d", field, len(name), maxNameLen)
	}
}

func (f *faults) count(field string, n, most int, zero string) {
	switch {
	case n < 0:
		f.add("%s is %d; want a positive count, or 0 for %s", field, n, zero)
	case n > most:
		f.add("%s is %d; want at most %d", field, n, most)
	}
}

func (f *faults) seconds(field string, n, zero int, option string) {
	switch most := int(day / time.Second); {
	case n < 0:
		f.add("%s is %d; want a positive count of seconds, or 0 for %d", field, n, zero)
	case n > most:
		f.add("%s is %d, which looks like a time.Duration; want a count of seconds up to %d, or use %s", field, n, most, option)
	}
}

func (f *faults) duration(field string, d time.Duration) {
	switch {
	case d < 0:
		f.add("%s is %v; want a positive Duration, or 0 for the default", field, d)
	case d > 0 && d < time.Millisecond:
		f.add("%s is %v; want a Duration of 1ms or more, such as %d * time.Second", field, d, int64(d))
	case d > 7*day:
		f.add("%s is %v; want at most %v", field, d, 7*day)
	}
}
