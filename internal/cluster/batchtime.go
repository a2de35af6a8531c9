package cluster

import (
	"context"
	"encoding/binary"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/record"
)

// Where a record batch has its format and its newest timestamp.
const (
	magicAt        = 16
	maxTimestampAt = 35
)

// fetchByName is a fetch that needs no topic id.
type fetchByName struct{ *kmsg.FetchRequest }

func (fetchByName) MaxVersion() int16 { return 12 }

// BatchTime returns the newest timestamp, in Unix milliseconds, of the record batch that holds or
// follows offset. It is -1 if there is none, or its format is from before Kafka 0.11.
func (c *Client) BatchTime(ctx context.Context, p record.Partition, offset int64) (int64, error) {
	leader, err := c.Known().Leader(p)
	if err != nil {
		return -1, err
	}
	partition := kmsg.NewFetchRequestTopicPartition()
	partition.Partition = p.ID
	partition.FetchOffset = offset
	partition.PartitionMaxBytes = 1 // a broker always gives the first batch whole
	request := kmsg.NewPtrFetchRequest()
	request.SessionEpoch = -1
	request.Topics = []kmsg.FetchRequestTopic{{Topic: p.Topic, Partitions: []kmsg.FetchRequestTopicPartition{partition}}}
	response, err := Do[*kmsg.FetchResponse](ctx, c.ConnPool, Call{Broker: leader.Broker, Request: fetchByName{request}})
	if err != nil {
		return -1, err
	}
	if len(response.Topics) == 0 || len(response.Topics[0].Partitions) == 0 {
		return -1, Err(response.ErrorCode)
	}
	answer := response.Topics[0].Partitions[0]
	batch := answer.RecordBatches
	if len(batch) < maxTimestampAt+8 || batch[magicAt] < 2 {
		return -1, Err(answer.ErrorCode)
	}
	return int64(binary.BigEndian.Uint64(batch[maxTimestampAt:])), nil
}
