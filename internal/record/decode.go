package record

import (
	"bytes"
	"errors"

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
		Readable:    c.fetched.Readable,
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
		if b.legacy() || b.codec() != codecNone || b.leaderEpoch() != epoch {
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
	if b.legacy() {
		return d.addLegacy(block, b)
	}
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
	entries, headers, ok := index(block.entries, block.data[:end], start, b, block.Span.To)
	if !ok {
		return errRecords
	}
	if int64(headers)*headerSize > room {
		return errTooLarge(d.limit)
	}
	block.entries, block.headers = entries, block.headers+headers
	return nil
}
