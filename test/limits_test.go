package test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
)

// These need a broker of their own: one that keeps commits for a minute, and that they may load.
func TestTheCoordinatorsLimits(t *testing.T) {
	rig.NeedReal(t)
	t.Parallel()
	kafka, err := rig.StartApache(1, "offsets.retention.minutes=1", "offsets.retention.check.interval.ms=500")
	require.NoError(t, err)
	t.Cleanup(kafka.Close)

	t.Run("a quiet topic keeps its commit", func(t *testing.T) {
		t.Parallel()
		w := worldOn(t, rig.Connect(t, kafka.Addrs), 1)
		w.use(kqbatch.ServerSide)
		w.cfg.Offset = "last"
		m := w.start(succeed)
		m.owns(1)
		time.Sleep(65 * time.Second)
		m.stop()
		w.produce(0, 100)
		time.Sleep(3 * time.Second)
		w.start(succeed)
		w.caughtUp()
	})

	t.Run("records of over 1 MiB", func(t *testing.T) {
		t.Parallel()
		w := worldOn(t, rig.Connect(t, kafka.Addrs), 0)
		w.cfg.Rebalance, w.cfg.SessionTimeout = kqbatch.Eager, 30*time.Second
		for i := range 100 {
			w.cfg.Topic = fmt.Sprintf("%0240d", i)
			w.cfg.Topics = append(w.cfg.Topics, w.cfg.Topic)
			require.NoError(t, rig.CreateTopic(t.Context(), w.Admin, w.cfg.Topic, 9))
		}
		w.cfg.Workers = 24 // the group's record has 24 kB of names for each
		m := w.start(succeed)
		w.until("every member has its share", func() bool {
			owners := map[int]bool{}
			for _, p := range m.Stats().Partitions {
				owners[p.Worker] = true
			}
			return len(owners) == 24
		})
		m.stop()

		w.cfg.Workers, w.cfg.Group = 1, strings.Repeat("g", 1024) // a commit has that name for each partition
		w.start(succeed).owns(900)
	})
}
