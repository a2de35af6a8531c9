package cluster

import (
	"context"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// TopicSetting returns one setting of a topic, or "" if the broker has none of that name.
func (c *Client) TopicSetting(ctx context.Context, topic, name string) (string, error) {
	request := &kmsg.DescribeConfigsRequest{Resources: []kmsg.DescribeConfigsRequestResource{{
		ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: topic, ConfigNames: []string{name},
	}}}
	response, err := Do[*kmsg.DescribeConfigsResponse](ctx, c.ConnPool, Call{Broker: AnyBroker, Request: request})
	if err != nil {
		return "", err
	}
	for _, resource := range response.Resources {
		if err := Err(resource.ErrorCode); err != nil {
			return "", err
		}
		for _, config := range resource.Configs {
			if config.Name == name && config.Value != nil {
				return *config.Value, nil
			}
		}
	}
	return "", nil
}
