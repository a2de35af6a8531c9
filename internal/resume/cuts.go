package resume

import (
	"encoding/base64"
	"encoding/binary"
	"math"
	"strings"

	"github.com/kqbatch/kqbatch/internal/record"
)

// cutsPrefix begins version 3, which is the cuts of Repeatable and a semicolon. docs/repeatable.md specifies it.
const cutsPrefix = family + "3:"

// The bits of the byte with which each cut begins.
const (
	cutFinished = 1 << iota
	cutHasRun
	cutHasEpoch
	cutFlagsEnd
)

// The most bytes that the parts of the section take, before base64.
const (
	maxCutsHeadBytes = len(record.TopicID{}) + 2*binary.MaxVarintLen64 + crcLen
	MaxCutBytes      = 1 + 8 + binary.MaxVarintLen32 + 2*binary.MaxVarintLen64
)

// A Cut is a range of offsets that is always delivered as one batch.
type Cut struct {
	From, To int64
	Run      uint64 // a random number of the ownership that made it
	Millis   int64  // when it was made, in Unix time
	Epoch    int32  // of the leader that wrote its last record
	Finished bool
}

// Cuts are those that are stored with a committed offset. Each begins where the one before it ends.
type Cuts struct {
	TopicID record.TopicID
	Base    int64 // the committed offset
	List    []Cut
}

// HasCuts reports whether metadata is of version 3, whether or not it can be read.
func HasCuts(metadata string) bool { return strings.HasPrefix(metadata, cutsPrefix) }

// FromLaterRelease reports whether metadata is ours, in a version that this release does not know.
func FromLaterRelease(metadata string) bool {
	return Ours(metadata) && !HasCuts(metadata) && !strings.HasPrefix(metadata, markerPrefix) && !strings.HasPrefix(metadata, prefix)
}

// CutsRoom returns how many bytes of cuts always fit in metadata of a length, beside a first cut.
func CutsRoom(limit int) int {
	return base64.RawStdEncoding.DecodedLen(max(limit-len(cutsPrefix)-len(";"), 0)) - maxCutsHeadBytes - MaxCutBytes
}

// BytesAfter returns what c takes when it follows another cut.
func (c Cut) BytesAfter(previous Cut) int {
	var scratch [MaxCutBytes]byte
	return len(c.append(scratch[:0], &previous))
}

// append leaves out what c has in common with the previous cut, if there is one.
func (c Cut) append(data []byte, previous *Cut) []byte {
	flags := len(data)
	data = append(data, 0)
	if c.Finished {
		data[flags] |= cutFinished
	}
	if previous == nil || c.Run != previous.Run {
		data[flags] |= cutHasRun
		data = binary.BigEndian.AppendUint64(data, c.Run)
	}
	if previous == nil || c.Epoch != previous.Epoch {
		data[flags] |= cutHasEpoch
		data = binary.AppendVarint(data, int64(c.Epoch))
	}
	elapsed := c.Millis
	if previous != nil {
		elapsed -= previous.Millis
	}
	data = binary.AppendUvarint(data, uint64(c.To-c.From))
	return binary.AppendVarint(data, elapsed)
}

// Encode returns the section, or "" if there is no cut.
func (c Cuts) Encode(topic string, partition int32) string {
	if len(c.List) == 0 {
		return ""
	}
	data := binary.AppendUvarint(c.TopicID[:], uint64(c.Base))
	data = binary.AppendUvarint(data, uint64(c.List[0].From))
	var previous *Cut
	for i, cut := range c.List {
		data = cut.append(data, previous)
		previous = &c.List[i]
	}
	return cutsPrefix + seal(topic, partition, data) + ";"
}

// DecodeCuts reads metadata of version 3.
func DecodeCuts(topic string, partition int32, metadata string) (Cuts, error) {
	text, versioned := strings.CutPrefix(metadata, cutsPrefix)
	text, whole := strings.CutSuffix(text, ";")
	if !versioned {
		return Cuts{}, ErrVersion
	}
	data, sound := unseal(topic, partition, text)
	if !whole || !sound {
		return Cuts{}, ErrDamaged
	}
	r := byteReader{data: data}
	var cuts Cuts
	copy(cuts.TopicID[:], r.bytes(len(cuts.TopicID)))
	cuts.Base = r.offset()
	cut := Cut{To: r.offset()}
	for len(r.data) > 0 {
		cut = r.cutAfter(cut, len(cuts.List) == 0)
		cuts.List = append(cuts.List, cut)
	}
	if r.failed || len(cuts.List) == 0 {
		return Cuts{}, ErrDamaged
	}
	return cuts, nil
}

// A byteReader gives zeros once it has failed, and has no data left then.
type byteReader struct {
	data   []byte
	failed bool
}

func (r *byteReader) require(ok bool) {
	if !ok {
		r.failed = true
		r.data = nil
	}
}

func (r *byteReader) bytes(n int) []byte {
	r.require(n <= len(r.data))
	if r.failed {
		return make([]byte, n)
	}
	taken := r.data[:n]
	r.data = r.data[n:]
	return taken
}

func (r *byteReader) offset() int64 {
	value, width := binary.Uvarint(r.data)
	r.require(width > 0 && value <= math.MaxInt64)
	r.bytes(max(width, 0))
	return int64(value)
}

func (r *byteReader) signed() int64 {
	value, width := binary.Varint(r.data)
	r.require(width > 0)
	r.bytes(max(width, 0))
	return value
}

func (r *byteReader) cutAfter(previous Cut, first bool) Cut {
	flags := r.bytes(1)[0]
	complete := flags&cutHasRun != 0 && flags&cutHasEpoch != 0
	r.require(flags < cutFlagsEnd && (complete || !first))
	cut := Cut{From: previous.To, Run: previous.Run, Epoch: previous.Epoch, Finished: flags&cutFinished != 0}
	if flags&cutHasRun != 0 {
		cut.Run = binary.BigEndian.Uint64(r.bytes(8))
	}
	if flags&cutHasEpoch != 0 {
		epoch := r.signed()
		cut.Epoch = int32(epoch)
		r.require(int64(cut.Epoch) == epoch)
	}
	length := r.offset()
	r.require(length > 0 && length <= math.MaxInt64-cut.From)
	cut.To = cut.From + length
	cut.Millis = previous.Millis + r.signed()
	return cut
}
