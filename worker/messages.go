package worker

import (
	"bytes"
	"slices"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/buffer"
)

// checksum is 0 unless the worker checks the bytes of its messages.
func (w *Worker) checksum(runs []buffer.Run) uint32 {
	if !w.cfg.CheckBytes {
		return 0
	}
	return buffer.Checksum(runs)
}

// A messageBuf is the slice in which one goroutine has the messages of its calls, under ReuseBuffers.
type messageBuf []kafka.Message

// messages returns those of a call. The buffer must be cleared before the next.
func (w *Worker) messages(t *messageBuf, runs []buffer.Run) []kafka.Message {
	if !w.cfg.Reuse {
		return buffer.Messages(runs)
	}
	n := buffer.Count(runs)
	*t = slices.Grow((*t)[:0], n)[:n]
	buffer.Fill(*t, runs)
	return (*t)[:n:n]
}

// clear zeroes the messages, so that they keep no buffer alive, and are of no use to a
// processor that has kept the slice.
func (t *messageBuf) clear() { clear(*t) }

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
