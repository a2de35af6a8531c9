package cluster

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// listPeriod is the least time between two listings of all topics, which cost a large cluster much.
const listPeriod = 1500 * time.Millisecond

// Discover adds to the client's topics those that match, for as long as they exist. Call it before first use.
func (c *Client) Discover(match func(topic string) bool) { c.match = match }

// Names returns the topics in order. It is never nil.
func (l Metadata) Names() []string {
	return append([]string{}, slices.Sorted(maps.Keys(l))...)
}

// names returns the topics to describe.
func (c *Client) names(ctx context.Context) ([]string, error) {
	c.mu.Lock()
	matched := c.matched
	fresh := time.Since(c.listedAt) < listPeriod
	c.mu.Unlock()
	if c.match == nil || fresh {
		return slices.Concat(c.topics, matched), nil
	}
	asked := time.Now()
	response, _, err := c.sendMetadata(ctx, &kmsg.MetadataRequest{})
	if err != nil {
		return nil, err
	}
	matched = nil
	for _, t := range response.Topics {
		if t.Topic != nil && !t.IsInternal && c.Discovers(*t.Topic) {
			matched = append(matched, *t.Topic)
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !asked.Before(c.listedAt) {
		c.matched = matched
		c.listedAt = asked
	}
	return slices.Concat(c.topics, c.matched), nil
}

// Discovers reports whether a topic is read for a pattern, and not by name.
func (c *Client) Discovers(topic string) bool {
	return c.match != nil && c.match(topic) && !slices.Contains(c.topics, topic)
}

// Dropped reports whether a topic was discovered and is gone, so that its faults are no news. If
// the latest metadata still has it, it looks again.
func (c *Client) Dropped(ctx context.Context, topic string) bool {
	if !c.Discovers(topic) {
		return false
	}
	if _, there := c.Known()[topic]; there {
		_, _ = c.Metadata(ctx, 10*time.Millisecond) // on an error it is still there
	}
	_, there := c.Known()[topic]
	return !there
}
