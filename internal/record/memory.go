package record

import (
	"errors"
	"math/bits"
	"sync"
)

// ErrNoRoom says that a large record batch must wait until another has been released.
var ErrNoRoom = errors.New("other large record batches fill the consumer's memory")

// leastLarge is how many large record batches a consumer may hold, whatever their size.
const leastLarge = 2

// A Memory is what the decoders of one consumer share. The zero value recycles only the responses that no message points into.
type Memory struct {
	// Recycle has the buffers of released blocks used again.
	Recycle bool
	// Large is the bytes that record batches may take which inflate to more than maxScratch. A worker
	// learns of a block's size only when it has it, so its own bound cannot keep these out.
	Large int

	buffers, responses recycler[byte]
	entries            recycler[entry]

	mu                sync.Mutex
	large, largeBytes int
}

func (m *Memory) reserve(bytes int, urgent bool) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !urgent && m.large >= leastLarge && m.largeBytes+bytes > m.Large {
		return false
	}
	m.large++
	m.largeBytes += bytes
	return true
}

// Release says that nothing will look at b's records again, except those that keep their bytes
// where the memory is not recycled. With spoil it overwrites the bytes, so that code which has kept them by mistake fails.
func (b *Block) Release(spoil bool) {
	if spoil {
		for i := range b.data {
			b.data[i] = 0xdb
		}
	}
	switch m := b.memory; {
	case m == nil:
	case b.reserved > 0:
		m.mu.Lock()
		m.large--
		m.largeBytes -= b.reserved
		m.mu.Unlock()
	case m.Recycle:
		m.entries.put(b.entries)
		if !b.inPlace {
			m.buffers.put(b.data)
		}
	}
	b.shared.Release()
	b.shared = nil
	b.data = nil
	b.entries = nil
	b.reserved = 0
}

// A recycler keeps slices by their capacity, in eight classes for each doubling.
type recycler[T any] [8 * 32]sync.Pool

// class rounds n down, to 16 at least.
func class(n int) (index, size int) {
	shift := max(bits.Len(uint(n)), 5) - 4
	return 8*shift + max(n>>shift, 8) - 8, max(n>>shift, 8) << shift
}

// get returns an empty slice with room for n.
func (r *recycler[T]) get(n int) []T { return r.getWithin(n, 1) }

// getWithin takes a kept slice from the first of some classes that has one.
func (r *recycler[T]) getWithin(n, classes int) []T {
	index, size := class(n)
	if size < n {
		index, size = class(size + 1<<(index/8))
	}
	for i := index; i < min(index+classes, len(r)); i++ {
		if kept, ok := r[i].Get().(*[]T); ok {
			return *kept
		}
	}
	return make([]T, 0, size)
}

func (r *recycler[T]) put(s []T) {
	if index, size := class(cap(s)); size <= cap(s) {
		r[index].Put(new(s[:0]))
	}
}
