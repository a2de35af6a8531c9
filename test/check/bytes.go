package check

import (
	"hash/crc32"

	"github.com/segmentio/kafka-go"
)

// Sums returns a checksum of each message's key, value and headers.
func Sums(msgs ...kafka.Message) []uint32 {
	sums := make([]uint32, len(msgs))
	for i, m := range msgs {
		fields := [][]byte{m.Key, m.Value}
		for _, h := range m.Headers {
			fields = append(fields, []byte(h.Key), h.Value)
		}
		for _, field := range fields {
			sums[i] = crc32.Update(sums[i], crc32.IEEETable, field) + 1
			if field == nil {
				sums[i]++
			}
		}
	}
	return sums
}

// Wrote declares the checksum of a message, and may come at any time before Check.
func (h *History) Wrote(ref Ref, sum uint32) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.sums == nil {
		h.sums = map[Ref]uint32{}
	}
	h.sums[ref] = sum
}

// Saw records the checksums of messages as user code has found them. Those that Wrote has declared must agree.
func (h *History) Saw(refs []Ref, sums []uint32) {
	h.add(func(r *replay) {
		for i, sum := range sums {
			want, declared := h.sums[refs[i]]
			if !declared {
				continue
			}
			r.Compared++
			if sum != want {
				r.violate(Bytes, "%v has other bytes than were written", refs[i])
			}
		}
	})
}
