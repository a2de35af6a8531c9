package kqbatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/worker"
)

// seekPause is the time between two looks at a group that is rebalancing.
const seekPause = 100 * time.Millisecond

var (
	errOwnsNothing = errors.New("kqbatch: cannot seek: this consumer owns no partition")
	errOvertaken   = errors.New("a rebalance, a stop or another seek came before the commit")
	errNotStarted  = errors.New("no member is reading it")
)

// Seek has a partition that this Consumer owns read from offset on, which may be anywhere
// from the start of its log to the end. Running calls get DrainTimeout to finish, and
// waiting retries are dropped. It returns once the position is committed, also while paused.
// If another member owns the partition, the error names it.
//
// Messages that it passes over are never delivered. After an error that comes from ctx
// or a rebalance, the seek may have taken effect, or may yet; Stats has the commit.
//
// To start from offsets that are stored elsewhere, call it in Hooks.OnAssigned. Called from the
// consumer's processor, a handler or another hook, it does not wait for the commit, which waits for them.
func (c *Consumer) Seek(ctx context.Context, topic string, partition int, offset int64) error {
	p := record.Partition{Topic: strings.TrimSpace(topic), ID: int32(partition)}
	if int(p.ID) != partition || !slices.ContainsFunc(c.workers, func(w *worker.Worker) bool { return w.Owns(p) }) {
		return fmt.Errorf("kqbatch: cannot seek %q partition %d: this consumer does not own it%s", topic, partition, c.ownerOf(ctx, p.Topic, partition))
	}
	starts, startErrs := c.client.ListOffsets(ctx, []record.Partition{p}, cluster.LogStart, false)
	ends, endErrs := c.client.ListOffsets(ctx, []record.Partition{p}, cluster.LogEnd, false)
	if err := cmp.Or(startErrs[p], endErrs[p]); err != nil {
		return fmt.Errorf("kqbatch: cannot seek %s/%d: reading its offsets: %w", p.Topic, p.ID, err)
	}
	if offset < starts[p].At || offset > ends[p].At {
		return fmt.Errorf("kqbatch: cannot seek %s/%d to offset %d: want one from %d to %d: %w", p.Topic, p.ID, offset, starts[p].At, ends[p].At, kafka.OffsetOutOfRange)
	}
	return notMoved(c.seek(ctx, map[record.Partition]cluster.Offset{p: {At: offset}}, core.EitherWay))
}

// ownerOf returns a clause that names the member which has a partition, or "" if none is known.
func (c *Consumer) ownerOf(ctx context.Context, topic string, partition int) string {
	p := record.Partition{Topic: topic, ID: int32(partition)}
	if int(p.ID) != partition || !c.running() {
		return ""
	}
	owner, known := c.observer.Owner(ctx, p)
	if !known {
		return ""
	}
	return fmt.Sprintf("; the member %q does, with the client id %q on the host %q", owner.MemberID, owner.ClientID, strings.TrimPrefix(owner.Host, "/"))
}

// SeekTime has every message whose time is t or later delivered again. It is Seek for each partition
// of this Consumer, to its first such message, but it never moves one forwards: a partition that is
// further behind than t keeps its commit, and may repeat all that it has finished above that.
//
// It waits for a rebalance to end, for SessionTimeout at most. The error names each partition that
// it has not moved. It is also an error if the Consumer owns none. In Hooks.OnAssigned it moves
// only the partitions of that event.
func (c *Consumer) SeekTime(ctx context.Context, t time.Time) error {
	return c.seekAll(ctx, t, core.Backwards)
}

// SkipTo passes over the messages before t, which are then never delivered. It moves each partition
// of this Consumer to its first message whose time is t or later, or else to its end, but it never
// moves one backwards. It waits, and fails, as SeekTime does.
func (c *Consumer) SkipTo(ctx context.Context, t time.Time) error {
	return c.seekAll(ctx, t, core.Forwards)
}

// seekAll moves the partitions that the workers have, until none is left that the group means them to have.
func (c *Consumer) seekAll(ctx context.Context, t time.Time, direction core.Direction) error {
	if !c.running() {
		return errOwnsNothing
	}
	caller := c.calledFrom()
	if caller != nil && caller.InOnAssigned {
		var assigned []record.Partition
		for _, start := range caller.Assigned {
			assigned = append(assigned, start.Partition)
		}
		return notMoved(c.seekToTime(ctx, assigned, t, direction))
	}
	moved := map[record.Partition]bool{}
	failures := cluster.Failures{} // of partitions that a worker has had
	deadline := time.Now().Add(c.cfg.SessionTimeout)
	mayWait := caller == nil // a rebalance waits for user code
	for {
		owned := slices.DeleteFunc(c.owned(), func(p record.Partition) bool { return moved[p] })
		failed := c.seekToTime(ctx, owned, t, direction)
		for _, p := range owned {
			moved[p] = failed[p] == nil
			delete(failures, p)
		}
		maps.Copy(failures, failed)

		pending, err := c.unmoved(ctx, moved)
		if err == nil && len(pending) == 0 {
			if len(moved) == 0 {
				return errOwnsNothing
			}
			return notMoved(failures)
		}
		if !mayWait || time.Now().After(deadline) || !c.running() || !cluster.Sleep(ctx, seekPause) {
			for _, p := range pending {
				failures[p] = cmp.Or(failures[p], err, errNotStarted)
			}
			return errors.Join(cmp.Or(notMoved(failures), err), ctx.Err())
		}
	}
}

// unmoved returns the partitions that are not moved, and that no other process has. With an
// error, it cannot tell which of them are another's.
func (c *Consumer) unmoved(ctx context.Context, moved map[record.Partition]bool) ([]record.Partition, error) {
	metadata, err := c.client.Metadata(ctx, seekPause)
	if err != nil {
		return nil, fmt.Errorf("kqbatch: cannot seek: %w", err)
	}
	pending := slices.DeleteFunc(metadata.Partitions(), func(p record.Partition) bool { return moved[p] })
	if len(pending) == 0 {
		return nil, nil
	}
	var ours []string
	for _, member := range c.members {
		ours = append(ours, member.Status().MemberID)
	}
	if slices.Contains(ours, "") {
		return pending, errors.New("a worker is joining the group")
	}
	taken, err := c.observer.AssignedToOthers(ctx, ours)
	return slices.DeleteFunc(pending, func(p record.Partition) bool { return taken[p] }), err
}

func (c *Consumer) seekToTime(ctx context.Context, partitions []record.Partition, t time.Time, direction core.Direction) cluster.Failures {
	// The ends come first, so that what is written meanwhile is not passed over.
	targets, failures := c.client.ListOffsets(ctx, partitions, cluster.LogEnd, !c.cfg.ReadUncommitted)
	found, notFound := c.client.ListOffsets(ctx, partitions, max(t.UnixMilli(), 0), !c.cfg.ReadUncommitted)
	maps.Copy(targets, found)
	maps.Copy(failures, notFound)
	maps.DeleteFunc(targets, func(p record.Partition, _ cluster.Offset) bool { return failures[p] != nil })
	maps.Copy(failures, c.seek(ctx, targets, direction))
	return failures
}

func (c *Consumer) owned() (partitions []record.Partition) {
	for _, w := range c.workers {
		partitions = append(partitions, w.Owned()...)
	}
	return partitions
}

// seek moves the partitions at once.
func (c *Consumer) seek(ctx context.Context, targets map[record.Partition]cluster.Offset, direction core.Direction) cluster.Failures {
	failures := cluster.Failures{}
	answers := map[record.Partition]<-chan core.SeekResult{}
	for p, target := range targets {
		failures[p] = errOvertaken
		for _, w := range c.workers {
			if answer := w.Seek(p, target.At, direction); answer != nil {
				answers[p] = answer
				break
			}
		}
	}
	caller := c.calledFrom()
	mayWait := caller == nil || caller.InOnAssigned
	for p, answer := range answers {
		if !mayWait {
			delete(failures, p)
			c.log.Warn("a seek will set the position of a partition", "topic", p.Topic, "partition", p.ID, "offset", targets[p].At)
			continue
		}
		select {
		case result := <-answer:
			if result.Stored {
				delete(failures, p)
				c.log.Warn("a seek has set the position of a partition", "topic", p.Topic, "partition", p.ID, "offset", result.Offset)
			}
		case <-ctx.Done():
			failures[p] = fmt.Errorf("the position is not committed yet: %w", ctx.Err())
		}
	}
	return failures
}

func notMoved(failures cluster.Failures) error {
	var errs []error
	for _, p := range slices.SortedFunc(maps.Keys(failures), record.Partition.Compare) {
		errs = append(errs, fmt.Errorf("kqbatch: the seek has not moved %s/%d: %w", p.Topic, p.ID, failures[p]))
	}
	return errors.Join(errs...)
}
