package resume

import "math/bits"

// Elias gamma coding writes a positive number of n bits as n-1 zeros and then
// those bits. A long run of offsets costs a few bits, and finely interleaved
// ones cost little more than a bitmap would.

func gammaLen(n uint64) int { return 2*bits.Len64(n) - 1 }

type bitWriter struct {
	data []byte
	used int // bits, the most significant of each byte first
}

func (w *bitWriter) gamma(n uint64) {
	for i := gammaLen(n) - 1; i >= 0; i-- {
		if w.used%8 == 0 {
			w.data = append(w.data, 0)
		}
		w.data[w.used/8] |= byte(n>>i&1) << (7 - w.used%8)
		w.used++
	}
}

type bitReader struct {
	data []byte
	used int
}

func (r *bitReader) left() int { return 8*len(r.data) - r.used }

func (r *bitReader) bit() uint64 {
	b := r.data[r.used/8] >> (7 - r.used%8) & 1
	r.used++
	return uint64(b)
}

// done reports whether only the zeros that pad the last byte are left.
func (r *bitReader) done() bool {
	return r.left() == 0 || r.left() < 8 && r.data[len(r.data)-1]<<(r.used%8) == 0
}

// gamma returns 0 if the bits run out or the number is too large.
func (r *bitReader) gamma() uint64 {
	for zeros := 0; zeros < 64 && r.left() > zeros; zeros++ {
		if r.bit() == 1 {
			n := uint64(1)
			for range zeros {
				n = n<<1 | r.bit()
			}
			return n
		}
	}
	return 0
}
