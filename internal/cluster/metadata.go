package cluster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/record"
)

// NoLeader is the leader of a partition that has none, or does not exist.
const NoLeader = -1

// A Metadata is topics by name. It is never changed once returned.
type Metadata map[string]Topic

// A Topic is the leaders of its partitions, or why the broker gave none.
type Topic struct {
	ID      record.TopicID
	Leaders []Leader
	Err     error
}

// A Leader is a broker, and the epoch in which it leads a partition.
type Leader struct{ Broker, Epoch int32 }

// Missing reports whether the broker said that the topic does not exist.
func (t Topic) Missing() bool { return errors.Is(t.Err, kafka.UnknownTopicOrPartition) }

// Replaces reports whether t is known to be another topic than the one that had id.
func (t Topic) Replaces(id record.TopicID) bool {
	return t.Err == nil && t.ID != id && t.ID != record.TopicID{} && id != record.TopicID{}
}

// Leader returns the leader of p, or NoLeader and the reason.
func (l Metadata) Leader(p record.Partition) (Leader, error) {
	topic := l[p.Topic]
	none := Leader{NoLeader, record.NoEpoch}
	if topic.Err != nil {
		return none, topic.Err
	}
	if p.ID < 0 || int(p.ID) >= len(topic.Leaders) || topic.Leaders[p.ID].Broker < 0 {
		return none, kafka.LeaderNotAvailable
	}
	return topic.Leaders[p.ID], nil
}

// Partitions returns those of all the topics, in order.
func (l Metadata) Partitions() (partitions []record.Partition) {
	for _, name := range l.Names() {
		for id := range l[name].Leaders {
			partitions = append(partitions, record.Partition{Topic: name, ID: int32(id)})
		}
	}
	return partitions
}

// Known returns the latest metadata of the client's topics, with no request.
func (c *Client) Known() Metadata {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.metadata
}

// Metadata returns the metadata of the client's topics, no older than maxAge.
func (c *Client) Metadata(ctx context.Context, maxAge time.Duration) (Metadata, error) {
	c.mu.Lock()
	metadata := c.metadata
	age := time.Since(c.metadataAt)
	c.mu.Unlock()
	if age < maxAge {
		return metadata, nil
	}
	metadata, err := c.refresh(ctx)
	if err != nil && len(c.Known()) > 0 && !TimedOut(err) && ctx.Err() == nil { // it was one broker's turn, and now it is another's
		return c.refresh(ctx)
	}
	return metadata, err
}

// ClusterID returns that of the latest metadata, or "" if it has none.
func (c *Client) ClusterID() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.clusterID
}

func (c *Client) refresh(ctx context.Context) (Metadata, error) {
	asked := time.Now()
	c.mu.Lock()
	c.source.rotate(asked)
	c.mu.Unlock()
	names, err := c.names(ctx)
	if err != nil {
		return nil, err
	}
	metadata, from, err := c.describe(ctx, names)
	if err != nil {
		return nil, err
	}
	maps.DeleteFunc(metadata, func(name string, topic Topic) bool { return topic.Missing() && c.Discovers(name) })
	c.mu.Lock()
	defer c.mu.Unlock()
	overtaken := asked.Before(c.metadataAt)
	if !overtaken && !c.refuses(metadata, from) {
		c.metadata = metadata
		c.metadataAt = asked
	}
	return c.metadata, nil
}

// Describe asks for the metadata of any topics.
func (c *Client) Describe(ctx context.Context, topics []string) (Metadata, error) {
	metadata, _, err := c.describe(ctx, topics)
	return metadata, err
}

// sendMetadata also returns the address that has answered.
func (c *Client) sendMetadata(ctx context.Context, request *kmsg.MetadataRequest) (*kmsg.MetadataResponse, string, error) {
	response, from, err := do[*kmsg.MetadataResponse](ctx, c.ConnPool, Call{Broker: AnyBroker, Request: request})
	if err != nil {
		return nil, from, err
	}
	for _, broker := range response.Brokers {
		c.Locate(broker.NodeID, broker.Host, broker.Port)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := Err(response.ErrorCode); err != nil { // REBOOTSTRAP_REQUIRED
		c.source.listed = nil
		c.source.next(time.Now(), c.cfg.Brokers)
		return nil, from, fmt.Errorf("reading the metadata: %w", err)
	}
	c.source.listed = c.source.listed[:0]
	for _, broker := range response.Brokers {
		c.source.listed = append(c.source.listed, c.addresses[broker.NodeID])
	}
	if response.ClusterID != nil {
		c.clusterID = *response.ClusterID
	}
	return response, from, nil
}

func (c *Client) describe(ctx context.Context, topics []string) (_ Metadata, from string, _ error) {
	metadata := Metadata{}
	request := &kmsg.MetadataRequest{}
	if len(topics) == 0 {
		return metadata, "", nil // the request would be for every topic
	}
	for _, topic := range topics {
		request.Topics = append(request.Topics, kmsg.MetadataRequestTopic{Topic: &topic})
	}
	response, from, err := c.sendMetadata(ctx, request)
	if err != nil {
		return nil, from, err
	}
	for _, t := range response.Topics {
		if t.Topic == nil {
			continue
		}
		topic := Topic{ID: t.TopicID, Leaders: make([]Leader, len(t.Partitions)), Err: Err(t.ErrorCode)}
		for _, p := range t.Partitions {
			if p.Partition < 0 || int(p.Partition) >= len(topic.Leaders) {
				return nil, from, fmt.Errorf("the metadata of topic %q has partition %d of %d", *t.Topic, p.Partition, len(topic.Leaders))
			}
			topic.Leaders[p.Partition] = Leader{p.Leader, p.LeaderEpoch}
		}
		metadata[*t.Topic] = topic
	}
	return metadata, from, nil
}
