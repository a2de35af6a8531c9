package record

import (
	"bytes"
	"fmt"
)

// chunkSize is the most that small record batches share. Chunks are small so that
// a slow batch pins little beyond its own messages.
const chunkSize = 256 << 10

// A Chunk is whole record batches, not yet verified.
type Chunk struct {
	data    []byte
	size    int
	next    int64
	fetched *Fetched
	shared  *Response // that data is in, unless it is a copy
	// inflated is the size of its first record batch, once that is known to be large.
	inflated int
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

	// Next starts as the fetch offset, and Split moves it past the chunks.
	Next   int64
	Epochs Epochs // of the chunks
	// Largest is the largest batch that Split saw, even one that was cut off.
	Largest int
}

// Split divides record batches into chunks, dropping the partial batch with which
// a broker may end them. The chunks are copies, unless shared is given, which holds data. At a
// batch that is malformed or over limit it stops and returns an *Error, with the
// chunks before it.
func (f *Fetched) Split(data []byte, limit int, shared *Response) (chunks []*Chunk, err error) {
	for {
		n := 0
		for rest := data; len(rest) > atMagic; rest = data[n:] {
			err = checkPrefix(rest, limit)
			if err != nil {
				break
			}
			length := int(batchLen(rest))
			f.Largest = max(f.Largest, length)
			if length > len(rest) || n > 0 && n+length > chunkSize {
				break
			}
			if b := nextBatch(rest); b.next() > f.Next {
				f.Epochs.Add(f.Next, b.leaderEpoch())
				f.Next = b.next()
			}
			n += length
		}
		if n == 0 {
			break
		}
		part := data[:n]
		data = data[n:]
		if shared == nil {
			part = bytes.Clone(part)
		} else {
			shared.users.Add(1)
		}
		chunks = append(chunks, &Chunk{data: part[:n:n], size: n, next: f.Next, fetched: f, shared: shared})
	}
	if err != nil {
		return chunks, &Error{f.Partition, f.Next, err}
	}
	return chunks, nil
}

func checkPrefix(prefix []byte, limit int) error {
	switch length, magic := batchLen(prefix), prefix[atMagic]; {
	case magic > 2:
		return fmt.Errorf("it has message format v%d, which is unknown", magic)
	case length < legacyHeadLen, magic == 2 && length < batchHeadLen:
		return fmt.Errorf("its length of %d bytes is less than a batch header", length)
	case length > int64(limit):
		return errTooLarge(limit)
	}
	return nil
}
