package fetch

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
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

// A result is one partition's answer. It can have both chunks and an error.
type result struct {
	record.Fetched
	chunks  []*record.Chunk
	replica int32 // that the leader prefers, or -1
	err     error
}

// read splits a response into chunks, and gives each partition of q its result. It takes no lock.
func (f *Fetcher) read(q *query, response *kmsg.FetchResponse, body *record.Response) error {
	if response.Version < 4 {
		return errors.New("the broker is older than Kafka 0.11")
	}
	q.withheld = response.ThrottleMillis > 0 && len(response.Topics) == 0
	answers := map[record.Partition]*kmsg.FetchResponseTopicPartition{}
	count := 0
	for _, t := range response.Topics {
		topic := cmp.Or(t.Topic, q.names[t.TopicID])
		for i := range t.Partitions {
			answers[record.Partition{Topic: topic, ID: t.Partitions[i].Partition}] = &t.Partitions[i]
			count++
		}
	}
	for i := 0; i < len(q.asked) && count > 0; i++ {
		if answer := answers[q.asked[i].partition.id]; answer != nil {
			f.readPartition(q, &q.asked[i], answer, body)
			count--
		}
	}
	if count > 0 {
		return errors.New("the response has a partition unasked, or twice")
	}
	return cluster.Err(response.ErrorCode)
}

func (f *Fetcher) readPartition(q *query, a *asked, answer *kmsg.FetchResponseTopicPartition, body *record.Response) {
	res := &result{err: cluster.Err(answer.ErrorCode), replica: answer.PreferredReadReplica}
	res.Partition = a.partition.id
	res.Next = a.offset
	res.HighWaterMark = answer.HighWatermark
	res.Readable = answer.HighWatermark
	if f.cfg.ReadCommitted {
		aborted := make([]record.Transaction, len(answer.AbortedTransactions))
		for i, txn := range answer.AbortedTransactions {
			aborted[i] = record.Transaction{Producer: txn.ProducerID, FirstOffset: txn.FirstOffset}
		}
		res.Aborted = record.NewAborted(aborted)
		res.Readable = answer.LastStableOffset
	}
	if a.member != nil {
		a.member.marks = marks{res.HighWaterMark, res.Readable, res.err == nil}
	}
	var shared *record.Response // without it, the chunks are copies
	if q.zeroCopy && a.zeroCopy && len(answer.RecordBatches) >= shareBytes {
		shared = body
	}
	if res.err == nil {
		res.chunks, res.err = res.Split(answer.RecordBatches, f.cfg.BatchLimit, shared)
	}
	a.result = res
}

func (q *query) hasRecords() bool {
	return slices.ContainsFunc(q.asked, func(a asked) bool { return a.result != nil && len(a.result.chunks) > 0 })
}

// unchanged reports whether a partition is as it was asked for. A new leader, a new stream or a
// corrupt batch may have moved it meanwhile. The caller holds f.mu.
func (f *Fetcher) unchanged(a *asked) bool {
	p := a.partition
	samePosition := a.stream == p.stream && a.offset == p.fetchAt && a.leader == p.leader
	return samePosition && !p.replaced && f.ctx.Err() == nil
}

// accept queues what a response holds. It returns the partitions that need a
// reset, and one of the errors.
func (f *Fetcher) accept(l *link, q *query, requestErr error) (outOfRange []asked, failure error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.sequence++
	now := time.Now()
	crowded := requestErr == nil && q.hasRecords()
	l.idle = requestErr == nil && !crowded
	l.reserved[q.connection] = 0 // what came is queued now
	timedOut := cluster.TimedOut(requestErr)
	if q.backlog || l.depth > 1 {
		l.pace(q.backlog && crowded, f.spare == f.mostSpare, f.queuedAt(l.broker), f.requestSize())
	}
	for i := range q.asked {
		a := &q.asked[i]
		p := a.partition
		if !f.unchanged(a) {
			continue
		}
		p.timedOut = timedOut
		err := requestErr
		switch {
		case err != nil:
		case a.result != nil:
			err = f.enqueue(p, a.result, crowded, now)
		case a.member != nil && a.member.known && !q.withheld: // it has no news
			same := result{Fetched: record.Fetched{HighWaterMark: a.member.highWater, Readable: a.member.readable}, replica: -1}
			err = f.enqueue(p, &same, crowded, now)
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
			outOfRange = append(outOfRange, *a)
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

// queuedAt returns the bytes that a broker's partitions have queued. The caller holds f.mu.
func (f *Fetcher) queuedAt(broker int32) (bytes int) {
	for _, p := range f.partitions {
		if p.broker == broker {
			bytes += p.bytes
		}
	}
	return bytes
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
	p.setEnd(res.HighWaterMark, now)
	p.endAt = now
	if res.replica >= 0 && f.cfg.Rack != "" {
		p.followUntil = now.Add(followerTime)
		f.setBroker(p, res.replica)
	}
	return nil
}
