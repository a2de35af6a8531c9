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

var errOverLimit = errors.New("over the limit")

// codecs holds decompressors for reuse. Each is made when it is first needed.
type codecs struct {
	src  bytes.Reader
	gzip gzip.Reader
	lz4  *lz4.Reader
	zstd *zstd.Decoder
}

// expand appends the decompressed src to dst, up to a total of limit bytes.
func (c *codecs) expand(dst, src []byte, codec byte, limit int) (out []byte, err error) {
	c.src.Reset(src)
	defer c.src.Reset(nil)
	switch codec {
	case codecNone:
		out = append(dst, src...)
	case codecGzip:
		if err = c.gzip.Reset(&c.src); err == nil {
			out, err = readAll(dst, &c.gzip, limit)
		}
	case codecSnappy:
		out, err = expandSnappy(dst, src, limit)
	case codecLZ4:
		if c.lz4 == nil {
			c.lz4 = lz4.NewReader(nil)
		}
		c.lz4.Reset(&c.src)
		out, err = readAll(dst, c.lz4, limit)
	case codecZstd:
		out, err = c.expandZstd(dst, src, limit)
	default:
		err = errors.New("no such codec")
	}
	if errors.Is(err, errOverLimit) {
		return nil, errTooLarge(limit)
	}
	if err != nil {
		return nil, fmt.Errorf("decompressing with codec %d: %w", codec, err)
	}
	return out, nil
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

func (c *codecs) expandZstd(dst, src []byte, limit int) (_ []byte, err error) {
	if c.zstd == nil {
		// Without a stream to read, the decoder starts no goroutine and needs no Close.
		c.zstd, err = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(uint64(limit)))
		if err != nil {
			return nil, err
		}
	}
	dst, err = c.zstd.DecodeAll(src, dst)
	if errors.Is(err, zstd.ErrDecoderSizeExceeded) || errors.Is(err, zstd.ErrWindowSizeExceeded) {
		return nil, errOverLimit
	}
	return dst, err
}

func expandSnappy(dst, src []byte, limit int) (_ []byte, err error) {
	if len(src) < xerialHeadLen || string(src[:len(xerialMagic)]) != xerialMagic {
		return expandSnappyBlock(dst, src, limit)
	}
	for src = src[xerialHeadLen:]; len(src) > 0 && err == nil; {
		if len(src) < 4 || int64(binary.BigEndian.Uint32(src)) > int64(len(src)-4) {
			return nil, io.ErrUnexpectedEOF
		}
		end := 4 + int(binary.BigEndian.Uint32(src))
		dst, err = expandSnappyBlock(dst, src[4:end], limit)
		src = src[end:]
	}
	return dst, err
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
