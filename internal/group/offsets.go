package group

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol/offsetcommit"
	"github.com/segmentio/kafka-go/protocol/offsetfetch"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// Commit implements source.Generation.
func (g *generation) Commit(ctx context.Context, positions []source.Position) error {
	if g.live.Err() != nil {
		return context.Cause(g.live)
	}
	bare := g.m.noMetadata.Load()
	request := &offsetcommit.Request{
		GroupID: g.m.cfg.Group, GenerationID: g.assignment.Generation, MemberID: g.memberID,
		GroupInstanceID: g.m.cfg.InstanceID, RetentionTimeMs: -1,
	}
	for _, pos := range positions {
		if n := len(request.Topics); n == 0 || request.Topics[n-1].Name != pos.Partition.Topic {
			request.Topics = append(request.Topics, offsetcommit.RequestTopic{Name: pos.Partition.Topic})
		}
		if bare {
			pos.Metadata = ""
		}
		topic := &request.Topics[len(request.Topics)-1]
		topic.Partitions = append(topic.Partitions, offsetcommit.RequestPartition{
			PartitionIndex: pos.Partition.ID, CommittedOffset: pos.Offset, CommittedLeaderEpoch: -1, CommittedMetadata: pos.Metadata,
		})
	}
	_, err := ask(ctx, g.m, cluster.Call{Request: request}, commitCode)
	if errors.Is(err, kafka.OffsetMetadataTooLarge) && !bare {
		g.m.noMetadata.Store(true)
		g.m.log.Warn("the broker refuses the commit metadata; committing without it, so SkipFinished has no effect until offset.metadata.max.bytes is 4096 and the consumer restarts")
		return g.Commit(ctx, positions)
	}
	g.react(err)
	return err
}

func commitCode(r offsetcommit.Response) int16 {
	for _, t := range r.Topics {
		for _, p := range t.Partitions {
			if p.ErrorCode != 0 {
				return p.ErrorCode
			}
		}
	}
	return 0
}

// fetchOffsets returns the positions of those partitions that have a commit. A
// partition that is not answered is an error: it is not "no commit".
func (m *Member) fetchOffsets(ctx context.Context, partitions []record.Partition) (map[record.Partition]source.Position, error) {
	committed := map[record.Partition]source.Position{}
	if len(partitions) == 0 {
		return committed, nil // an empty request would mean every topic
	}
	request := &offsetfetch.Request{GroupID: m.cfg.Group}
	for topic, ids := range cluster.ByTopic(partitions) {
		request.Topics = append(request.Topics, offsetfetch.RequestTopic{Name: topic, PartitionIndexes: ids})
	}
	response, err := ask(ctx, m, cluster.Call{Request: request}, func(r offsetfetch.Response) int16 { return r.ErrorCode })
	if err != nil {
		return nil, err
	}
	answered := 0
	for _, t := range response.Topics {
		for _, p := range t.Partitions {
			if err := cluster.Err(p.ErrorCode); err != nil {
				return nil, fmt.Errorf("reading the commit of topic %q, partition %d: %w", t.Name, p.PartitionIndex, err)
			}
			if answered++; p.CommittedOffset >= 0 {
				id := record.Partition{Topic: t.Name, ID: p.PartitionIndex}
				committed[id] = source.Position{Partition: id, Offset: p.CommittedOffset, Metadata: p.Metadata}
			}
		}
	}
	if answered != len(partitions) {
		return nil, fmt.Errorf("the coordinator gave the commits of %d partitions out of %d", answered, len(partitions))
	}
	return committed, nil
}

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
		chosen   []source.Position // fixed once, so that a retry does not move "last"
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
		if len(fresh) == 0 {
			return nil
		}
		if chosen == nil {
			if chosen, err = m.choose(g.live, fresh, notes); err != nil {
				return err
			}
		}
		err = g.Commit(g.live, chosen)
		g.assignment.Unsure = g.assignment.Unsure || err != nil
		return err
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
	for _, pos := range chosen {
		known[pos.Partition] = pos
	}
	for _, p := range partitions {
		g.assignment.Positions = append(g.assignment.Positions, known[p])
	}
	g.assignment.LogEnds = m.logEnds(g.live, g.assignment.Positions)
	return nil
}

// choose returns where partitions without a commit begin, in their order.
func (m *Member) choose(ctx context.Context, partitions []record.Partition, notes map[string]note) ([]source.Position, error) {
	var first, last []record.Partition
	for _, p := range partitions {
		if m.cfg.Fetch.FromFirst || p.ID >= notes[p.Topic].firstNew {
			first = append(first, p)
		} else {
			last = append(last, p)
		}
	}
	starts, err := m.client.ListOffsets(ctx, first, cluster.LogStart, false)
	if err != nil {
		return nil, err
	}
	ends, err := m.client.ListOffsets(ctx, last, cluster.LogEnd, m.cfg.Fetch.ReadCommitted)
	if err != nil {
		return nil, err
	}
	positions := make([]source.Position, len(partitions))
	for i, p := range partitions {
		offset, ok := starts[p]
		if !ok {
			offset = ends[p]
		}
		positions[i] = source.Position{Partition: p, Offset: offset}
	}
	return positions, nil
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
