package produce

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/cluster"
)

// A queue is the messages of a Send that one partition has yet to take.
type queue struct {
	partition int32
	pending   []int // indexes of messages, in order
	most      int   // messages in a batch; halved when the broker refuses one, doubled when it takes one
	squeeze   bool  // the first message is too large as it is
	// batch is the record batch of the first sent messages. Until the broker has
	// said what became of it, it is sent again unchanged.
	batch []byte
	sent  int
	doubt bool  // it has been sent with no clear answer
	asked bool  // in this round
	err   error // of this round
}

// partition places keys as Java's producer does, and the other messages on
// partitions that have a leader.
func partition(msgs []kafka.Message, leaders []cluster.Leader) []*queue {
	var (
		all, led []int
		queues   []*queue
	)
	for id, leader := range leaders {
		all, queues = append(all, id), append(queues, &queue{partition: int32(id), most: len(msgs)})
		if leader.Broker != cluster.NoLeader {
			led = append(led, id)
		}
	}
	for i, m := range msgs {
		choices := all
		if m.Key == nil && led != nil {
			choices = led
		}
		q := queues[kafka.Murmur2Balancer{}.Balance(m, choices...)]
		q.pending = append(q.pending, i)
	}
	return queues
}

// divert moves the messages with no key away from partitions that have lost their leader.
func divert(queues []*queue, msgs []kafka.Message, ses *session) {
	offline := func(q *queue) bool { return errors.Is(q.err, kafka.LeaderNotAvailable) }
	online := slices.DeleteFunc(slices.Clone(queues), offline)
	for _, q := range queues {
		if !offline(q) || len(online) == 0 {
			continue
		}
		keyless := func(i int) bool { return msgs[i].Key == nil }
		if q.batch != nil && slices.ContainsFunc(q.pending[:q.sent], keyless) { // a repeat is better than a loss
			q.abandon(ses)
		}
		to := online[rand.N(len(online))]
		q.pending = slices.DeleteFunc(q.pending, func(i int) bool {
			if keyless(i) {
				to.pending = append(to.pending, i)
			}
			return keyless(i)
		})
	}
}

// abandon gives up on learning what became of the batch that was sent.
func (q *queue) abandon(ses *session) {
	if q.batch != nil {
		q.batch, q.doubt = nil, false
		ses.forget(q.partition)
	}
}

// fill prepares the next batch within room bytes, and reports whether it fits. In
// an empty request, one message always does.
func (q *queue) fill(msgs []kafka.Message, room int, ses *session) bool {
	if q.batch != nil {
		return len(q.batch) <= room || room == requestBytes
	}
	q.sent = 0
	for size := batchOverhead; q.sent < min(len(q.pending), q.most); q.sent++ {
		if size += Size(msgs[q.pending[q.sent]]); size > room && (q.sent > 0 || room < requestBytes) {
			break
		}
	}
	if q.sent > 0 {
		q.batch = encode(msgs, q.pending[:q.sent], ses.identity(q.partition), q.squeeze)
	}
	return q.sent > 0
}

func isAny(err error, codes ...kafka.Error) bool {
	return slices.ContainsFunc(codes, func(code kafka.Error) bool { return errors.Is(err, code) })
}

// apply moves the queue on by the result of the round. A batch that is refused for
// what it holds is halved until the message at fault stands alone. If that is too
// large, it is tried once more with gzip.
func (q *queue) apply(msgs []kafka.Message, ses *session) (stored []int, refused, failure error) {
	tooLarge := isAny(q.err, kafka.MessageSizeTooLarge, kafka.RecordListTooLarge)
	switch {
	case len(q.pending) == 0:
	case !q.asked:
		return nil, nil, q.err
	case q.err == nil || isAny(q.err, kafka.DuplicateSequenceNumber):
		stored, q.pending = q.pending[:q.sent:q.sent], q.pending[q.sent:]
		q.most, q.squeeze = min(2*q.most, len(msgs)), false
		ses.advance(q.partition, q.sent)
		q.doubt = false
	case isAny(q.err, kafka.OutOfOrderSequenceNumber, kafka.UnknownProducerId, kafka.InvalidProducerEpoch):
		ses.forget(q.partition)
		failure = fmt.Errorf("the broker has lost track of the producer: %v", q.err) //nolint:errorlint // it is not final
	case !tooLarge && !isAny(q.err, kafka.InvalidRecord, kafka.InvalidTimestamp):
		q.doubt = true
		return nil, nil, q.err
	case q.sent > 1:
		q.most = q.sent / 2
	case tooLarge && !q.squeeze:
		q.most, q.squeeze = 1, true
	default:
		if refused = q.err; tooLarge {
			refused = fmt.Errorf("a message of about %d bytes, and %d with gzip, is over the topic's max.message.bytes: %w", Size(msgs[q.pending[0]]), len(q.batch), q.err)
		}
		q.pending, q.squeeze = q.pending[1:], false
	}
	if q.doubt { // an earlier try may have been stored, though this one was refused
		q.abandon(ses)
	}
	q.batch = nil
	return stored, refused, failure
}
