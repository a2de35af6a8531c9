package kqbatch

import (
	"maps"
	"strings"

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

// Reads reports whether the Config names a topic, or has a pattern that matches it.
func (c *Consumer) Reads(topic string) bool { return c.reads(strings.TrimSpace(topic)) }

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
	topic = strings.TrimSpace(topic)
	if paused && !c.reads(topic) {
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
	all[topic] = s
	c.suspended = all
	for _, w := range c.workers {
		w.PausePartitions(func(p record.Partition) bool {
			paused, named := all[p.Topic].named[int(p.ID)]
			return paused || !named && all[p.Topic].others
		})
	}
}
