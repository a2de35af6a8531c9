package record

import (
	"bytes"
	"errors"

	"github.com/kqbatch/kqbatch/internal/spans"
)

// maxScratch is the largest decompression buffer that a Decoder keeps. A record batch that
// needs more is large: it is measured first, and gets a block and a buffer of its own.
const maxScratch = 8 << 20

// slack is what a decompressor wants beyond its output, or it would grow the buffer.
const slack = 64

var errAlone = errors.New("the record batch needs a block of its own")

var errRecords = errors.New("its records do not agree with their lengths, count or offsets")

// A Decoder turns chunks into blocks. It is not safe for concurrent use.
type Decoder struct {
	Memory *Memory
	Urgent bool // a large record batch does not wait for room

	limit   int
	scratch []byte
	records int // in the last block that was expanded
	codecs  codecs
}

// NewDecoder returns a decoder that refuses a record batch whose decompressed
// bytes and messages together would take more than limit bytes.
func NewDecoder(limit int) *Decoder { return &Decoder{Memory: &Memory{}, limit: limit} }

// Decode consumes the start of c, or all of it, and returns its records at or
// above from. If it meets a batch that it cannot decode, it returns an *Error
// too, and the block ends before that batch. So it does with ErrNoRoom.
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
	var count int
	count, block.inPlace = c.plain()
	count = min(count, d.limit/MessageSize)
	block.memory = d.Memory
	switch {
	case !block.inPlace && d.Memory.Recycle:
		block.data = d.scratch[:0]
		block.entries = d.Memory.entries.get(d.records)
	case !block.inPlace:
		block.data = d.scratch[:0]
	case d.Memory.Recycle:
		block.data = c.data
		block.entries = d.Memory.entries.get(count)
	default:
		block.data = c.data
		block.entries = make([]entry, 0, count)
	}
	var err error
	for !c.Done() && err == nil {
		b := nextBatch(c.data)
		if !block.inPlace && (len(block.data) >= chunkSize || b.leaderEpoch() != block.LeaderEpoch) || block.reserved > 0 {
			break
		}
		err = d.add(block, c)
		if err == nil {
			block.Span.To = max(block.Span.To, b.next())
			c.data = c.data[len(b):]
			c.inflated = 0
		}
	}
	if !block.inPlace && block.reserved == 0 {
		d.part(block)
	}
	if c.Done() {
		d.finish(c, block)
	}
	if block.Len() == 0 {
		block.Release(false)
	}
	// A broker reads the high-water mark before the log, so records can pass it.
	block.HighWaterMark = max(c.fetched.HighWaterMark, block.Span.To)
	switch {
	case errors.Is(err, errAlone):
		return block, nil
	case err == nil, errors.Is(err, ErrNoRoom):
		return block, err
	}
	return block, &Error{block.Partition, block.Span.To, err}
}

// finish ends a consumed chunk's use of its response, or passes that on to the block that points into it.
func (d *Decoder) finish(c *Chunk, block *Block) {
	switch {
	case !block.inPlace:
		c.shared.Release()
	case d.Memory.Recycle:
		block.shared = c.shared
	default: // a processor may keep these bytes, so the response must never be released
	}
	c.shared = nil
}

// part separates a block that has been expanded into the scratch buffer from that. The block
// keeps a recycled buffer that it fills well, and otherwise gets a copy.
func (d *Decoder) part(block *Block) {
	data := block.data
	pool := &d.Memory.buffers
	d.records = block.Len()
	switch {
	case cap(data) > maxScratch:
		d.scratch = nil
	case !d.Memory.Recycle:
		d.scratch = data
		block.data = bytes.Clone(data)
	case 2*len(data) >= cap(data):
		d.scratch = pool.get(cap(data))
	default:
		d.scratch = data
		block.data = append(pool.get(len(data)), data...)
		if len(data) >= chunkSize {
			d.scratch = pool.get(len(data) + len(data)/2)
		}
	}
	if d.Memory.Recycle && cap(block.entries) > 2*block.Len()+16 {
		spare := block.entries
		block.entries = append(d.Memory.entries.get(len(spare)), spare...)
		d.Memory.entries.put(spare)
	}
}

// expand returns block's data, followed by the records of c's first batch.
func (d *Decoder) expand(block *Block, c *Chunk) (data []byte, err error) {
	b := nextBatch(c.data)
	if c.inflated == 0 {
		data, err = d.codecs.expand(block.data, b[batchHeadLen:], b.codec(), min(d.limit, maxScratch))
		if !errors.Is(err, errOverLimit) {
			return data, err
		}
		c.inflated, err = d.codecs.measure(b[batchHeadLen:], b.codec(), d.limit)
		if err != nil {
			return nil, err
		}
	}
	switch size := c.inflated + slack; {
	case block.Len() > 0:
		return nil, errAlone
	case !d.Memory.reserve(size, d.Urgent):
		return nil, ErrNoRoom
	default:
		block.data = make([]byte, 0, size)
		block.reserved = size
		return d.codecs.expand(block.data, b[batchHeadLen:], b.codec(), d.limit)
	}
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
func (d *Decoder) add(block *Block, c *Chunk) error {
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
	if block.inPlace {
		at := len(block.data) - len(c.data)
		start = at + batchHeadLen
		end = at + len(b)
	} else {
		data, err := d.expand(block, c)
		if err != nil {
			return err
		}
		start = len(block.data)
		end = len(data)
		block.data = data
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
	block.entries = entries
	block.headers += headers
	return nil
}
