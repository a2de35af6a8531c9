package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol/listoffsets"
	"github.com/segmentio/kafka-go/protocol/metadata"

	"github.com/kqbatch/kqbatch/internal/record"
)

// NoLeader is the leader of a partition that has none, or does not exist.
const NoLeader = -1

// The timestamps that ask ListOffsets for the ends of a log.
const (
	LogEnd   = -1
	LogStart = -2
)

// A Layout is topics by name. It is never changed once returned.
type Layout map[string]Topic

// A Topic is the leaders of its partitions, or why the broker gave none.
type Topic struct {
	Leaders []int32
	Err     error
}

// Missing reports whether the broker said that the topic does not exist.
func (t Topic) Missing() bool { return errors.Is(t.Err, kafka.UnknownTopicOrPartition) }

// Leader returns the broker that leads p, or NoLeader and the reason.
func (l Layout) Leader(p record.Partition) (int32, error) {
	topic := l[p.Topic]
	if topic.Err != nil {
		return NoLeader, topic.Err
	}
	if p.ID < 0 || int(p.ID) >= len(topic.Leaders) || topic.Leaders[p.ID] < 0 {
		return NoLeader, kafka.LeaderNotAvailable
	}
	return topic.Leaders[p.ID], nil
}

// Layout returns the layout of the client's topics, no older than maxAge.
func (c *Client) Layout(ctx context.Context, maxAge time.Duration) (Layout, error) {
	c.mu.Lock()
	layout, age := c.layout, time.Since(c.layoutAt)
	c.mu.Unlock()
	if age < maxAge {
		return layout, nil
	}
	return c.Refresh(ctx, false)
}

// Refresh asks for the layout of the client's topics. With create, a broker that
// is set to create topics on first use does so.
func (c *Client) Refresh(ctx context.Context, create bool) (Layout, error) {
	layout, err := c.describe(ctx, &metadata.Request{TopicNames: c.topics, AllowAutoTopicCreation: create})
	if err == nil {
		c.mu.Lock()
		c.layout, c.layoutAt = layout, time.Now()
		c.mu.Unlock()
	}
	return layout, err
}

// Describe asks for the layout of any topics.
func (c *Client) Describe(ctx context.Context, topics []string) (Layout, error) {
	return c.describe(ctx, &metadata.Request{TopicNames: topics})
}

func (c *Client) describe(ctx context.Context, request *metadata.Request) (Layout, error) {
	response, err := Do[metadata.Response](ctx, c, Call{Broker: AnyBroker, Request: request})
	if err != nil {
		return nil, err
	}
	brokers := make([]int32, len(response.Brokers))
	for i, broker := range response.Brokers {
		brokers[i] = broker.NodeID
	}
	slices.Sort(brokers)
	c.mu.Lock()
	c.brokers = brokers
	c.mu.Unlock()

	layout := Layout{}
	for _, t := range response.Topics {
		topic := Topic{Leaders: make([]int32, len(t.Partitions)), Err: Err(t.ErrorCode)}
		for _, p := range t.Partitions {
			if p.PartitionIndex < 0 || int(p.PartitionIndex) >= len(topic.Leaders) {
				return nil, fmt.Errorf("the metadata of topic %q has partition %d of %d", t.Name, p.PartitionIndex, len(topic.Leaders))
			}
			topic.Leaders[p.PartitionIndex] = p.LeaderID
		}
		layout[t.Name] = topic
	}
	return layout, nil
}

// Failures says why partitions are missing from a result.
type Failures map[record.Partition]error

// Add gives partitions one cause.
func (f Failures) Add(err error, partitions ...record.Partition) {
	for _, p := range partitions {
		f[p] = err
	}
}

// ListOffsets returns the LogStart or LogEnd of partitions, with one request to
// each leader at once. With stable, the end is where the oldest open transaction began.
func (c *Client) ListOffsets(ctx context.Context, partitions []record.Partition, which int64, stable bool) (map[record.Partition]int64, Failures) {
	offsets, failures := map[record.Partition]int64{}, Failures{}
	if len(partitions) == 0 {
		return offsets, failures
	}
	layout, err := c.Layout(ctx, 100*time.Millisecond)
	if err != nil {
		failures.Add(err, partitions...)
		return offsets, failures
	}
	led := map[int32][]record.Partition{}
	for _, p := range partitions {
		if leader, err := layout.Leader(p); err != nil {
			failures[p] = err
		} else {
			led[leader] = append(led[leader], p)
		}
	}
	merges := make(chan func(), len(led))
	for leader, partitions := range led {
		go func() {
			response, err := c.listOffsets(ctx, leader, partitions, which, stable)
			merges <- func() {
				failures.Add(cmp.Or[error](err, kafka.OffsetNotAvailable), partitions...)
				for _, t := range response.Topics {
					for _, p := range t.Partitions {
						if id := (record.Partition{Topic: t.Topic, ID: p.Partition}); p.ErrorCode != 0 {
							failures[id] = Err(p.ErrorCode)
						} else if p.Offset >= 0 {
							offsets[id] = p.Offset
							delete(failures, id)
						}
					}
				}
			}
		}()
	}
	for range led {
		(<-merges)()
	}
	return offsets, failures
}

func (c *Client) listOffsets(ctx context.Context, leader int32, partitions []record.Partition, which int64, stable bool) (listoffsets.Response, error) {
	request := &listoffsets.Request{ReplicaID: -1, IsolationLevel: Isolation(stable)}
	for topic, ids := range ByTopic(partitions) {
		t := listoffsets.RequestTopic{Topic: topic}
		for _, id := range ids {
			t.Partitions = append(t.Partitions, listoffsets.RequestPartition{Partition: id, CurrentLeaderEpoch: -1, Timestamp: which})
		}
		request.Topics = append(request.Topics, t)
	}
	return Do[listoffsets.Response](ctx, c, Call{Broker: leader, Request: request})
}

// Isolation returns the protocol's isolation level.
func Isolation(readCommitted bool) int8 {
	if readCommitted {
		return int8(kafka.ReadCommitted)
	}
	return int8(kafka.ReadUncommitted)
}

// ByTopic groups partition numbers by topic, as requests do.
func ByTopic(partitions []record.Partition) map[string][]int32 {
	topics := map[string][]int32{}
	for _, p := range partitions {
		topics[p.Topic] = append(topics[p.Topic], p.ID)
	}
	return topics
}
