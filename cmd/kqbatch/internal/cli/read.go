package cli

import (
	"context"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
)

// readAll shows each message of a topic, up to its present end, to a function. It joins no group.
func (c *connection) readAll(ctx context.Context, topic string, see func(kafka.Message) error) error {
	starts, ends, err := c.bounds(ctx, topic)
	if err != nil {
		return err
	}
	unread := map[int32]int64{} // the end of each partition that has more
	from := map[int32]kgo.Offset{}
	starts.Each(func(start kadm.ListedOffset) {
		if end := ends[topic][start.Partition].Offset; start.Offset < end {
			unread[start.Partition] = end
			from[start.Partition] = kgo.NewOffset().At(start.Offset)
		}
	})
	c.client.AddConsumePartitions(map[string]map[int32]kgo.Offset{topic: from})
	for len(unread) > 0 {
		bounded, cancel := context.WithTimeout(ctx, c.timeout)
		fetches := c.client.PollFetches(bounded)
		cancel()
		if err := fetches.Err(); err != nil {
			return failed("cannot read "+topic+" to its end", err)
		}
		for r := range fetches.RecordsAll() {
			end := unread[r.Partition]
			if r.Offset+1 >= end {
				delete(unread, r.Partition)
				c.client.RemoveConsumePartitions(map[string][]int32{topic: {r.Partition}})
			}
			if r.Offset >= end || r.Attrs.IsControl() {
				continue
			}
			if err := see(messageOf(r)); err != nil {
				return err
			}
		}
	}
	return nil
}

func messageOf(r *kgo.Record) kafka.Message {
	m := kafka.Message{Topic: r.Topic, Partition: int(r.Partition), Offset: r.Offset, Time: r.Timestamp, Key: r.Key, Value: r.Value}
	for _, h := range r.Headers {
		m.Headers = append(m.Headers, kafka.Header{Key: h.Key, Value: h.Value})
	}
	return m
}
