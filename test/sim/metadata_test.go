//go:build !race

package sim

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch"
)

func TestCutsThatFillTheMetadataAreCommittedAtOnce(t *testing.T) {
	timed(t, 1, func(t *testing.T, w *world) {
		w.MaxMetadata = 150
		w.Config = kqbatch.Config{Topic: topic, Group: "g", Offset: "first", Repeatable: true, ChunkSize: 1}
		w.write(w.producer, 0, 200, true)
		m := w.join(false)
		assert.True(t, within(10*time.Second, w.caughtUp), "%+v", m.Stats().Totals)
		require.NoError(t, m.stop(time.Minute))
	})
}
