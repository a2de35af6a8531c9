package record

import "sync/atomic"

// responseClasses lets a response have a kept buffer of up to twice its size. Their sizes vary
// widely, and some buffers of each class would double the heap.
const responseClasses = 8

// A Response is the bytes of one fetch response. Its buffer is used again once its reader, and each
// chunk and block that shares it, has released it. A user that is merely dropped leaves it to the collector.
type Response struct {
	Data []byte

	memory *Memory
	users  atomic.Int32
}

// NewResponse returns a response of size bytes, which are not zeroed. The caller is its first user.
func (m *Memory) NewResponse(size int) *Response {
	r := &Response{Data: m.responses.getWithin(size, responseClasses)[:size], memory: m}
	r.users.Store(1)
	return r
}

// Release ends one use. A nil response has none.
func (r *Response) Release() {
	if r != nil && r.users.Add(-1) == 0 {
		r.memory.responses.put(r.Data)
	}
}
