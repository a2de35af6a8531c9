package record

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"math"
	"runtime"
	"slices"
	"testing"
	"unsafe"

	"github.com/klauspost/compress/zstd"
	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/compress"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/kqbatch/kqbatch/internal/spans"
)

const testLimit = 8 << 20 // the window of kafka-go's zstd

var testPartition = Partition{"t", 3}

// encodeRecords gives each value the next offset, a nil key and no headers.
func encodeRecords(values ...[]byte) (out []byte) {
	for i, value := range values {
		rec := binary.AppendVarint([]byte{0, 0}, int64(i))
		rec = append(binary.AppendVarint(append(rec, 1), int64(len(value))), value...)
		out = append(append(binary.AppendVarint(out, int64(len(rec)+1)), rec...), 0)
	}
	return out
}

func squeeze(codec byte, data []byte) []byte {
	if codec == codecNone {
		return data
	}
	var out bytes.Buffer
	w := compress.Compression(codec).Codec().NewWriter(&out)
	_, _ = w.Write(data)
	_ = w.Close()
	return out.Bytes()
}

// frame puts a header with a valid CRC before body.
func frame(base int64, count int32, codec byte, body []byte) []byte {
	b := append(make([]byte, batchHeadLen), body...)
	binary.BigEndian.PutUint64(b, uint64(base))
	binary.BigEndian.PutUint32(b[atLength:], uint32(len(b)-prefixLen))
	binary.BigEndian.PutUint32(b[atLastDelta:], uint32(max(count-1, 0)))
	binary.BigEndian.PutUint32(b[atCount:], uint32(count))
	b[atMagic], b[atAttributes+1] = 2, codec
	binary.BigEndian.PutUint32(b[atCRC:], crc32.Checksum(b[atAttributes:], castagnoli))
	return b
}

func encodeBatch(base int64, codec byte, values ...[]byte) []byte {
	return frame(base, int32(len(values)), codec, squeeze(codec, encodeRecords(values...)))
}

// decodeAll returns the blocks up to the first error.
func decodeAll(d *Decoder, data []byte, from int64) (blocks []*Block, err error) {
	fetched := &Fetched{Partition: testPartition, Next: from}
	response := d.Memory.NewResponse(len(data))
	copy(response.Data, data)
	shared := response
	if len(data)%2 != 0 {
		shared = nil
	}
	chunks, readErr := fetched.Split(response.Data, d.limit, shared)
	response.Release()
	for _, chunk := range chunks {
		for !chunk.Done() {
			block, err := d.Decode(chunk, from)
			blocks, from = append(blocks, block), block.Span.To
			if err != nil {
				return blocks, err
			}
		}
	}
	return blocks, readErr
}

func messages(blocks []*Block) (all []kafka.Message) {
	for _, b := range blocks {
		all = append(all, make([]kafka.Message, b.Len())...)
		b.Fill(all[len(all)-b.Len():], 0)
	}
	return all
}

func TestAnyRunOfBatchesDecodesWhereverItIsCutOff(t *testing.T) {
	d := NewDecoder(testLimit)
	rapid.Check(t, func(t *rapid.T) {
		var (
			data       []byte
			ends, next []int64
			offsets    []int64
			base       int64
		)
		for range rapid.IntRange(1, 8).Draw(t, "batches") {
			base += rapid.Int64Range(0, 5).Draw(t, "gap")
			values := make([][]byte, rapid.IntRange(1, 4).Draw(t, "records"))
			size := rapid.SampledFrom([]int{8, 8, 7000, 30_000, 70_000}).Draw(t, "size")
			for i := range values {
				values[i] = binary.BigEndian.AppendUint64(make([]byte, size-8), uint64(base)+uint64(i))
				offsets = append(offsets, base+int64(i))
			}
			data = append(data, encodeBatch(base, rapid.SampledFrom([]byte{0, 0, 0, 0, 0, 0, 0, 0, 2, 2, 3}).Draw(t, "codec"), values...)...)
			base += int64(len(values))
			ends, next = append(ends, int64(len(data))), append(next, base)
		}
		from, cut := rapid.Int64Range(0, 3).Draw(t, "from"), len(data)-rapid.IntRange(0, len(data)).Draw(t, "lost")
		end := from
		for i := range ends {
			if ends[i] <= int64(cut) {
				end = max(end, next[i])
			}
		}

		blocks, err := decodeAll(d, data[:cut], from)
		require.NoError(t, err)
		got := []int64{}
		for _, m := range messages(blocks) {
			require.EqualValues(t, m.Offset, binary.BigEndian.Uint64(m.Value[len(m.Value)-8:]))
			require.Equal(t, len(m.Value), cap(m.Value))
			got = append(got, m.Offset)
		}
		require.Equal(t, slices.DeleteFunc(offsets, func(o int64) bool { return o < from || o >= end }), got)
		covered := spans.Set{}
		for _, b := range blocks {
			covered.Add(b.Cover(0, b.Len()))
		}
		require.Equal(t, end, covered.Next(from))
	})
}

func TestEmptyBatchesAdvanceThePosition(t *testing.T) {
	blocks, err := decodeAll(NewDecoder(testLimit), slices.Concat(frame(4, 0, codecGzip, nil), frame(9, 0, codecNone, nil)), 2)
	require.NoError(t, err)
	assert.Empty(t, messages(blocks))
	assert.EqualValues(t, 10, blocks[len(blocks)-1].Span.To)
}

func TestABlockHasOneLeaderEpoch(t *testing.T) {
	later := encodeBatch(1, codecNone, nil)
	later[atLeaderEpoch+3] = 7
	blocks, err := decodeAll(NewDecoder(testLimit), append(encodeBatch(0, codecNone, nil), later...), 0)
	require.NoError(t, err)
	require.Len(t, blocks, 2)
	assert.Equal(t, []int32{0, 7}, []int32{blocks[0].LeaderEpoch, blocks[1].LeaderEpoch})
}

func allocated(f func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func TestABadBatchIsRefusedWithinTheLimitAndNotSkipped(t *testing.T) {
	patch := func(at int, with ...byte) []byte {
		b := encodeBatch(1, codecNone, []byte("value"))
		copy(b[at:], with)
		return b
	}
	const limit = 2 << 20
	zeros := make([]byte, limit)
	bomb := func(codec byte) []byte {
		var out bytes.Buffer
		w := compress.Compression(codec).Codec().NewWriter(&out)
		if codec == codecZstd { // with a window that the limit allows
			w, _ = zstd.NewWriter(&out, zstd.WithWindowSize(1<<16), zstd.WithEncoderLevel(zstd.SpeedFastest))
		}
		for range 12 { // more than the test lets the decoder allocate
			_, _ = w.Write(zeros)
		}
		_ = w.Close()
		return frame(1, 1, codec, out.Bytes())
	}
	one := encodeRecords([]byte("value"))
	manyHeaders := append(binary.AppendVarint([]byte{0, 0, 0, 1, 1}, 1<<16), bytes.Repeat([]byte{0, 1}, 1<<16)...)
	for name, tc := range map[string]struct {
		batch []byte
		want  string
	}{
		"a flipped bit":       {patch(batchHeadLen+7, 'X'), "CRC"},
		"a false old format":  {patch(atMagic, 1), ""},
		"an unknown format":   {patch(atMagic, 3), "format v3"},
		"a negative length":   {patch(atLength, 0xff), "less than a batch header"},
		"a huge length":       {patch(atLength, 0x7f), "raise BufferBytes"},
		"a negative offset":   {patch(0, 0x80), "out of range"},
		"a huge count":        {frame(1, math.MaxInt32, codecNone, one), "do not agree"},
		"a low count":         {frame(1, 1, codecNone, encodeRecords(nil, nil)), "do not agree"},
		"a repeated offset":   {frame(1, 2, codecNone, append(one[:len(one):len(one)], one...)), "do not agree"},
		"a false value size":  {frame(1, 1, codecNone, []byte{12, 0, 0, 0, 1, 100, 0}), "do not agree"},
		"an unknown codec":    {frame(1, 1, 6, one), "no such codec"},
		"a false snappy size": {frame(1, 1, codecSnappy, binary.AppendUvarint(nil, 1<<31-1)), "raise BufferBytes"},
		"a gzip bomb":         {bomb(codecGzip), "raise BufferBytes"},
		"a snappy bomb":       {bomb(codecSnappy), "raise BufferBytes"},
		"an lz4 bomb":         {bomb(codecLZ4), "raise BufferBytes"},
		"a zstd bomb":         {bomb(codecZstd), "raise BufferBytes"},
		"a bomb of records":   {encodeBatch(1, codecZstd, make([][]byte, 15_000)...), "raise BufferBytes"},
		"a bomb of headers":   {frame(1, 1, codecNone, append(binary.AppendVarint(nil, int64(len(manyHeaders))), manyHeaders...)), "raise BufferBytes"},
	} {
		t.Run(name, func(t *testing.T) {
			data := slices.Concat(encodeBatch(0, codecNone, nil), tc.batch, encodeBatch(5_000_000, codecNone, nil))
			var (
				blocks []*Block
				err    error
			)
			spent := allocated(func() { blocks, err = decodeAll(NewDecoder(limit), data, 0) })
			require.ErrorContains(t, err, `topic "t", partition 3, offset 1: `)
			require.ErrorContains(t, err, tc.want)
			assert.Len(t, messages(blocks), 1)
			assert.EqualValues(t, 1, blocks[len(blocks)-1].Span.To)
			assert.Less(t, spent, uint64(10*limit), "in all, with what growing a buffer leaves behind")
			t.Log(spent>>20, "MiB")
		})
	}
}

func TestSizesAreThoseOfTheTypes(t *testing.T) {
	assert.GreaterOrEqual(t, uintptr(MessageSize), unsafe.Sizeof(kafka.Message{}))
	assert.GreaterOrEqual(t, uintptr(headerSize), unsafe.Sizeof(kafka.Header{}))
	assert.Equal(t, uintptr(entrySize), unsafe.Sizeof(entry{}))
}

func sample(codec byte) []byte {
	return encodeBatch(0, codec, slices.Repeat([][]byte{bytes.Repeat([]byte("0123456789"), 10)}, 2000)...)
}

func decodeOnce(d *Decoder, data []byte, msgs []kafka.Message) {
	block, err := d.Decode(&Chunk{data: data, size: cap(data), fetched: &Fetched{}}, 0)
	if err != nil {
		panic(err)
	}
	block.Fill(msgs, 0)
}

func TestDecodingAllocatesByTheBlockNotByTheRecord(t *testing.T) {
	d, data, msgs := NewDecoder(testLimit), sample(codecNone), make([]kafka.Message, 2000)
	assert.LessOrEqual(t, testing.AllocsPerRun(20, func() { decodeOnce(d, data, msgs) }), 4.0)
}

func BenchmarkDecode(b *testing.B) {
	for codec, name := range []string{"none", "gzip", "snappy", "lz4", "zstd"} {
		b.Run(name, func(b *testing.B) {
			d, data, msgs := NewDecoder(testLimit), sample(byte(codec)), make([]kafka.Message, 2000)
			b.ReportAllocs()
			b.ResetTimer()
			for range b.N {
				decodeOnce(d, data, msgs)
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*len(msgs)), "ns/message")
		})
	}
}

// FuzzRecords frames its input with a valid CRC, so that it reaches the codecs
// and the record parser. Package fetch fuzzes the framing.
func FuzzRecords(f *testing.F) {
	withHeaders := []byte{26, 0, 2, 0, 2, 'k', 1, 4, 2, 'h', 2, 'v', 0, 1}
	for codec := range byte(5) {
		f.Add(codec, int32(2), squeeze(codec, encodeRecords([]byte("one"), bytes.Repeat([]byte("two"), 50))))
		f.Add(codec, int32(1), squeeze(codec, withHeaders))
	}
	d := NewDecoder(testLimit)
	f.Fuzz(func(t *testing.T, codec byte, count int32, body []byte) {
		var quick, general entry
		if next := parseSmall(&quick, body, 0); next != 0 {
			want, _ := parse(&general, body, 0)
			require.Equal(t, want, next)
			require.Equal(t, general, quick)
		}
		spent := allocated(func() {
			blocks, _ := decodeAll(d, frame(10, count, codec, body), 11)
			previous := int64(10)
			for _, m := range messages(blocks) {
				require.Greater(t, m.Offset, previous)
				require.Less(t, m.Offset, 10+int64(count))
				previous = m.Offset
			}
			for _, b := range blocks {
				for i := range b.Len() {
					require.LessOrEqual(t, b.Bytes(i), b.Size())
				}
			}
		})
		require.Less(t, spent, uint64(16*testLimit))
	})
}
