package produce

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
)

// A session serves one Send at a time, on connections and producer ids of its own.
// So each partition has one batch in flight, and a sequence number is a count.
type session struct {
	lane       *cluster.Lane
	unused     *identity // by the partitions that have none
	partitions map[int32]*identity
}

// An identity lets a broker drop a batch that it has stored before.
type identity struct {
	producer int64
	epoch    int16
	sequence int32
}

var anonymous = identity{-1, -1, -1}

// identify makes sure that there is an identity for each partition.
func (s *Sender) identify(ctx context.Context, ses *session) error {
	if ses.unused != nil || s.plain.Load() {
		return nil
	}
	response, err := cluster.Do[*kmsg.InitProducerIDResponse](ctx, s.client.Lane, cluster.Call{Broker: cluster.AnyBroker, Request: kmsg.NewPtrInitProducerIDRequest()})
	if err == nil {
		err = cluster.Err(response.ErrorCode)
	}
	switch {
	case err == nil:
		ses.unused = &identity{producer: response.ProducerID, epoch: response.ProducerEpoch}
	case response != nil && final(err), errors.Is(err, cluster.ErrUnsupported):
		s.plain.Store(true)
	default:
		return fmt.Errorf("asking for a producer id: %w", err)
	}
	return nil
}

func (s *session) identity(partition int32) identity {
	if s.partitions[partition] == nil {
		if s.unused == nil {
			return anonymous
		}
		id := *s.unused
		s.partitions[partition] = &id
	}
	return *s.partitions[partition]
}

// advance counts records that a partition has stored.
func (s *session) advance(partition int32, records int) {
	if id := s.partitions[partition]; id != nil {
		id.sequence = (id.sequence + int32(records)) & math.MaxInt32
	}
}

// forget gives a partition a new identity, once the broker's count may differ from
// ours: it would take the next batch for a repeat of one that we gave up on.
func (s *session) forget(partition int32) {
	delete(s.partitions, partition)
	s.unused = nil
}
