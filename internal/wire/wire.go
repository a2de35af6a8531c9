// Package wire reads Kafka's fixed-width types from a stream without trusting
// any length in it.
package wire

import (
	"encoding/binary"
	"errors"
	"io"
)

// ErrLength reports a length or count that the enclosing message cannot hold.
var ErrLength = errors.New("a length does not fit the message that holds it")

// A Reader reads one message of a known size. After the first error, every read
// returns zero and Err keeps that error.
type Reader struct {
	src  io.Reader
	left int
	err  error
	buf  [8]byte
}

// NewReader returns a reader of the next size bytes of src.
func NewReader(src io.Reader, size int) *Reader { return &Reader{src: src, left: size} }

// Err returns the first error.
func (r *Reader) Err() error { return r.err }

// Left returns the number of bytes that the message still holds.
func (r *Reader) Left() int { return r.left }

func (r *Reader) fits(n int) bool {
	if r.err == nil && (n < 0 || n > r.left) {
		r.err = ErrLength
	}
	return r.err == nil
}

func (r *Reader) consumed(n int, err error) {
	r.left -= n
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	r.err = err
}

// Fill reads exactly len(p) bytes.
func (r *Reader) Fill(p []byte) {
	if r.fits(len(p)) {
		r.consumed(io.ReadFull(r.src, p))
	}
	if r.err != nil {
		clear(p)
	}
}

// Skip discards n bytes.
func (r *Reader) Skip(n int) {
	if r.fits(n) && n > 0 {
		_, err := io.CopyN(io.Discard, r.src, int64(n))
		r.consumed(n, err)
	}
}

// Int16 reads a big-endian integer.
func (r *Reader) Int16() int16 {
	r.Fill(r.buf[:2])
	return int16(binary.BigEndian.Uint16(r.buf[:]))
}

// Int32 reads a big-endian integer.
func (r *Reader) Int32() int32 {
	r.Fill(r.buf[:4])
	return int32(binary.BigEndian.Uint32(r.buf[:]))
}

// Int64 reads a big-endian integer.
func (r *Reader) Int64() int64 {
	r.Fill(r.buf[:8])
	return int64(binary.BigEndian.Uint64(r.buf[:]))
}

// Count reads the length of an array whose elements take at least size bytes
// each. A null array has length 0.
func (r *Reader) Count(size int) int {
	n := int(r.Int32())
	if n == -1 || !r.fits(n) {
		return 0
	}
	if n > r.left/size {
		r.err = ErrLength
		return 0
	}
	return n
}

// Bytes reads a nullable byte array.
func (r *Reader) Bytes() []byte { return r.read(r.Count(1)) }

// Text reads a string.
func (r *Reader) Text() string { return string(r.read(int(r.Int16()))) }

func (r *Reader) read(n int) []byte {
	if !r.fits(n) {
		return nil
	}
	p := make([]byte, n)
	r.Fill(p)
	return p
}
