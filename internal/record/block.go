// Package record decodes Kafka record batches.
//
// Decoding checks every length and indexes the records without copying them.
// A kafka.Message is built from the index once for each attempt, so whatever a
// processor does to its slice, the next attempt starts from the original.
package record

import (
	"cmp"
	"encoding/binary"
	"hash/crc32"
	"slices"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/spans"
)

// What a record takes in memory beyond its bytes, on 64-bit platforms.
const (
	MessageSize = 152 // a kafka.Message
	headerSize  = 40  // a kafka.Header
	entrySize   = 32
)

// A Partition names one partition of one topic.
type Partition struct {
	Topic string
	ID    int32
}

// Compare orders partitions by topic, then by number.
func (p Partition) Compare(q Partition) int {
	return cmp.Or(cmp.Compare(p.Topic, q.Topic), cmp.Compare(p.ID, q.ID))
}

// A Block is the visible records of a stretch of one partition's log. It may
// have none: transaction markers, aborted records and compacted offsets are
// part of the stretch but are not records.
type Block struct {
	Partition Partition
	// Span is the stretch. It begins where the partition's previous block ended,
	// unless Reset is set.
	Span spans.Span
	// Reset says that the position is not in the log. A reset forwards is a stretch
	// that retention has deleted. A reset backwards ends the stream: its empty Span,
	// LeaderEpoch and TopicID are the last position that the log still has.
	Reset         bool
	TopicID       TopicID
	LeaderEpoch   int32 // of the leader that wrote all of the records
	HighWaterMark int64
	Readable      int64  // how far a fetch could have gone, at its isolation level
	Stream        uint64 // see source.FetchCredit
	Trickle       bool   // it was sent on FetchCredit.Trickle alone

	data    []byte
	entries []entry
	headers int // in all the records

	memory   *Memory
	inPlace  bool      // data is part of a chunk
	shared   *Response // that such a chunk was in, if that is to be recycled
	reserved int       // of Memory.Large
}

// An entry locates a record in a block's data. It holds no pointer, so the
// garbage collector does not scan a backlog.
type entry struct {
	offset, millis  int64
	key, keyLen     int32 // a length of -1 is nil
	value, valueLen int32 // the headers follow the value
}

// Len returns the number of records.
func (b *Block) Len() int { return len(b.entries) }

// Large reports whether the block has some of the room that Memory.Large bounds.
func (b *Block) Large() bool { return b.reserved > 0 }

// Size returns the memory that the block holds, with what its headers will.
func (b *Block) Size() int { return cap(b.data) + cap(b.entries)*entrySize + b.headers*headerSize }

// Offset returns the offset of record i.
func (b *Block) Offset(i int) int64 { return b.entries[i].offset }

// Time returns the timestamp of record i, or zero if it has none.
func (b *Block) Time(i int) time.Time {
	if b.entries[i].millis <= 0 {
		return time.Time{}
	}
	return time.UnixMilli(b.entries[i].millis)
}

// Key returns the key of record i.
func (b *Block) Key(i int) []byte { return b.slice(b.entries[i].key, b.entries[i].keyLen) }

// Cover returns the part of the block's span that belongs to records from..to-1.
// Each gap goes with a record beside it, so the covers of all records tile the span.
func (b *Block) Cover(from, to int) spans.Span {
	cover := b.Span
	if from > 0 {
		cover.From = b.Offset(from)
	}
	if to < b.Len() {
		cover.To = b.Offset(to)
	}
	return cover
}

// Clip drops the part of the block from offset end on.
func (b *Block) Clip(end int64) {
	kept, _ := slices.BinarySearchFunc(b.entries, end, func(e entry, end int64) int { return cmp.Compare(e.offset, end) })
	b.entries = b.entries[:kept]
	b.Span.To = min(b.Span.To, end)
}

// Bytes returns the size of record i's key, value and headers.
func (b *Block) Bytes(i int) int {
	e := &b.entries[i]
	size := int(max(e.keyLen, 0) + max(e.valueLen, 0))
	for n, at := b.headerCount(e); n > 0; n-- {
		var key, value []byte
		key, value, at = b.header(at)
		size += len(key) + len(value)
	}
	return size
}

// Checksum returns sum, updated with the key, value and headers of record i.
func (b *Block) Checksum(sum uint32, i int) uint32 {
	e := &b.entries[i]
	n, end := b.headerCount(e)
	for range n {
		_, _, end = b.header(end)
	}
	return crc32.Update(sum, crc32.IEEETable, b.data[e.key:end])
}

// Fill sets msgs, which must be zero, to the records from index from on.
func (b *Block) Fill(msgs []kafka.Message, from int) {
	entries := b.entries[from : from+len(msgs)]
	var (
		millis int64
		stamp  time.Time
	)
	for i := range entries {
		e := &entries[i]
		m := &msgs[i]
		if e.millis != millis {
			millis = e.millis
			stamp = time.Time{}
			if millis > 0 {
				stamp = time.UnixMilli(millis).UTC()
			}
		}
		m.Topic = b.Partition.Topic
		m.Partition = int(b.Partition.ID)
		m.Offset = e.offset
		m.HighWaterMark = b.HighWaterMark
		m.Time = stamp
		m.Key = b.slice(e.key, e.keyLen)
		m.Value = b.slice(e.value, e.valueLen)
	}
	if b.headers > 0 {
		b.fillHeaders(msgs, entries)
	}
}

func (b *Block) fillHeaders(msgs []kafka.Message, entries []entry) {
	total := 0
	for i := range entries {
		n, _ := b.headerCount(&entries[i])
		total += n
	}
	free := make([]kafka.Header, total)
	var previous []kafka.Header
	for i := range entries {
		n, at := b.headerCount(&entries[i])
		if n == 0 {
			continue
		}
		headers := free[:n:n]
		for j := range headers {
			var key []byte
			key, headers[j].Value, at = b.header(at)
			if j < len(previous) && previous[j].Key == string(key) {
				headers[j].Key = previous[j].Key // neighbours mostly share their keys
			} else {
				headers[j].Key = string(key)
			}
		}
		msgs[i].Headers = headers
		previous = headers
		free = free[n:]
	}
}

// slice clips the capacity, so that an append cannot reach the next field.
func (b *Block) slice(at, length int32) []byte {
	if length < 0 {
		return nil
	}
	return b.data[at : at+length : at+length]
}

// headerCount, header and field read framing that index has already checked.
func (b *Block) headerCount(e *entry) (n int, at int32) {
	at = e.value + max(e.valueLen, 0)
	count, width := binary.Varint(b.data[at:])
	return int(count), at + int32(width)
}

func (b *Block) header(at int32) (key, value []byte, next int32) {
	key, at = b.field(at)
	value, next = b.field(at)
	return key, value, next
}

func (b *Block) field(at int32) (field []byte, next int32) {
	length, width := binary.Varint(b.data[at:])
	at += int32(width)
	return b.slice(at, int32(length)), at + int32(max(length, 0))
}
