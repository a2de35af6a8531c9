package record

import (
	"fmt"

	"github.com/kqbatch/kqbatch/internal/wire"
)

// chunkSize is the size of a buffer that small record batches share. Buffers
// are small so that a slow batch pins little beyond its own messages.
const chunkSize = 256 << 10

// A Chunk is whole record batches in a buffer of their own, not yet verified.
type Chunk struct {
	data    []byte
	size    int
	next    int64
	fetched *Fetched
}

// Size returns the memory that the chunk held when it was read.
func (c *Chunk) Size() int { return c.size }

// Next returns the offset at which the following chunk begins.
func (c *Chunk) Next() int64 { return c.next }

// Done reports whether Decode has consumed the chunk.
func (c *Chunk) Done() bool { return len(c.data) == 0 }

// Fetched is one partition's part of a fetch response.
type Fetched struct {
	Partition     Partition
	HighWaterMark int64
	Readable      int64
	Aborted       Aborted

	// Next starts as the fetch offset, and Read moves it past the chunks.
	Next int64
	// Largest is the largest batch that Read saw, even one that was cut off.
	Largest int
}

// Read reads size bytes of record batches into chunks, dropping the partial
// batch with which a broker may end them. At a batch that is malformed or over
// limit it stops and returns an *Error, with the chunks before it. Errors of
// the stream are left in r.
func (f *Fetched) Read(r *wire.Reader, size, limit int) (chunks []*Chunk, err error) {
	end := r.Left() - size
	left := func() int { return r.Left() - end }
	defer func() { r.Skip(left()) }()

	var carry []byte // the start of the next batch, already read
	for len(carry)+left() > atMagic {
		if have := len(carry); have <= atMagic {
			carry = append(carry[:have:have], make([]byte, atMagic+1-have)...)
			r.Fill(carry[have:])
		}
		if r.Err() != nil {
			break
		}
		length := batchLen(carry)
		if err := checkPrefix(carry, limit); err != nil {
			return chunks, &Error{f.Partition, f.Next, err}
		}
		f.Largest = max(f.Largest, int(length))
		available := len(carry) + left()
		if int(length) > available {
			break
		}
		n := int(length)
		if n < chunkSize/8 {
			n = min(chunkSize, available)
		}
		buf := make([]byte, max(n, len(carry)))
		if r.Fill(buf[copy(buf, carry):]); r.Err() != nil {
			break
		}
		whole := f.scan(buf, limit)
		chunks = append(chunks, &Chunk{data: buf[:whole], size: len(buf), next: f.Next, fetched: f})
		carry = buf[whole:]
	}
	return chunks, nil
}

// scan returns the length of the whole batches with which buf begins.
func (f *Fetched) scan(buf []byte, limit int) (whole int) {
	for {
		rest := buf[whole:]
		if len(rest) <= atMagic || checkPrefix(rest, limit) != nil || batchLen(rest) > int64(len(rest)) {
			return whole
		}
		b := nextBatch(rest)
		f.Next, f.Largest = max(f.Next, b.next()), max(f.Largest, len(b))
		whole += len(b)
	}
}

func checkPrefix(prefix []byte, limit int) error {
	switch length := batchLen(prefix); {
	case prefix[atMagic] != 2:
		return fmt.Errorf("it has message format v%d; only v2, the format since Kafka 0.11, is supported", prefix[atMagic])
	case length < batchHeadLen:
		return fmt.Errorf("its length of %d bytes is less than a batch header", length)
	case length > int64(limit):
		return errTooLarge(limit)
	}
	return nil
}
