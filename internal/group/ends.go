package group

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
)

const endsPeriod = 200 * time.Millisecond

// AwaitEnds notes where each partition of the member's topics ends, and returns true once
// joined does and the group's commits have reached those ends, or false when ctx ends.
// It may run beside the member's other methods, which report the same faults that it waits out.
func (m *Member) AwaitEnds(ctx context.Context, joined func() bool) bool {
	goals := m.ends(ctx)
	for goals == nil && cluster.Sleep(ctx, endsPeriod) {
		goals = m.ends(ctx)
	}
	for cluster.Sleep(ctx, endsPeriod) {
		if !joined() {
			continue
		}
		partitions := slices.Collect(maps.Keys(goals)) // all of them each time, because a seek may have gone back
		commits, _, _ := m.fetchOffsets(ctx, partitions)
		ends, _ := m.client.ListOffsets(ctx, partitions, cluster.LogEnd, false)
		if !slices.ContainsFunc(partitions, func(p record.Partition) bool {
			commit, committed := commits[p]
			end, known := ends[p]
			if !known {
				return !m.client.Dropped(ctx, p.Topic)
			}
			// A log may have shrunk since. A commit beyond its end is yet to be reset.
			return !committed || commit.Offset < min(goals[p].At, end.At) || commit.Offset > end.At
		}) {
			return true
		}
	}
	return false
}

// ends returns nil unless it knows them all.
func (m *Member) ends(ctx context.Context) map[record.Partition]cluster.Offset {
	layout, err := m.client.Layout(ctx, endsPeriod/2)
	if err != nil {
		return nil
	}
	var partitions []record.Partition
	for name, topic := range layout {
		if topic.Err != nil {
			return nil
		}
		for id := range topic.Leaders {
			partitions = append(partitions, record.Partition{Topic: name, ID: int32(id)})
		}
	}
	ends, failures := m.client.ListOffsets(ctx, partitions, cluster.LogEnd, m.cfg.Fetch.ReadCommitted)
	if len(failures) > 0 {
		return nil
	}
	return ends
}
