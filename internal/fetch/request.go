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
	for {
		request, q := f.plan(ctx, broker)
		if request == nil {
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
			select {
			case f.reroute <- struct{}{}:
			default:
			}
		}
		if err == nil && res.throttle > 0 {
			cluster.Sleep(ctx, min(res.throttle, maxThrottle))
		}
	}
}

// plan waits until the broker's share of the prefetch has room, and returns the
// next request. It returns nil when ctx ends.
//
// The share is two responses: one being decoded and one in flight.
func (f *Fetcher) plan(ctx context.Context, broker int32) (*fetch.Request, *query) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for ; ctx.Err() == nil; f.canFetch.Wait() {
		size := max(1, min(f.cfg.MaxBytes, f.cfg.Prefetch/2/max(f.leaders, 1)))
		queued, ready := 0, 0
		for _, p := range f.partitions {
			if p.leader == broker {
				queued += p.bytes
				if !p.resting {
					ready++
				}
			}
		}
		if ready > 0 && queued <= size {
			wanted := slices.DeleteFunc(slices.Clone(f.partitions), func(p *partition) bool { return p.leader != broker || p.resting })
			return f.request(wanted, size)
		}
	}
	return nil, nil
}

// request divides size among the partitions that have a backlog. A broker fills
// a response in the order of the request, so the hungriest partition goes first.
func (f *Fetcher) request(partitions []*partition, size int) (*fetch.Request, *query) {
	slices.SortStableFunc(partitions, func(a, b *partition) int {
		return cmp.Or(cmp.Compare(a.bytes, b.bytes), cmp.Compare(a.served, b.served))
	})
	behind := 0
	for _, p := range partitions {
		if p.end != p.fetchAt {
			behind++
		}
	}
	share, room := max(size/max(behind, 1), min(f.cfg.MinShare, size/8)), int64(size)

	q := &query{offsets: make(map[record.Partition]int64, len(partitions)), readCommitted: f.cfg.ReadCommitted, maxBytes: size, batchLimit: f.cfg.BatchLimit}
	request := &fetch.Request{
		ReplicaID: -1, SessionEpoch: -1, IsolationLevel: cluster.Isolation(f.cfg.ReadCommitted),
		MaxWaitTime: int32(f.cfg.MaxWait.Milliseconds()), MinBytes: int32(min(f.cfg.MinBytes, size)), MaxBytes: int32(size),
	}
	for _, p := range partitions {
		// A broker cuts a batch off at the limit, and that part is useless. So ask for
		// whole batches, and for one at least.
		most := max(share-share%max(p.largest, 1), p.largest)
		if p.backlog {
			if room <= 0 {
				continue // it would cost the broker a look-up, and get nothing
			}
			room -= int64(most)
			// A broker counts no more than this towards MinBytes, and a backlog must not wait.
			request.MinBytes = min(request.MinBytes, int32(most))
		}
		q.offsets[p.id] = p.fetchAt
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
		if offset, asked := q.offsets[p.id]; !asked || offset != p.fetchAt || p.leader != broker || ctx.Err() != nil {
			continue
		}
		err := requestErr
		if err == nil && res.results[p.id] != nil {
			err = f.enqueue(p, res.results[p.id], now)
		}
		if p.fetchFault.Observe(err); err == nil {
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

func (f *Fetcher) enqueue(p *partition, res *result, now time.Time) error {
	for _, chunk := range res.chunks {
		p.bytes += chunk.Size()
		f.push(p, queued{chunk: chunk})
		p.fetchAt, p.served = res.Next, f.responses
	}
	p.backlog = res.Largest > 0 && res.readable > p.fetchAt
	if res.Largest > 0 {
		p.largest = res.Largest
	}
	if res.err == nil {
		p.end, p.endAt = res.HighWaterMark, now
	}
	return res.err
}
