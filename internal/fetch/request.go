package fetch

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
)

const (
	maxThrottle = 30 * time.Second
	// lastByName is the last version of a fetch that names its topics.
	lastByName = 12
)

// NewPool returns the connections for one member's fetches.
func NewPool(cfg Config, client *cluster.Client) *cluster.ConnPool {
	// A broker may pass MaxBytes to return one whole batch.
	return client.NewBulkPool(min(cfg.MaxBytes, cfg.Prefetch) + cfg.BatchLimit)
}

// byName is a fetch of topics that have no id.
type byName struct{ *kmsg.FetchRequest }

func (byName) MaxVersion() int16 { return lastByName }

// fetchFrom keeps one request in flight to a broker, while there is room.
func (f *Fetcher) fetchFrom(ctx context.Context, broker int32) {
	var (
		c        requestHistory
		timedOut bool
	)
	for {
		request, q := f.plan(ctx, broker, &c)
		if q == nil {
			return
		}
		if request == nil {
			f.report(ctx, broker, f.validate(ctx, broker, q))
			continue
		}
		q.sent = time.Now()
		q.zeroCopy = q.sent.Sub(c.last) < zeroCopyTime
		c.last = q.sent
		if timedOut && q.backlog { // the broker may need longer to read it from disk
			request.MinBytes = 1
			request.MaxWaitMillis = int32(f.client.Timeout().Milliseconds())
		}
		call := cluster.Call{Broker: broker, Request: request, Wait: time.Duration(request.MaxWaitMillis) * time.Millisecond}
		if _, named := q.names[record.TopicID{}]; named {
			call.Request = byName{request}
		}
		var results map[record.Partition]*result
		response, err := cluster.Do[*kmsg.FetchResponse](ctx, f.pool, call)
		timedOut = cluster.TimedOut(err)
		if err == nil {
			results, err = f.read(q, response)
		}
		c.idle = err == nil && !hasRecords(results)
		outOfRange, failure := f.accept(q, results, err)
		if len(outOfRange) > 0 {
			failure = errors.Join(failure, f.reset(ctx, broker, outOfRange, q))
		}
		f.report(ctx, broker, failure)
		if response != nil && response.ThrottleMillis > 0 {
			cluster.Sleep(ctx, min(time.Duration(response.ThrottleMillis)*time.Millisecond, maxThrottle))
		}
	}
}

func (f *Fetcher) report(ctx context.Context, broker int32, failure error) {
	if failure != nil && ctx.Err() == nil {
		if of, ok := errors.AsType[*partitionError](failure); !ok || !f.client.Dropped(ctx, of.topic) {
			f.log.Retrying("fetch failed", failure, "broker", broker)
		}
		if errors.Is(failure, errFutureEpoch) || errors.Is(failure, kafka.FencedLeaderEpoch) || errors.Is(failure, kafka.NotLeaderForPartition) {
			f.client.Distrust()
		}
		f.askForLeaders()
	}
}

func newQuery(partitions []*partition) *query {
	q := &query{asked: make(map[record.Partition]asked, len(partitions)), names: map[record.TopicID]string{}}
	for _, p := range partitions {
		zeroCopy := p.zeroCopy && !p.degraded && (len(p.queue) == 0 || time.Since(p.queue[0].arrived) < zeroCopyTime)
		q.asked[p.id] = asked{p.stream, p.fetchAt, p.epochs.Before(p.fetchAt), p.leader, zeroCopy}
		q.names[p.topicID] = p.id.Topic
		q.backlog = q.backlog || p.lagging
	}
	return q
}

// request asks for share bytes of each partition, and size in all. A broker fills
// a response in the order of the request, so the partitions with no backlog go
// first, and then the hungriest.
func (f *Fetcher) request(partitions []*partition, size, share int, wait time.Duration) (*kmsg.FetchRequest, *query) {
	slices.SortStableFunc(partitions, func(a, b *partition) int {
		switch {
		case a.lagging == b.lagging:
			return cmp.Or(cmp.Compare(a.bytes, b.bytes), cmp.Compare(a.served, b.served))
		case a.lagging:
			return 1
		}
		return -1
	})
	request := kmsg.NewPtrFetchRequest()
	request.IsolationLevel = cluster.Isolation(f.cfg.ReadCommitted)
	request.MaxWaitMillis = int32(wait.Milliseconds())
	request.ReplicaID = -1
	request.MinBytes = int32(min(f.cfg.MinBytes, size))
	request.MaxBytes = int32(size)
	if time.Now().After(f.leadersUntil) {
		request.Rack = f.cfg.Rack
	}
	room := int64(size)
	for n, p := range partitions {
		// A broker cuts a batch off at the limit, and that part is useless. So ask for
		// whole batches, and for one at least.
		most := max(share-share%max(p.largest, 1), p.largest)
		if p.lean {
			most = min(most, p.bytesUntilBound())
			request.MinBytes = 1
		}
		if p.lagging {
			if room <= 0 { // the rest would cost the broker a look-up each, and get nothing
				partitions = partitions[:n]
				break
			}
			room -= int64(most)
			// A broker counts no more than this towards MinBytes, and a backlog must not wait.
			request.MinBytes = min(request.MinBytes, int32(most))
		}
		i := len(request.Topics) - 1
		if i < 0 || request.Topics[i].Topic != p.id.Topic { // a topic may recur, which keeps the order
			i++
			request.Topics = append(request.Topics, kmsg.FetchRequestTopic{Topic: p.id.Topic, TopicID: p.topicID})
		}
		entry := kmsg.NewFetchRequestTopicPartition()
		entry.Partition = p.id.ID
		entry.FetchOffset = p.fetchAt
		entry.PartitionMaxBytes = int32(most)
		entry.CurrentLeaderEpoch = p.leader.Epoch // so that no later leader answers before the position is validated
		request.Topics[i].Partitions = append(request.Topics[i].Partitions, entry)
	}
	return request, newQuery(partitions)
}
