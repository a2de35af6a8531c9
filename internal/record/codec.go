package record

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/s2"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
)

const (
	codecNone = iota
	codecGzip
	codecSnappy
	codecLZ4
	codecZstd
)

// Java wraps snappy blocks in snappy-java's framing: this magic, two 4-byte
// versions, then each block behind its 4-byte length.
const (
	xerialMagic   = "\x82SNAPPY\x00"
	xerialHeadLen = 16
)

// codecs holds decompressors for reuse. Each is made when it is first needed.
type codecs struct {
	src       bytes.Reader
	gzip      gzip.Reader
	lz4       *lz4.Reader
	zstd      *zstd.Decoder // for a limit of zstdLimit
	zstdLimit int
}

// expand appends the decompressed src to dst, up to a total of limit bytes.
func (c *codecs) expand(dst, src []byte, codec byte, limit int) (out []byte, err error) {
	defer c.src.Reset(nil)
	switch codec {
	case codecNone:
		out = append(dst, src...)
	case codecSnappy:
		err = eachSnappy(src, func(block []byte) (err error) {
			dst, err = expandSnappyBlock(dst, block, limit)
			return err
		})
		out = dst
	case codecLZ4:
		out, err = expandLZ4(dst, src, limit)
	case codecZstd:
		out, err = c.expandZstd(dst, src, limit)
	default:
		var r io.Reader
		r, err = c.stream(src, codec)
		if err == nil {
			out, err = readAll(dst, r, limit)
		}
	}
	return out, described(err, codec, limit)
}

func described(err error, codec byte, limit int) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, errOverLimit):
		return errTooLarge(limit)
	}
	return fmt.Errorf("decompressing with codec %d: %w", codec, err)
}

func (c *codecs) stream(src []byte, codec byte) (io.Reader, error) {
	c.src.Reset(src)
	switch codec {
	case codecGzip:
		return &c.gzip, c.gzip.Reset(&c.src)
	case codecLZ4:
		if c.lz4 == nil {
			c.lz4 = lz4.NewReader(nil)
		}
		c.lz4.Reset(&c.src)
		return c.lz4, nil
	}
	return nil, errors.New("no such codec")
}

// measure returns the size of the decompressed src, up to limit, and keeps none of it. It
// believes what a zstd frame says of itself.
func (c *codecs) measure(src []byte, codec byte, limit int) (int, error) {
	defer c.src.Reset(nil)
	var (
		size  int64
		r     io.Reader
		err   error
		frame zstd.Header
	)
	switch {
	case codec == codecSnappy:
		err = eachSnappy(src, func(block []byte) error {
			n, err := s2.DecodedLen(block)
			size += int64(n)
			return err
		})
	case codec != codecZstd:
		r, err = c.stream(src, codec)
	case frame.Decode(src) == nil && frame.HasFCS:
		size = int64(min(frame.FrameContentSize, uint64(limit)+1))
	default:
		r, err = newZstd(bytes.NewReader(src), limit)
	}
	if r != nil && err == nil {
		size, err = io.Copy(io.Discard, io.LimitReader(r, int64(limit)+1))
	}
	if size > int64(limit) || overZstdLimit(err) {
		size = 0
		err = errOverLimit
	}
	return int(size), described(err, codec, limit)
}

func readAll(dst []byte, r io.Reader, limit int) ([]byte, error) {
	for len(dst) <= limit {
		if len(dst) == cap(dst) {
			dst = append(make([]byte, 0, min(max(4*len(dst), chunkSize), limit+1)), dst...)
		}
		n, err := r.Read(dst[len(dst):cap(dst)])
		dst = dst[:len(dst)+n]
		if errors.Is(err, io.EOF) {
			return dst, nil
		}
		if err != nil {
			return nil, err
		}
	}
	return nil, errOverLimit
}

// newZstd returns a decoder that starts no goroutine, and so needs no Close.
func newZstd(r io.Reader, limit int) (*zstd.Decoder, error) {
	return zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(uint64(limit)))
}

func overZstdLimit(err error) bool {
	return errors.Is(err, zstd.ErrDecoderSizeExceeded) || errors.Is(err, zstd.ErrWindowSizeExceeded)
}

func (c *codecs) expandZstd(dst, src []byte, limit int) (_ []byte, err error) {
	decoder := c.zstd
	if limit != c.zstdLimit {
		decoder, err = newZstd(nil, limit)
		if err != nil {
			return nil, err
		}
		if limit <= maxScratch { // another would keep the last of its large buffers
			c.zstd = decoder
			c.zstdLimit = limit
		}
	}
	dst, err = decoder.DecodeAll(src, dst)
	if overZstdLimit(err) {
		return nil, errOverLimit
	}
	return dst, err
}

func eachSnappy(src []byte, f func(block []byte) error) (err error) {
	if len(src) < xerialHeadLen || string(src[:len(xerialMagic)]) != xerialMagic {
		return f(src)
	}
	for src = src[xerialHeadLen:]; len(src) > 0 && err == nil; {
		if len(src) < 4 || int64(binary.BigEndian.Uint32(src)) > int64(len(src)-4) {
			return io.ErrUnexpectedEOF
		}
		end := 4 + int(binary.BigEndian.Uint32(src))
		err = f(src[4:end])
		src = src[end:]
	}
	return err
}

func expandSnappyBlock(dst, src []byte, limit int) ([]byte, error) {
	n, err := s2.DecodedLen(src)
	if err != nil {
		return nil, err
	}
	if n > limit-len(dst) {
		return nil, errOverLimit
	}
	dst = slices.Grow(dst, n)
	_, err = s2.Decode(dst[len(dst):len(dst)+n], src)
	return dst[:len(dst)+n], err
}
