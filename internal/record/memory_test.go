package record

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestARecycledSliceIsEmptyAndWastesLittle(t *testing.T) {
	var r recycler[byte]
	rapid.Check(t, func(t *rapid.T) {
		r.put(make([]byte, rapid.IntRange(0, 5000).Draw(t, "returned")))
		n := rapid.IntRange(0, 5000).Draw(t, "wanted")
		s := r.get(n)
		require.Empty(t, s)
		require.GreaterOrEqual(t, cap(s), n)
		require.LessOrEqual(t, cap(s), max(n+n/3, 20))
	})
}

func TestABlockKeepsItsBytesWhileOthersAreRecycled(t *testing.T) {
	d := NewDecoder(testLimit)
	d.Memory.Recycle = true
	rapid.Check(t, func(t *rapid.T) {
		var held []*Block
		for offset := range int64(8) {
			value := bytes.Repeat([]byte{byte(offset)}, rapid.SampledFrom([]int{1, 900, chunkSize}).Draw(t, "size"))
			blocks, err := decodeAll(d, encodeBatch(offset, rapid.SampledFrom([]byte{codecNone, codecSnappy}).Draw(t, "codec"), value), offset)
			require.NoError(t, err)
			held = append(held, blocks...)
			if i := rapid.IntRange(0, 3).Draw(t, "released"); i < len(held) {
				held[i].Release(true)
				held = slices.Delete(held, i, i+1)
			}
			for _, m := range messages(held) {
				require.Equal(t, len(m.Value), bytes.Count(m.Value, []byte{byte(m.Offset)}))
			}
		}
	})
}

func TestALargeBatchWaitsUntilOneOfAnyDecoderIsReleased(t *testing.T) {
	shared, batch := &Memory{}, encodeBatch(0, codecSnappy, make([]byte, maxScratch+1))
	decode := func() ([]*Block, error) {
		d := NewDecoder(2 * maxScratch)
		d.Memory = shared
		return decodeAll(d, batch, 0)
	}
	first, err := decode()
	require.NoError(t, err)
	_, err = decode()
	require.NoError(t, err)
	waiting, err := decode()
	require.ErrorIs(t, err, ErrNoRoom)
	assert.Zero(t, waiting[0].Span.To, "it is not passed over")

	first[0].Release(false)
	third, err := decode()
	require.NoError(t, err)
	assert.Len(t, messages(third), 1)

	shared.Large = 4 * maxScratch
	_, err = decode()
	assert.NoError(t, err, "the configuration has room for more")
}

func TestAResponseIsRecycledOnlyWhenNoMessageCanPointIntoIt(t *testing.T) {
	for _, tc := range []struct {
		name               string
		codec              byte
		recycle            bool
		whileHeld, settled int32 // its users
	}{
		{"compressed", codecSnappy, false, 0, 0},
		{"plain, and a processor may keep it", codecNone, false, 1, 1},
		{"plain, with recycling", codecNone, true, 1, 0},
	} {
		d := NewDecoder(testLimit)
		d.Memory.Recycle = tc.recycle
		batch := encodeBatch(0, tc.codec, []byte("value"))
		response := d.Memory.NewResponse(len(batch))
		copy(response.Data, batch)
		chunks, err := new(Fetched).Split(response.Data, testLimit, response)
		require.NoError(t, err)
		response.Release()
		assert.EqualValues(t, 1, response.users.Load(), tc.name)
		block, err := d.Decode(chunks[0], 0)
		require.NoError(t, err)
		assert.Equal(t, tc.whileHeld, response.users.Load(), tc.name)
		block.Release(false)
		block.Release(false)
		assert.Equal(t, tc.settled, response.users.Load(), tc.name)
	}
}
