package kqbatch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/worker"
)

// endsPeriod is the time between two looks at the ends of the logs, or at the group's commits.
const endsPeriod = 200 * time.Millisecond

var errShortOfEnds = errors.New("kqbatch: StopAtEnd is set, and the consumer has stopped before its group reached the ends")

type endsState struct {
	fault   atomic.Pointer[error] // why the ends are not known yet
	reached atomic.Bool
}

// fixEnds tells the workers where the logs end now, and has the consumer stop once the group has got there.
// It must return before any worker runs.
func (c *Consumer) fixEnds() {
	began := time.Now()
	ends, err := c.listEnds(c.stopping)
	for err != nil && c.stopping.Err() == nil {
		if errors.Is(err, kafka.UnknownTopicOrPartition) && time.Since(began) >= c.cfg.SessionTimeout {
			c.halt(fmt.Errorf("StopAtEnd is set, and a topic does not exist: %w", err))
			return
		}
		c.ends.fault.Store(new(err))
		c.log.Retrying("StopAtEnd cannot find the ends of the topics", err)
		cluster.Sleep(c.stopping, endsPeriod)
		ends, err = c.listEnds(c.stopping)
	}
	c.ends.fault.Store(nil)
	if err != nil {
		return
	}
	if c.cfg.TopicPattern != "" && !slices.ContainsFunc(c.client.Known().Names(), c.cfg.matcher()) {
		c.halt(fmt.Errorf("StopAtEnd is set, and no topic matches TopicPattern %q; it is a regular expression for the whole name, such as orders-.*", c.cfg.TopicPattern))
		return
	}
	for _, w := range c.workers {
		w.SetEnds(ends)
	}
	go c.stopAt(ends)
}

func (c *Consumer) listEnds(ctx context.Context) (map[record.Partition]int64, error) {
	metadata, err := c.client.Metadata(ctx, endsPeriod/2)
	if err != nil {
		return nil, err
	}
	for _, name := range metadata.Names() {
		if err := metadata[name].Err; err != nil {
			return nil, fmt.Errorf("topic %q: %w", name, err)
		}
	}
	partitions := metadata.Partitions()
	offsets, failures := c.client.ListOffsets(ctx, partitions, cluster.LogEnd, !c.cfg.ReadUncommitted)
	ends := map[record.Partition]int64{}
	for _, p := range partitions {
		if err := failures[p]; err != nil {
			return nil, fmt.Errorf("topic %q, partition %d: %w", p.Topic, p.ID, err)
		}
		ends[p] = offsets[p].At
	}
	return ends, nil
}

// positionsStand reports whether every worker has joined, and none may be about to move a commit back.
func (c *Consumer) positionsStand() bool {
	return !slices.ContainsFunc(c.workers, func(w *worker.Worker) bool {
		s := w.Snapshot()
		return s.Joins == 0 || s.Seeking || !s.AssigningSince.IsZero()
	})
}

// stopAt checks every partition each time, because a seek may have gone back.
func (c *Consumer) stopAt(ends map[record.Partition]int64) {
	for cluster.Sleep(c.stopping, endsPeriod) {
		if c.positionsStand() && c.observer.Reached(c.stopping, ends) && c.positionsStand() {
			c.ends.reached.Store(true)
			c.log.Info("the group has reached the ends of its topics")
			_ = c.stopInTime() // Run and Stop return it
		}
	}
}
