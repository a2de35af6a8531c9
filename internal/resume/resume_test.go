package resume

import (
	"encoding/base64"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/kqbatch/kqbatch/internal/spans"
)

// Brokers hold strings like these. They must decode in every later release.
var golden = map[string]Payload{
	"kqbatch:1:AGQGFgB9AAzKVM8": {Base: 100, LeaderEpoch: 3, Settled: spans.Set{{From: 110, To: 2110}}},
	"kqbatch:1:AQAA781g2v0":     {Order: ByKey, Settled: spans.Set{{From: 0, To: 1}, {From: 2, To: 5}, {From: 6, To: 7}}},
	"kqbatch:1:AoCAgICAIAEAAAAAAAAAB///4AAAAAAgAAAAAAAAAP/////////8NQ+XFQ": {Base: 1 << 40, LeaderEpoch: -1, Order: ByPartition, Settled: spans.Set{{From: 1 << 62, To: math.MaxInt64}}},
}

func TestGoldenStrings(t *testing.T) {
	for text, payload := range golden {
		assert.Equal(t, text, Encode("orders", 7, payload))
		decoded, err := Decode("orders", 7, text)
		require.NoError(t, err)
		assert.Equal(t, payload, decoded)
	}
}

func TestRoundTripKeepsTheLowestSpansWithinTheLimit(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := Payload{Base: rapid.Int64Range(0, 1<<62).Draw(t, "base"), LeaderEpoch: rapid.Int32().Draw(t, "epoch"), Order: Order(rapid.IntRange(0, 2).Draw(t, "order"))}
		dice := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		scale, end := rapid.SampledFrom([]int64{2, 100, 1 << 44}).Draw(t, "scale"), p.Base
		for range rapid.SampledFrom([]int{1, 3, 300, 20_000}).Draw(t, "spans") {
			from := end + dice.Int64N(scale)
			end = from + 1 + dice.Int64N(scale)
			p.Settled.Add(spans.Span{From: from, To: end})
		}
		text := Encode("t", 0, p)
		require.LessOrEqual(t, len(text), MaxLen)
		got, err := Decode("t", 0, text)
		require.NoError(t, err)
		if len(text) < MaxLen-50 {
			require.Len(t, got.Settled, len(p.Settled), "spans were dropped though there was room")
		}
		p.Settled = p.Settled[:len(got.Settled)]
		require.Equal(t, p, got)
	})
}

func TestFinelyInterleavedOffsetsFit(t *testing.T) {
	var p Payload
	dice := rand.New(rand.NewPCG(1, 1))
	for offset := range int64(20_000) {
		if dice.IntN(2) == 0 {
			p.Settled.Add(spans.Span{From: offset, To: offset + 1})
		}
	}
	got, err := Decode("t", 0, Encode("t", 0, p))
	require.NoError(t, err)
	assert.Equal(t, p, got)
}

func TestNoDamagedOrCopiedStringDecodes(t *testing.T) {
	for text := range golden {
		for i := range text {
			_, err := Decode("orders", 7, text[:i])
			require.Error(t, err)
			for c := range byte(128) {
				_, err := Decode("orders", 7, text[:i]+string(c)+text[i+1:])
				require.Equal(t, c == text[i], err == nil)
			}
		}
		_, err := Decode("orders", 8, text)
		require.ErrorIs(t, err, ErrDamaged)
		_, err = Decode("invoices", 7, text)
		require.ErrorIs(t, err, ErrDamaged)
	}
}

// FuzzDecode gives its input a valid checksum, so that it reaches the parser.
func FuzzDecode(f *testing.F) {
	for text := range golden {
		data, err := base64.RawStdEncoding.DecodeString(text[len(prefix):])
		require.NoError(f, err)
		f.Add(data[:len(data)-crcLen])
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		text := prefix + base64.RawStdEncoding.EncodeToString(binary.BigEndian.AppendUint32(data[:len(data):len(data)], checksum("t", 0, data)))
		if marker, rest := CutMarker("t", 0, markerPrefix+text[len(prefix):]+";"); rest == "" {
			again, _ := CutMarker("t", 0, marker.Encode("t", 0))
			require.Equal(t, marker, again)
		}
		p, err := Decode("t", 0, text)
		if err != nil {
			return
		}
		end := p.Base - 1
		for _, span := range p.Settled {
			require.True(t, end < span.From && span.From < span.To)
			end = span.To
		}
		if len(text) <= MaxLen {
			again, err := Decode("t", 0, Encode("t", 0, p))
			require.NoError(t, err)
			require.Equal(t, p, again)
		}
	})
}

func TestACrashMarkerGoesBeforeTheRanges(t *testing.T) {
	const stored, ranges = "kqbatch:2:A7wF/QQB7DslZQ;", "kqbatch:1:AGQGFgB9AAzKVM8"
	marker := CrashMarker{Crashes: 3, Until: 700, Suspect: 637, Strikes: 1}
	require.Equal(t, stored, marker.Encode("orders", 7))
	got, rest := CutMarker("orders", 7, stored+ranges)
	assert.Equal(t, marker, got)
	assert.Equal(t, ranges, rest)
	assert.Equal(t, stored, marker.EncodeWithin("orders", 7, len(stored)))
	assert.Empty(t, marker.EncodeWithin("orders", 7, len(stored)-1))

	for partition, metadata := range map[int32]string{8: stored, 7: ranges} {
		got, rest = CutMarker("orders", partition, metadata)
		assert.Zero(t, got)
		assert.Equal(t, metadata, rest)
	}
}
