package worker

import (
	"bytes"
	"errors"
	"slices"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/buffer"
)

// ErrBytesChanged stops a consumer that checks for it.
var ErrBytesChanged = errors.New("a call that failed has changed the bytes of its messages, which a retry or a dead letter would have too; they are read-only, so change a copy")

// checksum is 0 unless the worker checks the bytes of its messages.
func (w *Worker) checksum(runs []buffer.Run) uint32 {
	if !w.cfg.CheckBytes {
		return 0
	}
	return buffer.Checksum(runs)
}

// A messageBuf is the slice in which one goroutine serves its calls, under ReuseBuffers.
type messageBuf []kafka.Message

// serve returns the messages of a call. They must be taken back before the next.
func (w *Worker) serve(t *messageBuf, runs []buffer.Run) []kafka.Message {
	if !w.cfg.Reuse {
		return buffer.Messages(runs)
	}
	n := buffer.Count(runs)
	*t = slices.Grow((*t)[:0], n)[:n]
	buffer.Fill(*t, runs)
	return (*t)[:n:n]
}

// takeBack zeroes the messages, so that they keep no buffer alive, and are of no use to a
// processor that has kept the slice.
func (t *messageBuf) takeBack() { clear(*t) }

// lasting returns messages that their receiver may keep, whatever is recycled.
func (w *Worker) lasting(runs []buffer.Run) []kafka.Message {
	msgs := buffer.Messages(runs)
	if !w.cfg.Reuse {
		return msgs
	}
	for i := range msgs {
		m := &msgs[i]
		m.Key = bytes.Clone(m.Key)
		m.Value = bytes.Clone(m.Value)
		for j := range m.Headers {
			m.Headers[j].Value = bytes.Clone(m.Headers[j].Value)
		}
	}
	return msgs
}
