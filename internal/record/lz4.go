package record

import (
	"encoding/binary"
	"errors"
	"io"
	"slices"

	"github.com/pierrec/lz4/v4"
)

// The layout of an lz4 frame: https://github.com/lz4/lz4/blob/dev/doc/lz4_Frame_format.md
const (
	lz4Magic   = 0x184d2204
	lz4HeadLen = 7 // the magic, the flags, the largest block, and a checksum

	lz4HasDictionary   = 0x01
	lz4ContentChecksum = 0x04
	lz4ContentSize     = 0x08
	lz4BlockChecksum   = 0x10
	lz4Independent     = 0x20

	lz4Stored = 1 << 31 // in a block's length: it is not compressed
)

// expandLZ4 appends the blocks of each frame in src straight to dst. It skips the frames' checksums,
// which lz4.Reader cannot: they take a seventh of a consumer's CPU, and the record batch's CRC covers the same bytes.
// Like Kafka's own reader, it knows neither skippable nor legacy frames.
func expandLZ4(dst, src []byte, limit int) (_ []byte, err error) {
	for len(src) > 0 && err == nil {
		dst, src, err = expandLZ4Frame(dst, src, limit)
	}
	return dst, err
}

func expandLZ4Frame(dst, src []byte, limit int) (out, rest []byte, err error) {
	if len(src) < lz4HeadLen || binary.LittleEndian.Uint32(src) != lz4Magic || src[4]&lz4HasDictionary != 0 {
		return nil, nil, lz4.ErrInvalidFrame
	}
	flags := src[4]
	largest := 1 << (8 + 2*(src[5]>>4&7))
	optional := func(flag byte, length int) int {
		if flags&flag == 0 {
			return 0
		}
		return length
	}
	start := len(dst)
	for at := lz4HeadLen + optional(lz4ContentSize, 8); at+4 <= len(src); at += optional(lz4BlockChecksum, 4) {
		header := binary.LittleEndian.Uint32(src[at:])
		at += 4
		if header == 0 {
			return dst, src[min(at+optional(lz4ContentChecksum, 4), len(src)):], nil
		}
		length := int(header &^ lz4Stored)
		if length > len(src)-at {
			break
		}
		block := src[at : at+length]
		at += length
		switch {
		case header&lz4Stored != 0:
			dst = append(dst, block...)
		case flags&lz4Independent != 0:
			dst, err = expandLZ4Block(dst, block, nil, largest)
		default:
			dst, err = expandLZ4Block(dst, block, dst[start:], largest)
		}
		if err != nil {
			return nil, nil, err
		}
		if len(dst) > limit {
			return nil, nil, errOverLimit
		}
	}
	return nil, nil, io.ErrUnexpectedEOF
}

// expandLZ4Block grows dst until the block fits. A block does not say its size, and is mostly far below the largest.
func expandLZ4Block(dst, block, history []byte, largest int) ([]byte, error) {
	dst = slices.Grow(dst, slack) // the decoder's assembly crashes on a nil buffer
	for {
		room := dst[len(dst):min(cap(dst), len(dst)+largest)]
		n, err := lz4.UncompressBlockWithDict(block, room, history)
		if !errors.Is(err, lz4.ErrInvalidSourceShortBuffer) || len(room) >= largest {
			return dst[:len(dst)+n], err
		}
		more := max(min(max(4*len(room), chunkSize), largest), len(dst)) // doubling, over many blocks
		dst = append(make([]byte, 0, len(dst)+more), dst...)
	}
}
