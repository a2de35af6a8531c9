//go:build unix

package test

import (
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/proc"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/sink"
)

// The member that has been in the group longest leads it, so each version leads the other.
func TestALiveGroupRollsFromTheLastReleaseAndBack(t *testing.T) {
	rig.NeedReal(t) // also because `make test` should not need git
	t.Parallel()
	old := rig.BuildReleased(t, "./test/chaos") // which a Farm can run as a consumer
	self, err := os.Executable()
	require.NoError(t, err)
	for _, static := range []bool{false, true} {
		t.Run(fmt.Sprint("static=", static), func(t *testing.T) {
			partitions := 4
			w := newWorld(t, partitions)
			w.cfg.Rebalance = kqbatch.Eager
			w.cfg.Offset, w.cfg.SkipFinished, w.cfg.SessionTimeout, w.rules.Graceful = "last", true, 30*time.Second, true
			if static { // so that each version meets the other's crash marks
				w.cfg.CrashLimit = 3
			}
			w.Produce(w.records(0, 5)...) // older than the group
			farm, err := proc.NewFarm(t.TempDir(), w.Addrs, w.cfg.Topic, w.history)
			require.NoError(t, err)
			t.Cleanup(farm.Close)
			var members [2]*proc.Process
			start := func(slot int, binary string) {
				farm.Binary = binary
				if static {
					w.cfg.InstanceID = fmt.Sprint("pod-", slot)
				}
				members[slot], err = farm.Start(w.cfg, sink.Plan{Latency: 20 * time.Millisecond, Stragglers: 0.02, Straggle: 500 * time.Millisecond})
				require.NoError(t, err)
				w.until("it has its share", func() bool { return members[slot].Count(kmsg.Fetch) > 0 })
			}
			start(0, old)
			w.until("the group has begun", func() bool { return len(w.Committed(w.cfg.Group, w.cfg.Topic)) == partitions })
			start(1, old)
			for i, binary := range []string{self, self, old, old} {
				stopLoad := w.load(partitions)
				w.until("it is at work", func(from int) func() bool {
					return func() bool { farm.CatchUp(); return w.history.Count() > from+200 }
				}(w.history.Count()))
				require.NoError(t, members[i%2].End(syscall.SIGTERM))
				start(i%2, binary)
				stopLoad()
				w.grow(1)
				w.produce(partitions, 10)
				partitions++
				w.until("the new partition is read", func() bool { return w.Committed(w.cfg.Group, w.cfg.Topic)[int32(partitions-1)] == 10 })
			}
			w.caughtUp()
			report := w.report()
			t.Logf("%d messages, %d lost, %d repeated", report.Produced, report.Lost, report.Repeated)
			require.NoError(t, report.Err())
		})
	}
}
