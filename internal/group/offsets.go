package group

import (
	"context"
	"errors"
	"fmt"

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
