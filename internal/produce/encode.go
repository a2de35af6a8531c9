package produce

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"time"

	"github.com/klauspost/compress/gzip"
	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Where a record batch has its length and its CRC, which covers all that follows it.
const (
	atLength = 8
	atCRC    = 17
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// encode returns a record batch. It is a copy, which matters: a request that is
// abandoned may still be written after Send has returned the messages to its caller.
func encode(msgs []kafka.Message, chosen []int, id identity, squeeze bool) []byte {
	batch := kmsg.RecordBatch{
		PartitionLeaderEpoch: -1, Magic: 2, NumRecords: int32(len(chosen)), LastOffsetDelta: int32(len(chosen) - 1),
		ProducerID: id.producer, ProducerEpoch: id.epoch, FirstSequence: id.sequence,
	}
	var body []byte
	now := time.Now().UnixMilli()
	for delta, i := range chosen {
		m, millis := &msgs[i], now
		if !m.Time.IsZero() {
			millis = m.Time.UnixMilli()
		}
		if delta == 0 {
			batch.FirstTimestamp, batch.MaxTimestamp = millis, millis
		}
		r := kmsg.Record{TimestampDelta64: millis - batch.FirstTimestamp, OffsetDelta: int32(delta), Key: m.Key, Value: m.Value}
		for _, h := range m.Headers {
			r.Headers = append(r.Headers, kmsg.Header(h))
		}
		body = r.AppendTo(body[:0]) // with a length of 0, in one byte
		batch.Records = append(binary.AppendVarint(batch.Records, int64(len(body)-1)), body[1:]...)
		batch.MaxTimestamp = max(batch.MaxTimestamp, millis)
	}
	if squeeze {
		var out bytes.Buffer
		w := gzip.NewWriter(&out)
		_, _ = w.Write(batch.Records) // a Buffer does not fail
		_ = w.Close()
		batch.Records, batch.Attributes = out.Bytes(), int16(kafka.Gzip)
	}
	data := batch.AppendTo(nil)
	binary.BigEndian.PutUint32(data[atLength:], uint32(len(data)-atLength-4))
	binary.BigEndian.PutUint32(data[atCRC:], crc32.Checksum(data[atCRC+4:], castagnoli))
	return data
}
