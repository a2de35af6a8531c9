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
	"github.com/kqbatch/kqbatch/internal/record"
)

// Pause lets no new batch start once it has returned. Running batches go on,
// with their retries, and are committed. The consumer stays in its group, and
// fetches until its buffer is full. A drain while paused runs nothing new.
func (c *Consumer) Pause() { c.setPaused(true) }

// Resume undoes Pause, but not PauseTopic.
func (c *Consumer) Resume() { c.setPaused(false) }

func (c *Consumer) setPaused(paused bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, w := range c.workers {
		w.SetPaused(paused)
	}
}

// PauseTopic lets no call start for some partitions of a topic, or for all if none is given,
// once it has returned. Running calls finish and are committed; retries wait too. The
// other partitions go on.
//
// It may come before Start, and outlasts rebalances. But it holds only this Consumer: a
// partition that moves to another process runs there.
func (c *Consumer) PauseTopic(topic string, partitions ...int) { c.suspend(topic, partitions, true) }

// ResumeTopic undoes PauseTopic for some partitions of a topic, or for all if none is given.
func (c *Consumer) ResumeTopic(topic string, partitions ...int) { c.suspend(topic, partitions, false) }

// A suspension is the paused partitions of a topic. It is replaced, and never changed.
type suspension struct {
	named  map[int]bool
	others bool
}

func (c *Consumer) suspend(topic string, partitions []int, paused bool) {
	if topic = strings.TrimSpace(topic); paused && !c.reads(topic) {
		c.log.Warn("PauseTopic names a topic that this consumer does not read", "topic", topic)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	s := suspension{named: map[int]bool{}, others: paused}
	if len(partitions) > 0 {
		s.others = c.suspended[topic].others
		maps.Copy(s.named, c.suspended[topic].named)
	}
	for _, p := range partitions {
		s.named[p] = paused
	}
	all := map[string]suspension{}
	maps.Copy(all, c.suspended)
	all[topic], c.suspended = s, all
	for _, w := range c.workers {
		w.Suspend(func(p record.Partition) bool {
			paused, named := all[p.Topic].named[int(p.ID)]
			return paused || !named && all[p.Topic].others
		})
	}
}

// Seek has a partition that this Consumer owns read from offset on, which may be anywhere
// from the start of its log to the end. Running calls get DrainTimeout to finish, and
// waiting retries are dropped. It returns once the position is committed, also while paused.
//
// Messages that it passes over are never delivered. After an error that comes from ctx
// or a rebalance, the seek may have taken effect, or may yet; Stats has the commit.
func (c *Consumer) Seek(ctx context.Context, topic string, partition int, offset int64) error {
	p := record.Partition{Topic: strings.TrimSpace(topic), ID: int32(partition)}
	if int(p.ID) != partition || !slices.Contains(c.owned(), p) {
		return fmt.Errorf("kqbatch: cannot seek %q partition %d: this consumer does not own it", topic, partition)
	}
	starts, startErr := c.listOffsets(ctx, []record.Partition{p}, cluster.LogStart, false)
	ends, endErr := c.listOffsets(ctx, []record.Partition{p}, cluster.LogEnd, false)
	if err := cmp.Or(startErr, endErr); err != nil {
		return err
	}
	if offset < starts[p].At || offset > ends[p].At {
		return fmt.Errorf("kqbatch: cannot seek %s/%d to offset %d: want one from %d to %d: %w", p.Topic, p.ID, offset, starts[p].At, ends[p].At, kafka.OffsetOutOfRange)
	}
	return c.seek(ctx, map[record.Partition]cluster.Offset{p: {At: offset}})
}

// SeekTime is Seek for every partition that this Consumer owns, to its first message whose
// time is t or later, or else to its end. It is an error if it owns none.
func (c *Consumer) SeekTime(ctx context.Context, t time.Time) error {
	owned := c.owned()
	if len(owned) == 0 {
		return errors.New("kqbatch: cannot seek: this consumer owns no partition")
	}
	// The ends come first, so that what is written meanwhile is not passed over.
	targets, endErr := c.listOffsets(ctx, owned, cluster.LogEnd, !c.cfg.ReadUncommitted)
	found, err := c.listOffsets(ctx, owned, max(t.UnixMilli(), 0), !c.cfg.ReadUncommitted)
	if err := cmp.Or(endErr, err); err != nil {
		return err
	}
	maps.Copy(targets, found)
	return c.seek(ctx, targets)
}

func (c *Consumer) owned() (partitions []record.Partition) {
	for _, p := range c.Stats().Partitions {
		partitions = append(partitions, record.Partition{Topic: p.Topic, ID: int32(p.Partition)})
	}
	return partitions
}

func (c *Consumer) listOffsets(ctx context.Context, partitions []record.Partition, which int64, stable bool) (map[record.Partition]cluster.Offset, error) {
	offsets, failures := c.client.ListOffsets(ctx, partitions, which, stable)
	for _, p := range partitions {
		if err := failures[p]; err != nil {
			return nil, fmt.Errorf("kqbatch: cannot seek %s/%d: reading its offsets: %w", p.Topic, p.ID, err)
		}
	}
	return offsets, nil
}

// seek moves the partitions at once.
func (c *Consumer) seek(ctx context.Context, targets map[record.Partition]cluster.Offset) error {
	answers := map[record.Partition]<-chan bool{}
	for p, target := range targets {
		for _, w := range c.workers {
			if answers[p] == nil {
				answers[p] = w.Seek(p, target.At)
			}
		}
	}
	var errs []error
	for _, p := range slices.SortedFunc(maps.Keys(targets), record.Partition.Compare) {
		stored := false
		if answers[p] != nil {
			select {
			case stored = <-answers[p]:
			case <-ctx.Done():
				return fmt.Errorf("kqbatch: the seek of %s/%d is not committed yet: %w", p.Topic, p.ID, ctx.Err())
			}
		}
		if stored {
			c.log.Warn("a seek has moved a partition", "topic", p.Topic, "partition", p.ID, "offset", targets[p].At)
		} else {
			errs = append(errs, fmt.Errorf("kqbatch: a rebalance, a stop or another seek came before the seek of %s/%d was committed", p.Topic, p.ID))
		}
	}
	return errors.Join(errs...)
}
