package record

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/kqbatch/kqbatch/internal/spans"
)

// maxScratch is the largest decompression buffer that a Decoder keeps.
const maxScratch = 8 << 20

var errRecords = errors.New("its records do not agree with their lengths, count or offsets")

// A Decoder turns chunks into blocks. It is not safe for concurrent use.
type Decoder struct {
	limit   int
	scratch []byte
	codecs  codecs
}

// NewDecoder returns a decoder that refuses a record batch whose decompressed
// bytes and messages together would take more than limit bytes.
func NewDecoder(limit int) *Decoder { return &Decoder{limit: limit} }

// Decode consumes the start of c, or all of it, and returns its records at or
// above from. If it meets a batch that it cannot decode, it returns an *Error
// too, and the block ends before that batch.
//
// A plain chunk becomes one block that shares its buffer. Any other is expanded
// a block at a time, so that memory is spent only as blocks are wanted.
func (d *Decoder) Decode(c *Chunk, from int64) (*Block, error) {
	block := &Block{
		Partition:   c.fetched.Partition,
		Span:        spans.Span{From: from, To: from},
		LeaderEpoch: nextBatch(c.data).leaderEpoch(),
	}
	count, inPlace := c.plain()
	if inPlace {
		block.data, block.entries = c.data, make([]entry, 0, min(count, d.limit/MessageSize))
	} else {
		block.data = d.scratch[:0]
	}
	var err error
	for !c.Done() && err == nil {
		b := nextBatch(c.data)
		if !inPlace && (len(block.data) >= chunkSize || b.leaderEpoch() != block.LeaderEpoch) {
			break
		}
		if err = d.add(block, c, inPlace); err == nil {
			block.Span.To = max(block.Span.To, b.next())
			c.data = c.data[len(b):]
		}
	}
	if !inPlace {
		if d.scratch = nil; cap(block.data) <= maxScratch {
			d.scratch = block.data
			block.data = bytes.Clone(block.data)
		}
	}
	if block.Len() == 0 {
		block.data, block.entries = nil, nil
	}
	// A broker reads the high-water mark before the log, so records can pass it.
	block.HighWaterMark = max(c.fetched.HighWaterMark, block.Span.To)
	if err != nil {
		return block, &Error{block.Partition, block.Span.To, err}
	}
	return block, nil
}

// plain reports whether c is untouched, uncompressed and of one leader epoch,
// and if so how many records it can hold.
func (c *Chunk) plain() (count int, ok bool) {
	data := c.data
	if cap(data) < c.size {
		return 0, false
	}
	for epoch := nextBatch(data).leaderEpoch(); len(data) > 0; {
		b := nextBatch(data)
		if b.codec() != codecNone || b.leaderEpoch() != epoch {
			return 0, false
		}
		count += min(max(b.count(), 0), len(b)/minRecordLen)
		data = data[len(b):]
	}
	return count, true
}

// add appends the records of c's first batch to block: all of them, or none.
func (d *Decoder) add(block *Block, c *Chunk, inPlace bool) error {
	b := nextBatch(c.data)
	if err := b.verify(); err != nil {
		return err
	}
	if c.fetched.Aborted.hides(b) || b.next() <= block.Span.To {
		return nil
	}
	if b.count() == 0 && len(b) == batchHeadLen {
		return nil // emptied by compaction; the codec bits may still be set
	}
	var start, end int
	if inPlace {
		at := len(block.data) - len(c.data)
		start, end = at+batchHeadLen, at+len(b)
	} else {
		data, err := d.codecs.expand(block.data, b[batchHeadLen:], b.codec(), d.limit)
		if err != nil {
			return err
		}
		start, end, block.data = len(block.data), len(data), data
	}
	if b.count() > (end-start)/minRecordLen {
		return errRecords
	}
	room := int64(d.limit-(end-start)) - int64(b.count())*(MessageSize+entrySize)
	if room < 0 {
		return errTooLarge(d.limit)
	}
	entries, headers, ok := index(slices.Grow(block.entries, b.count()), block.data[:end], start, b, block.Span.To)
	if !ok {
		return errRecords
	}
	if int64(headers)*headerSize > room {
		return errTooLarge(d.limit)
	}
	block.entries, block.headers = entries, block.headers+headers
	return nil
}

// index appends an entry for each record of b at or above from. The records are
// data[at:]. It reports false unless they fill that space exactly.
func index(entries []entry, data []byte, at int, b batch, from int64) (_ []entry, headers int, ok bool) {
	var (
		base, next = b.base(), b.next()
		millis     = b.int64(atFirstMillis)
		useDelta   = int64(1)
		previous   = base - 1
	)
	if b.is(logAppendTime) {
		millis, useDelta = b.int64(atMaxMillis), 0
	}
	for range b.count() {
		var length, millisDelta, offsetDelta, keyLen, valueLen, count int64
		length, at = varint(data, at)
		if length < 0 || length > int64(len(data)-at) {
			return nil, 0, false
		}
		rec := data[:at+int(length)]
		millisDelta, at = varint(rec, at+1) // after one unused byte of attributes
		offsetDelta, at = varint(rec, at)
		keyLen, at = varint(rec, at)
		key := at
		valueLen, at = varint(rec, skip(rec, at, keyLen))
		value := at
		count, at = varint(rec, skip(rec, at, valueLen))
		if count != 0 {
			at = skipHeaders(rec, at, count)
		}
		if at != len(rec) || offsetDelta <= previous-base || offsetDelta >= next-base {
			return nil, 0, false
		}
		if previous = base + offsetDelta; previous >= from {
			headers += int(count)
			entries = append(entries, entry{
				offset: previous, millis: millis + useDelta*millisDelta,
				key: int32(key), keyLen: int32(keyLen), value: int32(value), valueLen: int32(valueLen),
			})
		}
	}
	return entries, headers, at == len(data)
}

// varint, skip and skipHeaders return the position after what they read. On bad
// input that is past the end of data, and stays so through later calls, so one
// check at the end of a record covers all of its fields.

func varint(data []byte, at int) (value int64, next int) {
	if at+1 < len(data) {
		u := uint64(data[at])
		if u < 0x80 {
			return int64(u>>1) ^ -int64(u&1), at + 1
		}
		if high := uint64(data[at+1]); high < 0x80 {
			u = u&0x7f | high<<7
			return int64(u>>1) ^ -int64(u&1), at + 2
		}
	}
	value, width := binary.Varint(data[min(at, len(data)):])
	if width <= 0 {
		return 0, len(data) + 1
	}
	return value, at + width
}

func skip(data []byte, at int, length int64) int {
	if length < -1 || length > int64(len(data)-at) {
		return len(data) + 1
	}
	return at + int(max(length, 0))
}

func skipHeaders(data []byte, at int, count int64) int {
	if count < 0 || count > int64(len(data)-at) {
		return len(data) + 1
	}
	for range 2 * count {
		var length int64
		length, at = varint(data, at)
		at = skip(data, at, length)
	}
	return at
}
