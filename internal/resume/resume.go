// Package resume has the codecs of the commit metadata's sections, and the policy of SkipFinished.
// docs/skip-finished.md specifies the format; stored payloads must stay readable.
package resume

import (
	"encoding/base64"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"math"
	"strings"

	"github.com/kqbatch/kqbatch/internal/spans"
)

// MaxLen is the longest string that Encode returns: a broker's default limit.
const MaxLen = 4096

const (
	family = "kqbatch:"
	prefix = family + "1:"
	crcLen = 4
)

// Why metadata does not decode.
var (
	ErrForeign = errors.New("another client wrote it")
	ErrVersion = errors.New("its format version is unknown")
	ErrDamaged = errors.New("it is damaged, or belongs to another partition")
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// An Order is how strictly the writer kept messages in order. A higher one
// implies the lower ones.
type Order byte

// The values are stored.
const (
	Unordered   Order = 0
	ByKey       Order = 1
	ByPartition Order = 2
)

// A Payload lists settled offsets at or above a committed offset.
type Payload struct {
	Base        int64 // the committed offset
	LeaderEpoch int32 // of every record in Settled
	Order       Order
	Settled     spans.Set
}

// Ours reports whether some version of this package wrote metadata.
func Ours(metadata string) bool { return strings.HasPrefix(metadata, family) }

// Encode returns the metadata for a partition, or "" if nothing is settled. It
// leaves out the highest spans if they do not all fit.
func Encode(topic string, partition int32, p Payload) string {
	return encode(topic, partition, p, MaxLen)
}

func encode(topic string, partition int32, p Payload, limit int) string {
	if len(p.Settled) == 0 {
		return ""
	}
	data := binary.AppendVarint(binary.AppendUvarint([]byte{byte(p.Order)}, uint64(p.Base)), int64(p.LeaderEpoch))
	room := 8 * (base64.RawStdEncoding.DecodedLen(max(limit-len(prefix), 0)) - crcLen)
	w := bitWriter{data: data, used: 8 * len(data)}
	end := p.Base - 1 // so that the first gap, which may be empty, is positive too
	for _, span := range p.Settled {
		gap := uint64(span.From - end)
		length := uint64(span.To - span.From)
		if w.used+gammaLen(gap)+gammaLen(length) > room {
			break
		}
		w.gamma(gap)
		w.gamma(length)
		end = span.To
	}
	if end < p.Base {
		return ""
	}
	return prefix + seal(topic, partition, w.data)
}

func seal(topic string, partition int32, data []byte) string {
	return base64.RawStdEncoding.EncodeToString(binary.BigEndian.AppendUint32(data, checksum(topic, partition, data)))
}

func unseal(topic string, partition int32, text string) (data []byte, sound bool) {
	data, err := base64.RawStdEncoding.Strict().DecodeString(text)
	end := len(data) - crcLen
	if err != nil || end < 1 || binary.BigEndian.Uint32(data[end:]) != checksum(topic, partition, data[:end]) {
		return nil, false
	}
	return data[:end], true
}

// Decode reads the metadata of a partition that CutMarker has left.
func Decode(topic string, partition int32, metadata string) (Payload, error) {
	text, ok := strings.CutPrefix(metadata, prefix)
	switch {
	case !Ours(metadata):
		return Payload{}, ErrForeign
	case !ok:
		return Payload{}, ErrVersion
	}
	data, ok := unseal(topic, partition, text)
	if !ok {
		return Payload{}, ErrDamaged
	}
	p, ok := parse(data)
	if !ok {
		return Payload{}, ErrDamaged
	}
	return p, nil
}

func parse(data []byte) (p Payload, ok bool) {
	base, n := binary.Uvarint(data[1:])
	if n <= 0 || base > math.MaxInt64 || Order(data[0]) > ByPartition {
		return p, false
	}
	epoch, m := binary.Varint(data[1+n:])
	if m <= 0 || epoch != int64(int32(epoch)) {
		return p, false
	}
	p = Payload{Base: int64(base), LeaderEpoch: int32(epoch), Order: Order(data[0])}
	r := bitReader{data: data[1+n+m:]}
	for end := base - 1; !r.done(); { // wraps for base 0, and the first gap wraps it back
		gap := r.gamma()
		length := r.gamma()
		room := math.MaxInt64 - end
		if gap == 0 || length == 0 || gap > room || length > room-gap {
			return p, false
		}
		p.Settled = append(p.Settled, spans.Span{From: int64(end + gap), To: int64(end + gap + length)})
		end += gap + length
	}
	return p, len(p.Settled) > 0
}

// checksum covers the partition's name, so that copied metadata does not decode.
func checksum(topic string, partition int32, data []byte) uint32 {
	name := binary.BigEndian.AppendUint32([]byte(topic), uint32(partition))
	return crc32.Update(crc32.Checksum(name, castagnoli), castagnoli, data)
}
