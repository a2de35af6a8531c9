package fetch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol/fetch"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
)

const (
	// transferTime is allowed, beyond the usual timeout, for a large response.
	transferTime = 20 * time.Second
	maxThrottle  = 30 * time.Second
)

// fetchFrom keeps one request in flight to a broker, while there is room.
func (f *Fetcher) fetchFrom(ctx context.Context, broker int32) {
	for last := (time.Time{}); ; {
		request, q := f.plan(ctx, broker, last)
		if last = time.Now(); request == nil {
			return
		}
		call := cluster.Call{Broker: broker, Request: request, Wait: f.cfg.MaxWait + transferTime}
		res, err := cluster.Stream(ctx, f.client, call, q.read)
		if ctx.Err() != nil {
			return
		}
		outOfRange, failure := f.accept(ctx, broker, q, res, err)
		if len(outOfRange) > 0 {
			failure = errors.Join(failure, f.reset(ctx, outOfRange, q))
		}
		if failure != nil && ctx.Err() == nil {
			f.log.Retrying("fetch failed", failure, "broker", broker)
			f.askForLeaders()
		}
		if err == nil && res.throttle > 0 {
			cluster.Sleep(ctx, min(res.throttle, maxThrottle))
		}
	}
}

// request asks for share bytes of each partition, and size in all. A broker fills
// a response in the order of the request, so the partitions with no backlog go
// first, and then the hungriest.
func (f *Fetcher) request(partitions []*partition, size, share int, wait time.Duration) (*fetch.Request, *query) {
	rank := map[bool]int{true: 1}
	slices.SortStableFunc(partitions, func(a, b *partition) int {
		if a.lagging != b.lagging {
			return rank[a.lagging] - rank[b.lagging]
		}
		return cmp.Or(cmp.Compare(a.bytes, b.bytes), cmp.Compare(a.served, b.served))
	})
	room := int64(size)
	q := &query{
		offsets: make(map[record.Partition]int64, len(partitions)), streams: make(map[record.Partition]uint64, len(partitions)),
		readCommitted: f.cfg.ReadCommitted, maxBytes: size, batchLimit: f.cfg.BatchLimit,
	}
	request := &fetch.Request{
		ReplicaID: -1, SessionEpoch: -1, IsolationLevel: cluster.Isolation(f.cfg.ReadCommitted),
		MaxWaitTime: int32(wait.Milliseconds()), MinBytes: int32(min(f.cfg.MinBytes, size)), MaxBytes: int32(size),
	}
	for _, p := range partitions {
		// A broker cuts a batch off at the limit, and that part is useless. So ask for
		// whole batches, and for one at least.
		most := max(share-share%max(p.largest, 1), p.largest)
		if p.lagging {
			if room <= 0 {
				continue // it would cost the broker a look-up, and get nothing
			}
			room -= int64(most)
			// A broker counts no more than this towards MinBytes, and a backlog must not wait.
			request.MinBytes = min(request.MinBytes, int32(most))
		}
		q.offsets[p.id], q.streams[p.id] = p.fetchAt, p.stream
		i := len(request.Topics) - 1
		if i < 0 || request.Topics[i].Topic != p.id.Topic { // a topic may recur, which keeps the order
			i, request.Topics = i+1, append(request.Topics, fetch.RequestTopic{Topic: p.id.Topic})
		}
		request.Topics[i].Partitions = append(request.Topics[i].Partitions, fetch.RequestPartition{
			Partition: p.id.ID, FetchOffset: p.fetchAt, CurrentLeaderEpoch: -1, LogStartOffset: -1,
			PartitionMaxBytes: int32(most),
		})
	}
	return request, q
}

// accept queues what a response holds. It returns the partitions that need a
// reset, and one of the errors.
func (f *Fetcher) accept(ctx context.Context, broker int32, q *query, res *response, requestErr error) (outOfRange []*partition, failure error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.responses++
	now := time.Now()
	for _, p := range f.partitions {
		// A new leader or a corrupt batch may have moved the position meanwhile.
		if offset, asked := q.offsets[p.id]; !asked || offset != p.fetchAt || q.streams[p.id] != p.stream || p.leader != broker || ctx.Err() != nil {
			continue
		}
		err := requestErr
		if err == nil && res.results[p.id] != nil {
			err = f.enqueue(p, res.results[p.id], res.hasRecords, now)
		}
		if p.fetchFault.Observe(now, err); err == nil {
			p.backoff = cluster.Backoff{}
			continue
		}
		f.rest(p, p.backoff.Next())
		switch {
		case !errors.Is(err, kafka.OffsetOutOfRange):
			failure = fmt.Errorf("topic %q, partition %d, offset %d: %w", p.id.Topic, p.id.ID, p.fetchAt, err)
		case len(p.queue) == 0: // until then, the position rests on unverified headers
			outOfRange = append(outOfRange, p)
		}
	}
	return outOfRange, failure
}

func (f *Fetcher) enqueue(p *partition, res *result, crowded bool, now time.Time) error {
	for _, chunk := range res.chunks {
		p.bytes += chunk.Size()
		f.push(p, queued{chunk: chunk, from: p.fetchAt})
		p.fetchAt, p.served, p.trimmed = chunk.Next(), f.responses, false
	}
	// It may have got nothing only because the response was full.
	p.lagging = res.err == nil && res.Readable > p.fetchAt && (res.Largest > 0 || crowded)
	if res.Largest > 0 {
		p.largest = res.Largest
	}
	if res.err == nil {
		p.end, p.endAt = res.HighWaterMark, now
	}
	return res.err
}
