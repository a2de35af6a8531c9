package group

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// start fills in the assignment's positions, and commits the ones that are new.
// Without that commit, a restart under Offset "last" would skip what arrived
// meanwhile.
//
// A rebalance does not interrupt it, and a stop only ends its retries: partitions
// left without a commit beside others that have one would look newly added.
func (g *generation) start(ctx context.Context, partitions []record.Partition, notes map[string]note) error {
	var (
		m        = g.m
		known    map[record.Partition]source.Position
		unsent   []source.Position // a retry must not move a "last" that has been chosen
		backoff  cluster.Backoff
		patience = m.cfg.RebalanceTimeout
	)
	attempt := func() (err error) {
		if known == nil {
			if known, err = m.fetchOffsets(g.live, partitions); err != nil {
				return err
			}
		}
		fresh := slices.DeleteFunc(slices.Clone(partitions), func(p record.Partition) bool { _, ok := known[p]; return ok })
		chosen, chooseErr := m.choose(g.live, fresh, notes)
		for _, p := range fresh {
			if offset, ok := chosen[p]; ok {
				known[p] = source.Position{Partition: p, Offset: offset}
				unsent = append(unsent, known[p])
			}
		}
		if len(unsent) > 0 {
			if err = g.Commit(g.live, unsent); err != nil {
				g.assignment.Unsure = true
				return err
			}
			unsent = nil
		}
		return chooseErr
	}
	for err := attempt(); err != nil; err = attempt() {
		if g.live.Err() != nil {
			return context.Cause(g.live)
		}
		m.observe(&m.status.Join, err)
		m.log.Retrying("cannot settle the start positions", err)
		pause := backoff.Next()
		if patience -= pause; patience < 0 || !cluster.Sleep(ctx, pause) {
			return err
		}
	}
	for _, p := range partitions {
		g.assignment.Positions = append(g.assignment.Positions, known[p])
	}
	g.assignment.LogEnds = m.logEnds(g.live, g.assignment.Positions)
	return nil
}

// choose returns where partitions without a commit begin. If it leaves any out,
// the error says why.
func (m *Member) choose(ctx context.Context, partitions []record.Partition, notes map[string]note) (map[record.Partition]int64, error) {
	var first, last []record.Partition
	for _, p := range partitions {
		if m.cfg.Fetch.FromFirst || p.ID >= notes[p.Topic].firstNew {
			first = append(first, p)
		} else {
			last = append(last, p)
		}
	}
	offsets, startsErr := m.client.ListOffsets(ctx, first, cluster.LogStart, false)
	ends, endsErr := m.client.ListOffsets(ctx, last, cluster.LogEnd, m.cfg.Fetch.ReadCommitted)
	maps.Copy(offsets, ends)
	return offsets, cmp.Or(startsErr, endsErr)
}

// logEnds returns the ends of the logs against which commit metadata is to be
// checked. One that cannot be found is left out, which voids the metadata.
func (m *Member) logEnds(ctx context.Context, positions []source.Position) map[record.Partition]int64 {
	var marked []record.Partition
	for _, pos := range positions {
		if pos.Metadata != "" && m.cfg.ReadMetadata {
			marked = append(marked, pos.Partition)
		}
	}
	ends, _ := m.client.ListOffsets(ctx, marked, cluster.LogEnd, false)
	return ends
}
