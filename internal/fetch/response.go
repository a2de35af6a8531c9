package fetch

import (
	"errors"
	"fmt"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
)

const (
	// Messages point into the response only while responses and chunks go through
	// faster than zeroCopyTime, and for a part of at least shareBytes. Otherwise chunks
	// are copied, so that a slow batch pins a chunk and not the whole response.
	zeroCopyTime = 100 * time.Millisecond
	shareBytes   = 64 << 10
	// followerTime is how long a partition is read from a follower before the leader is
	// asked again. After a follower has failed, no other is asked for during followerPause.
	followerTime  = time.Minute
	followerPause = 15 * time.Second
)

// A query is what one request asked for, and so what its response may hold.
type query struct {
	asked    map[record.Partition]asked
	names    map[record.TopicID]string
	sent     time.Time
	backlog  bool // it asked for one
	zeroCopy bool // it follows hard on the one before
}

// asked is a partition as it was at the time of a request.
type asked struct {
	stream   uint64
	offset   int64
	epoch    int32
	leader   cluster.Leader
	zeroCopy bool
}

// A result is one partition's answer. It can have both chunks and an error.
type result struct {
	record.Fetched
	chunks  []*record.Chunk
	replica int32 // that the leader prefers, or -1
	err     error
}

// read splits a response into chunks. It takes no lock.
func (f *Fetcher) read(q *query, response *kmsg.FetchResponse) (map[record.Partition]*result, error) {
	if response.Version < 4 {
		return nil, errors.New("the broker is older than Kafka 0.11")
	}
	results := make(map[record.Partition]*result, len(q.asked))
	for _, t := range response.Topics {
		if t.Topic == "" {
			t.Topic = q.names[t.TopicID]
		}
		for i := range t.Partitions {
			p := &t.Partitions[i]
			id := record.Partition{Topic: t.Topic, ID: p.Partition}
			a, ok := q.asked[id]
			if !ok || results[id] != nil {
				return nil, fmt.Errorf("the response has topic %q, partition %d unasked or twice", id.Topic, id.ID)
			}
			res := &result{err: cluster.Err(p.ErrorCode), replica: p.PreferredReadReplica}
			res.Partition = id
			res.Next = a.offset
			res.HighWaterMark = p.HighWatermark
			res.Readable = p.HighWatermark
			if f.cfg.ReadCommitted {
				aborted := make([]record.Transaction, len(p.AbortedTransactions))
				for i, txn := range p.AbortedTransactions {
					aborted[i] = record.Transaction{Producer: txn.ProducerID, FirstOffset: txn.FirstOffset}
				}
				res.Aborted = record.NewAborted(aborted)
				res.Readable = p.LastStableOffset
			}
			results[id] = res
			if res.err == nil {
				res.chunks, res.err = res.Split(p.RecordBatches, f.cfg.BatchLimit, q.zeroCopy && a.zeroCopy && len(p.RecordBatches) >= shareBytes)
			}
		}
	}
	return results, cluster.Err(response.ErrorCode)
}

func hasRecords(results map[record.Partition]*result) bool {
	for _, res := range results {
		if len(res.chunks) > 0 {
			return true
		}
	}
	return false
}

// unchangedSince reports whether p is as it was asked for. A new leader, a new stream or a
// corrupt batch may have moved it meanwhile. The caller holds f.mu.
func (f *Fetcher) unchangedSince(p *partition, q *query) bool {
	a, ok := q.asked[p.id]
	samePosition := a.stream == p.stream && a.offset == p.fetchAt && a.leader == p.leader
	return ok && samePosition && !p.replaced && f.ctx.Err() == nil
}

// accept queues what a response holds. It returns the partitions that need a
// reset, and one of the errors.
func (f *Fetcher) accept(q *query, results map[record.Partition]*result, requestErr error) (outOfRange []*partition, failure error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.sequence++
	now := time.Now()
	crowded := hasRecords(results)
	for _, p := range f.partitions {
		if !f.unchangedSince(p, q) {
			continue
		}
		err := requestErr
		if res := results[p.id]; err == nil && res != nil {
			err = f.enqueue(p, res, crowded, now)
		}
		switch {
		case p.broker != p.leader.Broker && (err != nil || now.After(p.followUntil)): // the leader knows better
			if err != nil { // or the leader would send it straight back
				f.leadersUntil = now.Add(followerPause)
				failure = fmt.Errorf("turning from a follower to the leader: %w", p.failure(err))
			}
			f.setBroker(p, p.leader.Broker)
			continue
		case err == nil:
			p.fetchFault.Observe(now, nil)
			p.backoff = cluster.Backoff{}
			continue
		case !errors.Is(err, kafka.OffsetOutOfRange):
			failure = p.failure(err)
		case len(p.queue) == 0: // until then, the position rests on unverified headers
			outOfRange = append(outOfRange, p)
		}
		since := now
		if cluster.TimedOut(err) {
			since = q.sent
		}
		p.fetchFault.Observe(since, err)
		f.backOff(p, p.backoff.Next())
	}
	return outOfRange, failure
}

func (p *partition) failure(err error) error {
	return &partitionError{fmt.Errorf("topic %q, partition %d, offset %d: %w", p.id.Topic, p.id.ID, p.fetchAt, err), p.id.Topic}
}

type partitionError struct {
	error
	topic string
}

func (e *partitionError) Unwrap() error { return e.error }

func (f *Fetcher) enqueue(p *partition, res *result, crowded bool, now time.Time) error {
	if res.err == nil && p.epochs.Before(p.fetchAt) == record.NoEpoch && len(res.chunks) == 0 {
		p.epochs = record.EpochsBefore(p.leader.Epoch) // this leader has all that is below
	}
	for _, start := range res.Epochs {
		p.epochs.Add(start.Offset, start.Epoch)
	}
	p.confirmed = p.leader.Epoch // it was before the fetch, and so is all that the fetch has brought
	p.measure(res.chunks)
	for _, chunk := range res.chunks {
		p.bytes += chunk.Size()
		f.push(p, queued{chunk: chunk, from: p.fetchAt, arrived: now})
		p.fetchAt = chunk.Next()
		p.served = f.sequence
		p.trimmed = false
	}
	// It may have got nothing only because the response was full.
	p.lagging = res.err == nil && res.Readable > p.fetchAt && (res.Largest > 0 || crowded)
	if res.Largest > 0 {
		p.largest = res.Largest
	}
	if res.err != nil {
		return res.err
	}
	p.end = res.HighWaterMark
	p.endAt = now
	if res.replica >= 0 && f.cfg.Rack != "" {
		p.followUntil = now.Add(followerTime)
		f.setBroker(p, res.replica)
	}
	return nil
}
