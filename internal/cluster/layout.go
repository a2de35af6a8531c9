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

// A Layout is topics by name. It is never changed once returned.
type Layout map[string]Topic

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
func (l Layout) Leader(p record.Partition) (Leader, error) {
	topic, none := l[p.Topic], Leader{NoLeader, record.NoEpoch}
	if topic.Err != nil {
		return none, topic.Err
	}
	if p.ID < 0 || int(p.ID) >= len(topic.Leaders) || topic.Leaders[p.ID].Broker < 0 {
		return none, kafka.LeaderNotAvailable
	}
	return topic.Leaders[p.ID], nil
}

// Partitions returns those of all the topics, in order.
func (l Layout) Partitions() (partitions []record.Partition) {
	for _, name := range l.Names() {
		for id := range l[name].Leaders {
			partitions = append(partitions, record.Partition{Topic: name, ID: int32(id)})
		}
	}
	return partitions
}

// Known returns the latest layout of the client's topics, with no request.
func (c *Client) Known() Layout {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.layout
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
	asked := time.Now()
	names, err := c.names(ctx)
	if err != nil {
		return nil, err
	}
	layout, err := c.describe(ctx, names, create)
	if err != nil {
		return nil, err
	}
	maps.DeleteFunc(layout, func(name string, topic Topic) bool { return topic.Missing() && c.discovers(name) })
	c.mu.Lock()
	defer c.mu.Unlock()
	if !asked.Before(c.layoutAt) { // or an older view could undo a newer one
		c.layout, c.layoutAt = layout, asked
	}
	return c.layout, nil
}

// Describe asks for the layout of any topics.
func (c *Client) Describe(ctx context.Context, topics []string) (Layout, error) {
	return c.describe(ctx, topics, false)
}

func (c *Client) metadata(ctx context.Context, request *kmsg.MetadataRequest) (*kmsg.MetadataResponse, error) {
	response, err := Do[*kmsg.MetadataResponse](ctx, c.Lane, Call{Broker: AnyBroker, Request: request})
	if err != nil {
		return nil, err
	}
	if err := Err(response.ErrorCode); err != nil {
		return nil, fmt.Errorf("reading the metadata: %w", err)
	}
	for _, broker := range response.Brokers {
		c.Locate(broker.NodeID, broker.Host, broker.Port)
	}
	return response, nil
}

func (c *Client) describe(ctx context.Context, topics []string, create bool) (Layout, error) {
	layout, request := Layout{}, &kmsg.MetadataRequest{AllowAutoTopicCreation: create}
	if len(topics) == 0 {
		return layout, nil // the request would be for every topic
	}
	for _, topic := range topics {
		request.Topics = append(request.Topics, kmsg.MetadataRequestTopic{Topic: &topic})
	}
	response, err := c.metadata(ctx, request)
	if err != nil {
		return nil, err
	}
	for _, t := range response.Topics {
		if t.Topic == nil {
			continue
		}
		topic := Topic{ID: t.TopicID, Leaders: make([]Leader, len(t.Partitions)), Err: Err(t.ErrorCode)}
		for _, p := range t.Partitions {
			if p.Partition < 0 || int(p.Partition) >= len(topic.Leaders) {
				return nil, fmt.Errorf("the metadata of topic %q has partition %d of %d", *t.Topic, p.Partition, len(topic.Leaders))
			}
			topic.Leaders[p.Partition] = Leader{p.Leader, p.LeaderEpoch}
		}
		layout[*t.Topic] = topic
	}
	return layout, nil
}
