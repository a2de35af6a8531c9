package record

import (
	"encoding/binary"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/spans"
)

// BlockOf returns a block with copies of msgs, which are in offset order, and are all
// that a log has from an offset on.
func BlockOf(p Partition, from int64, msgs []kafka.Message) *Block {
	end := msgs[len(msgs)-1].Offset + 1
	b := &Block{Partition: p, Span: spans.Span{From: from, To: end}, HighWaterMark: end, Readable: end}
	add := func(field []byte) (at, length int32) {
		at = int32(len(b.data))
		length = int32(len(field))
		if field == nil {
			length = -1
		}
		b.data = append(b.data, field...)
		return at, length
	}
	for _, m := range msgs {
		e := entry{offset: m.Offset, millis: m.Time.UnixMilli()}
		e.key, e.keyLen = add(m.Key)
		e.value, e.valueLen = add(m.Value)
		b.data = binary.AppendVarint(b.data, int64(len(m.Headers)))
		for _, h := range m.Headers {
			length := int64(len(h.Value))
			if h.Value == nil {
				length = -1
			}
			b.data = append(binary.AppendVarint(b.data, int64(len(h.Key))), h.Key...)
			b.data = append(binary.AppendVarint(b.data, length), h.Value...)
		}
		b.entries = append(b.entries, e)
		b.headers += len(m.Headers)
	}
	return b
}
