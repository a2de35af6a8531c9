package produce

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
)

// A queue is the messages of a Send that one partition has yet to take.
type queue struct {
	partition int32
	pending   []int // indexes of messages, in order
	most      int   // messages in a batch; halved when the broker refuses one, doubled when it takes one
	sent      int   // in the request in flight
	err       error // of that request
}

// partition places keys as Java's producer does.
func partition(msgs []kafka.Message, count int) []*queue {
	ids, queues := make([]int, count), make([]*queue, count)
	for id := range ids {
		ids[id], queues[id] = id, &queue{partition: int32(id), most: len(msgs)}
	}
	for i, m := range msgs {
		q := queues[kafka.Murmur2Balancer{}.Balance(m, ids...)]
		q.pending = append(q.pending, i)
	}
	return queues
}

// batch copies the bytes of the next batch. A request that is abandoned may
// still be written after Send has returned them to its caller.
func (q *queue) batch(msgs []kafka.Message) (records []protocol.Record, size int) {
	for _, i := range q.pending[:min(len(q.pending), q.most)] {
		m := msgs[i]
		if len(records) > 0 && size+Size(m) > batchBytes {
			break
		}
		r := protocol.Record{Time: m.Time, Key: protocol.NewBytes(bytes.Clone(m.Key)), Value: protocol.NewBytes(bytes.Clone(m.Value))}
		for _, h := range m.Headers {
			r.Headers = append(r.Headers, protocol.Header{Key: h.Key, Value: bytes.Clone(h.Value)})
		}
		records, size = append(records, r), size+Size(m)
	}
	q.sent = len(records)
	return records, size
}

// apply moves the queue on by the result of its last request. A batch that is
// refused for what it holds is halved until the message at fault stands alone.
func (q *queue) apply(msgs []kafka.Message) (stored []int, refused, failure error) {
	tooLarge := errors.Is(q.err, kafka.MessageSizeTooLarge) || errors.Is(q.err, kafka.RecordListTooLarge)
	switch {
	case q.err == nil:
		stored, q.pending = q.pending[:q.sent], q.pending[q.sent:]
		q.most = min(2*q.most, len(msgs))
	case !tooLarge && !errors.Is(q.err, kafka.InvalidRecord) && !errors.Is(q.err, kafka.InvalidTimestamp):
		failure = q.err
	case q.sent > 1:
		q.most = q.sent / 2
	default:
		if refused = q.err; tooLarge {
			refused = fmt.Errorf("a message of about %d bytes is over the topic's max.message.bytes: %w", Size(msgs[q.pending[0]]), q.err)
		}
		q.pending = q.pending[1:]
	}
	return stored, refused, failure
}
