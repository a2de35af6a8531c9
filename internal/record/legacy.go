package record

import (
	"cmp"
	"errors"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// addLegacy appends a message of format v0 or v1, or the messages that it wraps.
// Such logs predate Kafka 0.11, so franz-go decodes them, and they are copied.
func (d *Decoder) addLegacy(block *Block, b batch) error {
	if b.next() <= block.Span.To {
		return nil
	}
	budget := &budgeted{&d.codecs, d.limit, d.limit}
	decoded, _ := kgo.ProcessFetchPartition(kgo.ProcessFetchPartitionOpts{Offset: block.Span.To}, &kmsg.FetchResponseTopicPartition{RecordBatches: b}, budget, nil)
	records := decoded.Records
	switch n := len(records); {
	case decoded.Err != nil || n == 0 || records[n-1].Offset != b.base():
		return cmp.Or(decoded.Err, errors.New("its messages do not agree with their lengths or offsets"))
	case n > budget.left/(MessageSize+entrySize):
		return errTooLarge(d.limit)
	}
	field := func(data []byte) (at, length int32) {
		at = int32(len(block.data))
		block.data = append(block.data, data...)
		if data == nil {
			return at, -1
		}
		return at, int32(len(data))
	}
	for _, r := range records {
		e := entry{offset: r.Offset, millis: r.Timestamp.UnixMilli()}
		e.key, e.keyLen = field(r.Key)
		e.value, e.valueLen = field(r.Value)
		block.data = append(block.data, 0) // no headers
		block.entries = append(block.entries, e)
	}
	return nil
}

// budgeted is a kgo.Decompressor that stays within the decoder's limit.
type budgeted struct {
	codecs      *codecs
	left, limit int
}

func (b *budgeted) Decompress(src []byte, codec kgo.CompressionCodecType) ([]byte, error) {
	out, err := b.codecs.expand(nil, src, byte(codec), b.limit)
	b.left -= len(out)
	if b.left < 0 {
		return nil, errTooLarge(b.limit)
	}
	return out, err
}
