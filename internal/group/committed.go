package group

import (
	"context"
	"errors"
	"fmt"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// fetchOffsets returns the positions of those partitions that have a commit, and
// why it does not know of others. A partition that is not answered is a failure:
// it is not "no commit".
func (m *Member) fetchOffsets(ctx context.Context, partitions []record.Partition) (map[record.Partition]source.Position, cluster.Failures, error) {
	committed := map[record.Partition]source.Position{}
	failures := cluster.Failures{}
	if len(partitions) == 0 {
		return committed, failures, nil // an empty request would mean every topic
	}
	var topics []kmsg.OffsetFetchRequestTopic
	for topic, ids := range cluster.ByTopic(partitions) {
		topics = append(topics, kmsg.OffsetFetchRequestTopic{Topic: topic, Partitions: ids})
	}
	response, err := m.sendOffsetFetch(ctx, topics)
	if errors.Is(err, kafka.GroupIdNotFound) { // Kafka says instead that there are no commits
		return committed, failures, nil
	}
	if err != nil {
		return nil, nil, err
	}
	failures.Add(errUnanswered, partitions...)
	for _, t := range response.Topics {
		for _, p := range t.Partitions {
			id := record.Partition{Topic: t.Topic, ID: p.Partition}
			if err := cluster.Err(p.ErrorCode); err != nil {
				failures[id] = fmt.Errorf("reading its commit: %w", err)
				continue
			}
			delete(failures, id)
			if p.Offset >= 0 {
				committed[id] = source.Position{Partition: id, Offset: p.Offset, Epoch: p.LeaderEpoch, Metadata: text(p.Metadata)}
				m.history.sawCommit(id)
			}
		}
	}
	return committed, failures, nil
}

// hasAnyCommit reports whether the group has a commit, or may have, on any topic at all.
func (m *Member) hasAnyCommit(ctx context.Context) (bool, error) {
	response, err := m.sendOffsetFetch(ctx, nil)
	if errors.Is(err, kafka.GroupIdNotFound) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	for _, t := range response.Topics {
		for _, p := range t.Partitions {
			if p.Offset >= 0 || p.ErrorCode != 0 {
				return true, nil
			}
		}
	}
	return false, nil
}

// sendOffsetFetch asks for stable offsets. While a former owner's commit is in an open transaction,
// its partition is then answered with an error, and not with the commit before.
func (m *Member) sendOffsetFetch(ctx context.Context, topics []kmsg.OffsetFetchRequestTopic) (*kmsg.OffsetFetchResponse, error) {
	request := &kmsg.OffsetFetchRequest{Group: m.cfg.Group, Topics: topics, RequireStable: true}
	return askCoordinator(ctx, m, m.commits, cluster.Call{Request: request}, func(r *kmsg.OffsetFetchResponse) int16 { return r.ErrorCode })
}

func text(nullable *string) string {
	if nullable == nil {
		return ""
	}
	return *nullable
}
