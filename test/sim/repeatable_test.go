//go:build !race

package sim

import (
	"slices"

	"pgregory.net/rapid"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/check"
)

// drawRepeatable turns the option on in a plan, and returns the actions that only such a plan has.
func (p *plan) drawRepeatable(t *rapid.T) (actions []action) {
	p.Config.Repeatable = true
	p.Config.CrashLimit = 0
	p.Sink.Unnamed = false // it would give up on whole ranges, whose good messages no checker misses
	if p.Config.Ordering == kqbatch.ByKey {
		p.Config.Ordering = kqbatch.Unordered
	}
	if p.Graceful {
		return nil
	}
	p.MaxMetadata = rapid.SampledFrom([]int{0, 0, 150}).Draw(t, "metadata limit")
	p.Trimmed = !p.Rewritten && rapid.Bool().Draw(t, "trimmed")
	if p.Trimmed {
		actions = append(actions, compact, expire)
	}
	return append(actions, crash, lateCommits)
}

// resize gives each consumer other sizes than the one before it. The first has the plan's own.
func (p *plan) resize(cfg *kqbatch.Config, consumer int) {
	cfg.ChunkSize = []int{cfg.ChunkSize, largestChunk, 1, 2}[consumer%4]
	cfg.ChunkBytes = []int{cfg.ChunkBytes, 0, 30}[consumer%3]
	if cfg.BufferBytes > 0 { // otherwise the plan has aborted transactions: see transact
		cfg.BufferBytes = []int{cfg.BufferBytes, 600, 1 << 20}[consumer%3]
	}
}

// compact has the broker remove the messages whose key has a later one, and those with no key.
func (w *world) compact() {
	for id := range int32(w.Partitions) {
		keys := w.keys[id]
		obsolete := map[int64]bool{}
		for i, m := range keys {
			obsolete[m.offset] = m.key == "" || slices.ContainsFunc(keys[i+1:], func(later keyAt) bool { return later.key == m.key })
		}
		w.history.Deleted(check.Partition{Topic: topic, ID: id}, func(offset int64) bool { return obsolete[offset] })
	}
	w.fake.Compact()
}

type keyAt struct {
	offset int64
	key    string
}

// expire deletes all but the last few messages of a partition, as retention would.
func (w *world) expire(partition int32, keep int) {
	start := max(w.end(partition)-int64(keep), w.fake.PartitionInfo(topic, partition).LogStartOffset)
	w.history.Deleted(check.Partition{Topic: topic, ID: partition}, func(offset int64) bool { return offset < start })
	must(w.fake.DeleteRecords(topic, partition, start))
}
