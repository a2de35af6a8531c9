//go:build !race

package sim

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/check"
	"github.com/kqbatch/kqbatch/test/sink"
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

// No commit can pass such cuts with a batch, for there is no room to record one.
func TestCutsThatFillTheMetadataAndHaveNoMessagesLeftArePassed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(plan{Partitions: 1, Keys: 200, Trimmed: true}, t.Output())
		defer w.close()
		w.Config = kqbatch.Config{Topic: topic, Group: "g", Offset: "first", Repeatable: true, ChunkSize: 1, SessionTimeout: session}
		w.Config.Workers = 1
		w.Config.CommitWindow = 4096
		w.Sink.HoldFirst = true
		oneBatch := w.client(kgo.ProducerLinger(time.Second))
		defer oneBatch.Close()
		w.write(oneBatch, 0, 2000, true)
		first := w.join(false)
		time.Sleep(5 * time.Second)
		first.crash()
		w.write(w.producer, 0, 1, true)
		w.compact() // which leaves only the end of the first record batch

		second := w.join(false)
		assert.True(t, within(time.Minute, w.caughtUp), "%+v", second.Stats().Partitions)
		require.NoError(t, second.stop(time.Minute))
		report := w.history.Check(check.Rules{Complete: true})
		assert.NoError(t, report.Err())
	})
}

func TestCalledCutsThatNoLongerFitAreDeliveredUntilTheyDo(t *testing.T) {
	timed(t, 1, func(t *testing.T, w *world) {
		w.Config = kqbatch.Config{Topic: topic, Group: "g", Offset: "first", Repeatable: true, ChunkSize: 1, Workers: 1, Processors: 8}
		w.Sink = sink.Plan{HoldFirst: true, Latency: 50 * time.Millisecond}
		w.write(w.producer, 0, 400, true)
		m := w.join(false)
		require.True(t, within(time.Minute, func() bool { return m.Stats().Totals.Messages > 100 }))

		synctest.Wait()
		m.tap.MaxMetadata = 150
		m.sink.HoldFirst = false
		committed := func() bool { return w.fake.GroupInfo("g").Commits[topic][0].Offset > 0 }
		assert.False(t, within(300*time.Millisecond, committed), "a repeat has overtaken a call that is not overdue")
		assert.True(t, within(time.Minute, w.caughtUp), "%+v", m.Stats().Partitions)
	})
}
