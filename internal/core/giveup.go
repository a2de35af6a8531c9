package core

import (
	"fmt"
	"time"

	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/retry"
)

// A GiveUp is messages for the dead-letter function and the error handler.
type GiveUp struct {
	Batch    *Batch
	Messages []Failure
}

// A Failure is a message that is being given up on.
type Failure struct {
	Run buffer.Run
	retry.Failure
}

// AllowGiveUps says how many of the messages that were requested may be given up on.
func (c *Core) AllowGiveUps(now time.Time, n int) {
	b := c.calls.requested.batch
	b.retry.Allow(n)
	switch {
	case n > 0:
		c.giveUp(now, b)
	case b.retry.GivingUp(): // a poison message, which waits with no call
		b.retryAt = now.Add(watchPeriod)
	default:
		c.dequeue(b)
		c.update(b, func() { c.proceed(now, b) })
	}
}

// giveUp gives b a processor, to give up on the messages that it has for that.
func (c *Core) giveUp(now time.Time, b *Batch) {
	c.dequeue(b)
	c.update(b, func() { c.enter(now, b, givingUp) })
	var failures []Failure
	b.step.messages = nil
	for f := range b.retry.Failures {
		failures = append(failures, Failure{b.messages[f.Index].Run, f})
		b.step.messages = append(b.step.messages, f.Index)
	}
	c.ready.GiveUps = append(c.ready.GiveUps, GiveUp{b, failures})
}

func (c *Core) recordGiveUp(b *Batch, taken []int, err error) {
	b.retry.GaveUp(taken)
	b.givenUp += len(taken)
	c.totals.Failed += int64(len(taken))
	if b.retry.Refused() {
		b.err = err
	}
}

// Unhandled is the error of a message that is retried only because nothing takes it.
type Unhandled struct {
	Partition record.Partition
	Offset    int64
	Err       error
}

func (u *Unhandled) Unwrap() error { return u.Err }

func (u *Unhandled) Error() string {
	return fmt.Sprintf("%s/%d offset %d has failed, and is retried because nothing takes failed messages; "+
		"if it can never be written, set WithDeadLetterTopic or WithErrorHandler, or Seek past it: %v", u.Partition.Topic, u.Partition.ID, u.Offset, u.Err)
}

// unhandled returns the first message of one of b's parts that nothing takes, or nil.
func (b *Batch) unhandled(part int) *Unhandled {
	if b.retry == nil || !b.parts[part].live() {
		return nil
	}
	f, ok := b.retry.Unhandled(part)
	if !ok {
		return nil
	}
	return &Unhandled{b.Extents[part].Partition, b.messages[f.Index].First(), f.Err}
}

func (b *Batch) firstUnhandled() *Unhandled {
	for part := range b.parts {
		if u := b.unhandled(part); u != nil {
			return u
		}
	}
	return nil
}
