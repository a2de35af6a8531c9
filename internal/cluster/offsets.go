package cluster

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/record"
)

// The timestamps that ask ListOffsets for the ends of a log.
const (
	LogEnd   = -1
	LogStart = -2
)

// Failures says why partitions are missing from a result.
type Failures map[record.Partition]error

// Add gives partitions one cause.
func (f Failures) Add(err error, partitions ...record.Partition) {
	for _, p := range partitions {
		f[p] = err
	}
}

// An Offset is a place in a log, and what the broker said of it.
type Offset struct {
	At    int64
	Epoch int32
	Time  int64 // of the message there, if it was looked up by time
}

// ListOffsets returns the LogStart or LogEnd of partitions, or their first offsets from a time
// in Unix milliseconds on, if they have any. It makes one request to each leader at once.
// With stable, the end is where the oldest open transaction began.
func (c *Client) ListOffsets(ctx context.Context, partitions []record.Partition, which int64, stable bool) (map[record.Partition]Offset, Failures) {
	offsets := map[record.Partition]Offset{}
	failures := Failures{}
	if len(partitions) == 0 {
		return offsets, failures
	}
	metadata, err := c.Metadata(ctx, 100*time.Millisecond)
	if err != nil {
		failures.Add(err, partitions...)
		return offsets, failures
	}
	led := map[int32][]record.Partition{}
	for _, p := range partitions {
		if leader, err := metadata.Leader(p); err != nil {
			failures[p] = err
		} else {
			led[leader.Broker] = append(led[leader.Broker], p)
		}
	}
	var (
		requests sync.WaitGroup
		mu       sync.Mutex
	)
	for leader, partitions := range led {
		requests.Go(func() {
			response, err := Do[*kmsg.ListOffsetsResponse](ctx, c.ConnPool, Call{Broker: leader, Request: listing(partitions, which, stable)})
			mu.Lock()
			defer mu.Unlock()
			failures.Add(cmp.Or[error](err, kafka.OffsetNotAvailable), partitions...)
			if err != nil {
				return
			}
			for _, t := range response.Topics {
				for _, p := range t.Partitions {
					if id := (record.Partition{Topic: t.Topic, ID: p.Partition}); p.ErrorCode != 0 {
						failures[id] = Err(p.ErrorCode)
					} else if p.Offset >= 0 {
						offsets[id] = Offset{p.Offset, p.LeaderEpoch, p.Timestamp}
						delete(failures, id)
					} else if which >= 0 {
						delete(failures, id)
					}
				}
			}
		})
	}
	requests.Wait()
	return offsets, failures
}

func listing(partitions []record.Partition, which int64, stable bool) *kmsg.ListOffsetsRequest {
	request := &kmsg.ListOffsetsRequest{ReplicaID: -1, IsolationLevel: Isolation(stable)}
	for topic, ids := range ByTopic(partitions) {
		t := kmsg.ListOffsetsRequestTopic{Topic: topic}
		for _, id := range ids {
			t.Partitions = append(t.Partitions, kmsg.ListOffsetsRequestTopicPartition{Partition: id, CurrentLeaderEpoch: record.NoEpoch, Timestamp: which})
		}
		request.Topics = append(request.Topics, t)
	}
	return request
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
