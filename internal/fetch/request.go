package fetch

import (
	"context"
	"errors"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
)

const maxThrottle = 30 * time.Second

// A query is what one request asks for, and so what its response may hold.
type query struct {
	asked      []asked
	names      map[record.TopicID]string
	connection int
	validates  bool // it asks whether the positions are in the log, and fetches nothing

	minBytes, maxBytes int
	wait               time.Duration
	rack               string
	inSession          bool

	sent     time.Time
	backlog  bool // it asks for one
	timedOut bool // one of its partitions had no answer the last time
	withheld bool // the broker's quota has emptied the response, which so says nothing of the logs
	zeroCopy bool // it follows hard on the one before
}

// asked is a partition as it was at the time of a request.
type asked struct {
	partition *partition
	question
	stream   uint64
	epoch    int32 // of the position
	leader   cluster.Leader
	zeroCopy bool

	member *member // if the request is in a session
	result *result // nil if the response has left it out
}

func newQuery(partitions []*partition) *query {
	q := &query{asked: make([]asked, len(partitions)), names: map[record.TopicID]string{}, sent: time.Now()}
	for i, p := range partitions {
		q.asked[i] = asked{
			partition: p, stream: p.stream, epoch: p.epochs.Before(p.fetchAt), leader: p.leader,
			// The leader's epoch is sent so that no later leader answers before the position is validated.
			question: question{topicID: p.topicID, offset: p.fetchAt, leaderEpoch: p.leader.Epoch},
			zeroCopy: p.zeroCopy && !p.degraded && (len(p.queue) == 0 || q.sent.Sub(p.queue[0].arrived) < zeroCopyTime),
		}
		if i == 0 || p.topicID != partitions[i-1].topicID {
			q.names[p.topicID] = p.id.Topic
		}
		q.backlog = q.backlog || p.lagging
		q.timedOut = q.timedOut || p.timedOut
	}
	return q
}

// fetchFrom keeps requests in flight to a broker, while there is room.
func (f *Fetcher) fetchFrom(ctx context.Context, broker int32) {
	pl := &planner{Fetcher: f, link: &link{broker: broker, depth: 1}}
	for q := pl.next(ctx); q != nil; q = pl.next(ctx) {
		f.spawn(func() {
			if q.validates {
				f.report(ctx, broker, f.validate(ctx, broker, q))
			} else {
				f.fetch(ctx, pl.link, q)
			}
			f.finish(pl.link, q)
		})
	}
}

// finish frees the connection and the partitions of a request.
func (f *Fetcher) finish(l *link, q *query) {
	f.mu.Lock()
	defer f.mu.Unlock()
	l.busy[q.connection] = false
	l.reserved[q.connection] = 0
	for i := range q.asked {
		if p := q.asked[i].partition; p.inFlight == q {
			p.inFlight = nil
		}
	}
	f.canFetch.Broadcast()
}

func (f *Fetcher) fetch(ctx context.Context, l *link, q *query) {
	request := f.request(l, q)
	call := cluster.FetchCall{Call: cluster.Call{Broker: l.broker, Request: request, Wait: q.wait}}
	_, call.ByName = q.names[record.TopicID{}]
	response, body, err := f.pool[q.connection].Fetch(ctx, call)
	if err == nil {
		err = f.read(q, response, body)
		body.Release()
	}
	if q.inSession {
		l.session.answered(response, err)
	}
	if request.SessionEpoch > 0 && sessionLost(err) { // the next request is a whole one
		return
	}
	outOfRange, failure := f.accept(l, q, err)
	if len(outOfRange) > 0 {
		failure = errors.Join(failure, f.reset(ctx, l.broker, outOfRange, q))
	}
	f.report(ctx, l.broker, failure)
	if response != nil && response.ThrottleMillis > 0 {
		cluster.Sleep(ctx, min(time.Duration(response.ThrottleMillis)*time.Millisecond, maxThrottle))
	}
}

func (f *Fetcher) request(l *link, q *query) *kmsg.FetchRequest {
	request := kmsg.NewPtrFetchRequest()
	request.IsolationLevel = cluster.Isolation(f.cfg.ReadCommitted)
	request.MaxWaitMillis = int32(q.wait.Milliseconds())
	request.ReplicaID = -1
	request.MinBytes = int32(q.minBytes)
	request.MaxBytes = int32(q.maxBytes)
	request.Rack = q.rack
	if q.inSession {
		l.session.fill(request, q)
		return request
	}
	for i := range q.asked {
		addPartition(request, &q.asked[i])
	}
	return request
}

func addPartition(request *kmsg.FetchRequest, a *asked) {
	id := a.partition.id
	i := len(request.Topics) - 1
	if i < 0 || request.Topics[i].Topic != id.Topic { // a topic may recur, which keeps the order
		i++
		request.Topics = append(request.Topics, kmsg.FetchRequestTopic{Topic: id.Topic, TopicID: a.topicID})
	}
	entry := kmsg.NewFetchRequestTopicPartition()
	entry.Partition = id.ID
	entry.FetchOffset = a.offset
	entry.PartitionMaxBytes = a.maxBytes
	entry.CurrentLeaderEpoch = a.leaderEpoch
	request.Topics[i].Partitions = append(request.Topics[i].Partitions, entry)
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
