package resume

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch/internal/record"
)

var someCuts = Cuts{TopicID: record.TopicID{1}, Base: 100, List: []Cut{
	{From: 100, To: 300, Run: 0xabc, Millis: 1_800_000_000_000, Epoch: 4},
	{From: 300, To: 340, Run: 0xabc, Millis: 1_800_000_001_000, Epoch: 4, Finished: true},
}}

// This text is in the manual, and in users' clusters.
const storedCuts = "kqbatch:3:AQAAAAAAAAAAAAAAAAAAAGRkBgAAAAAAAAq8CMgBgMDiheNoASjQD6zaY9M;"

func TestStoredCutsStayReadable(t *testing.T) {
	assert.Equal(t, storedCuts, someCuts.Encode("orders", 7))
	got, err := DecodeCuts("orders", 7, storedCuts)
	require.NoError(t, err)
	assert.Equal(t, someCuts, got)
	_, err = DecodeCuts("orders", 8, storedCuts)
	assert.ErrorIs(t, err, ErrDamaged)
}

func FuzzCuts(f *testing.F) {
	data, _ := unseal("orders", 7, strings.TrimSuffix(strings.TrimPrefix(storedCuts, cutsPrefix), ";"))
	f.Add(data)
	f.Fuzz(func(t *testing.T, data []byte) {
		_, _ = DecodeCuts("t", 0, string(data))
		cuts, err := DecodeCuts("t", 0, cutsPrefix+seal("t", 0, slices.Clone(data))+";") // so that the checksum lets it through
		if err != nil {
			return
		}
		for i, cut := range cuts.List {
			require.True(t, 0 <= cut.From && cut.From < cut.To && (i == 0 || cut.From == cuts.List[i-1].To))
		}
		again, err := DecodeCuts("t", 0, cuts.Encode("t", 0))
		require.NoError(t, err)
		require.Equal(t, cuts, again)
	})
}
