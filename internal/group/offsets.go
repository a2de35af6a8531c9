package group

import (
	"cmp"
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
func (g *generation) Commit(ctx context.Context, positions []source.Position) []source.CommitResult {
	codes, err := g.commit(ctx, positions)
	results := make([]source.CommitResult, len(positions))
	for i, pos := range positions {
		switch code, answered := codes[pos.Partition]; {
		case answered:
			results[i] = source.CommitResult{Err: cluster.Err(code), Refused: ofOnePartition(code)}
		default:
			results[i].Err = cmp.Or(err, errUnanswered)
		}
	}
	return results
}

var errUnanswered = errors.New("the coordinator did not answer for the partition")

// ofOnePartition reports whether an error code says nothing about the group.
func ofOnePartition(code int16) bool {
	return kafka.Error(code) == kafka.TopicAuthorizationFailed || kafka.Error(code) == kafka.UnknownTopicOrPartition
}

// commit returns the error code of each partition that was answered.
func (g *generation) commit(ctx context.Context, positions []source.Position) (map[record.Partition]int16, error) {
	if g.live.Err() != nil {
		return nil, context.Cause(g.live)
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
	codes := map[record.Partition]int16{}
	_, err := ask(ctx, g.m, cluster.Call{Request: request}, func(r offsetcommit.Response) (ofGroup int16) {
		for _, t := range r.Topics {
			for _, p := range t.Partitions {
				if codes[record.Partition{Topic: t.Name, ID: p.PartitionIndex}] = p.ErrorCode; !ofOnePartition(p.ErrorCode) {
					ofGroup = cmp.Or(ofGroup, p.ErrorCode)
				}
			}
		}
		return ofGroup
	})
	if errors.Is(err, kafka.OffsetMetadataTooLarge) && !bare {
		g.m.noMetadata.Store(true)
		g.m.log.Warn("the broker refuses the commit metadata; committing without it, so SkipFinished has no effect until offset.metadata.max.bytes is 4096 and the consumer restarts")
		return g.commit(ctx, positions)
	}
	g.react(err)
	return codes, err
}

// fetchOffsets returns the positions of those partitions that have a commit, and
// why it does not know of others. A partition that is not answered is a failure:
// it is not "no commit".
func (m *Member) fetchOffsets(ctx context.Context, partitions []record.Partition) (map[record.Partition]source.Position, cluster.Failures, error) {
	committed, failures := map[record.Partition]source.Position{}, cluster.Failures{}
	if len(partitions) == 0 {
		return committed, failures, nil // an empty request would mean every topic
	}
	request := &offsetfetch.Request{GroupID: m.cfg.Group}
	for topic, ids := range cluster.ByTopic(partitions) {
		request.Topics = append(request.Topics, offsetfetch.RequestTopic{Name: topic, PartitionIndexes: ids})
	}
	response, err := ask(ctx, m, cluster.Call{Request: request}, func(r offsetfetch.Response) int16 { return r.ErrorCode })
	if err != nil {
		return nil, nil, err
	}
	failures.Add(errUnanswered, partitions...)
	for _, t := range response.Topics {
		for _, p := range t.Partitions {
			id := record.Partition{Topic: t.Name, ID: p.PartitionIndex}
			if err := cluster.Err(p.ErrorCode); err != nil {
				failures[id] = fmt.Errorf("reading its commit: %w", err)
			} else if delete(failures, id); p.CommittedOffset >= 0 {
				committed[id] = source.Position{Partition: id, Offset: p.CommittedOffset, Metadata: p.Metadata}
			}
		}
	}
	return committed, failures, nil
}
