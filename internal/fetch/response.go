package fetch

import (
	"errors"
	"fmt"
	"time"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/wire"
)

// A query is what one request asked for, and so what its response may hold.
type query struct {
	offsets       map[record.Partition]int64
	streams       map[record.Partition]uint64
	readCommitted bool
	maxBytes      int
	batchLimit    int
}

type response struct {
	throttle   time.Duration
	hasRecords bool
	results    map[record.Partition]*result
}

// A result is one partition's answer. It can have both chunks and an error.
type result struct {
	record.Fetched
	chunks []*record.Chunk
	err    error
}

// read parses a fetch response of version 4 to 11 as it arrives, so that record
// bytes go from the socket to the buffers that messages will point into.
func (q *query) read(r *wire.Reader, version int16) (*response, error) {
	if version < 4 {
		return nil, errors.New("the broker is older than Kafka 0.11")
	}
	// A broker may pass maxBytes to return one whole batch.
	if limit := int64(q.maxBytes) + int64(q.batchLimit); int64(r.Left()) > limit {
		return nil, fmt.Errorf("a response of %d bytes is over the limit of %d; if it is genuine, raise BufferBytes above its size", r.Left(), limit)
	}
	res := &response{throttle: time.Duration(r.Int32()) * time.Millisecond, results: map[record.Partition]*result{}}
	if version >= 7 {
		if err := cluster.Err(r.Int16()); err != nil {
			return nil, err
		}
		r.Int32() // session id
	}
	for topics := r.Count(6); topics > 0 && r.Err() == nil; topics-- {
		topic := r.Text()
		for partitions := r.Count(30); partitions > 0; partitions-- {
			id := record.Partition{Topic: topic, ID: r.Int32()}
			if r.Err() != nil {
				break
			}
			if _, asked := q.offsets[id]; !asked || res.results[id] != nil {
				return nil, fmt.Errorf("the response has topic %q, partition %d unasked or twice", id.Topic, id.ID)
			}
			res.results[id] = q.readPartition(r, version, id)
			res.hasRecords = res.hasRecords || len(res.results[id].chunks) > 0
		}
	}
	return res, r.Err()
}

func (q *query) readPartition(r *wire.Reader, version int16, id record.Partition) *result {
	res := &result{err: cluster.Err(r.Int16())}
	res.Partition, res.Next, res.HighWaterMark = id, q.offsets[id], r.Int64()
	lastStable := r.Int64()
	if version >= 5 {
		r.Int64() // log start offset
	}
	var aborted []record.Transaction
	for n := r.Count(16); n > 0 && r.Err() == nil; n-- {
		aborted = append(aborted, record.Transaction{Producer: r.Int64(), FirstOffset: r.Int64()})
	}
	if res.Readable = res.HighWaterMark; q.readCommitted {
		res.Aborted, res.Readable = record.NewAborted(aborted), lastStable
	}
	if version >= 11 {
		r.Int32() // preferred read replica, which is set only for a client that names its rack
	}
	if size := r.Count(1); res.err != nil {
		r.Skip(size)
	} else {
		res.chunks, res.err = res.Read(r, size, q.batchLimit)
	}
	return res
}
