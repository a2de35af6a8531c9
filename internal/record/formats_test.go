package record

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"slices"
	"testing"

	"github.com/pierrec/lz4/v4"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// legacyMessage is a message of format v1, or of v0, which has no timestamp.
func legacyMessage(magic int8, offset int64, codec byte, value []byte) []byte {
	data := (&kmsg.MessageV1{Offset: offset, Magic: 1, Attributes: int8(codec), Timestamp: 1000, Value: value}).AppendTo(nil)
	if magic == 0 {
		data = (&kmsg.MessageV0{Offset: offset, Attributes: int8(codec), Key: []byte("k"), Value: value}).AppendTo(nil)
	}
	binary.BigEndian.PutUint32(data[atLength:], uint32(len(data)-prefixLen))
	binary.BigEndian.PutUint32(data[prefixLen:], crc32.ChecksumIEEE(data[atMagic:]))
	return data
}

func mixedFormats() []byte {
	wrapped := slices.Concat(legacyMessage(1, 0, codecNone, []byte("c")), legacyMessage(1, 1, codecNone, []byte("d")))
	return slices.Concat(legacyMessage(0, 0, codecNone, []byte("a")), legacyMessage(1, 1, codecNone, []byte("b")),
		legacyMessage(1, 3, codecGzip, squeeze(codecGzip, wrapped)), encodeBatch(4, codecNone, []byte("e"), []byte("f")))
}

func TestALogThatBeginsInTheOldFormats(t *testing.T) {
	for from := range int64(6) {
		blocks, err := decodeAll(NewDecoder(testLimit), mixedFormats(), from)
		require.NoError(t, err)
		values := ""
		for i, m := range messages(blocks) {
			assert.Equal(t, from+int64(i), m.Offset)
			assert.Equal(t, m.Offset == 0, m.Key != nil)
			assert.Equal(t, m.Offset > 0 && m.Offset < 4, m.Time.UnixMilli() == 1000)
			values += string(m.Value)
		}
		assert.Equal(t, "abcdef"[from:], values)
	}
}

func TestLZ4FramesOfOtherWriters(t *testing.T) {
	value := bytes.Repeat([]byte("compressible "), 100)
	records := encodeRecords(value)
	write := func(options ...lz4.Option) []byte {
		var out bytes.Buffer
		w := lz4.NewWriter(&out)
		require.NoError(t, w.Apply(append(options, lz4.ChecksumOption(false))...))
		_, _ = w.Write(records)
		require.NoError(t, w.Close())
		return out.Bytes()
	}
	plain := write()
	for name, body := range map[string][]byte{
		"block checksums":     write(lz4.BlockChecksumOption(true)),
		"an empty last block": slices.Insert(plain, len(plain)-4, 0, 0, 0, 0x80),
	} {
		blocks, err := decodeAll(NewDecoder(testLimit), frame(0, 1, codecLZ4, body), 0)
		require.NoError(t, err, name)
		assert.Equal(t, value, messages(blocks)[0].Value, name)
	}
}

// FuzzBatches covers a partition's part of a response. It mends the checksums, or
// no change would get past them.
func FuzzBatches(f *testing.F) {
	f.Add(mixedFormats())
	f.Add(slices.Concat(encodeBatch(0, codecSnappy, nil, nil), encodeBatch(5, codecNone, nil)))
	d := NewDecoder(testLimit)
	f.Fuzz(func(t *testing.T, data []byte) {
		data = bytes.Clone(data)
		for rest := data; len(rest) > atMagic && checkPrefix(rest, len(rest)) == nil; rest = rest[batchLen(rest):] {
			if b := nextBatch(rest); b.legacy() {
				binary.BigEndian.PutUint32(b[prefixLen:], crc32.ChecksumIEEE(b[atMagic:]))
			} else {
				binary.BigEndian.PutUint32(b[atCRC:], crc32.Checksum(b[atAttributes:], castagnoli))
			}
		}
		spent := allocated(func() {
			blocks, _ := decodeAll(d, data, 1)
			previous := int64(0)
			for _, m := range messages(blocks) {
				require.Greater(t, m.Offset, previous)
				previous = m.Offset
			}
		})
		require.Less(t, spent, uint64(16*testLimit))
	})
}
