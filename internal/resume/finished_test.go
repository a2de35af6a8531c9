package resume

import (
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/spans"
)

// What does not fit, or is of a later leader, is left out from some offset upwards.
func TestEachOwnerInheritsAPrefixOfWhatIsSettled(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			id       = record.Partition{Topic: "t"}
			known    [64]bool // to the present owner
			metadata string
		)
		epochs := record.Epochs{{Offset: -1, Epoch: 1}, {Offset: rapid.Int64Range(1, 80).Draw(t, "election"), Epoch: 2}}
		for range 3 {
			f := NewFinished(id, Unordered)
			if metadata != "" {
				_, err := f.Inherit(metadata, 0, 64)
				require.NoError(t, err)
			}
			for _, offset := range rapid.SliceOf(rapid.Int64Range(1, 63)).Draw(t, "settled") {
				f.Add(spans.Set{{From: offset, To: offset + 1}})
				known[offset] = true
			}
			room := rapid.IntRange(0, 60).Draw(t, "room")
			metadata = f.Encode(0, epochs, room)
			require.LessOrEqual(t, len(metadata), room)

			payload, _ := Decode(id.Topic, id.ID, metadata)
			leftOut := false
			for offset := range int64(len(known)) {
				listed := payload.Settled.Contains(offset)
				epoch, _ := epochs.At(offset)
				require.False(t, listed && (!known[offset] || leftOut || epoch != payload.LeaderEpoch), "offset %d", offset)
				leftOut = leftOut || known[offset] && !listed && epoch == payload.LeaderEpoch
				known[offset] = listed
			}
		}
	})
}
