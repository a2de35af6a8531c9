//go:build !race

package sim

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/tap"
)

// requestTimeout is that of the default SessionTimeout.
const requestTimeout = 10 * time.Second

func TestOneSilentConnectionCostsOneRequestTimeout(t *testing.T) {
	for _, key := range []kmsg.Key{kmsg.JoinGroup, kmsg.SyncGroup, kmsg.Fetch, kmsg.OffsetCommit, kmsg.Metadata, kmsg.ListOffsets, kmsg.OffsetFetch} {
		for _, skip := range []int{0, 1} { // the first JoinGroup only gets an id, and the first fetch shows the backlog
			timed(t, 1, func(t *testing.T, w *world) {
				w.Config = kqbatch.Config{Topic: topic, Group: "g", Offset: "first", Workers: 1, MaxBytes: 1000, MinBytes: 1}
				for range 20 {
					w.write(w.producer, 0, 50, true)
				}
				m := w.build(false)
				m.tap.Inject(func(k kmsg.Key) tap.Fault { return tap.Fault{Silence: k == key && m.tap.Count(k) == skip+1} })
				require.NoError(t, m.Start(t.Context()))
				assert.True(t, within(requestTimeout+3*time.Second, w.caughtUp), key.Name())
			})
		}
	}
}

func TestABrokerThatIsCutOffFromTheControllerIsLeft(t *testing.T) {
	timed(t, 1, func(t *testing.T, w *world) {
		for w.fake.CoordinatorFor("g") != 0 {
			w.fake.RehashCoordinators()
		}
		w.Config = kqbatch.Config{Topic: topic, Group: "g", Offset: "first", Workers: 1}
		w.write(w.producer, 0, 100, true)
		w.join(false)
		require.True(t, within(5*time.Second, w.caughtUp))

		w.stale.Freeze(w.fake.ListenAddrs()[0], time.Hour) // the first to be asked, the leader and the coordinator
		must(w.fake.MoveTopicPartition(topic, 0, 1))
		for w.fake.CoordinatorFor("g") == 0 {
			w.fake.RehashCoordinators()
		}
		w.write(w.producer, 0, 100, true)
		require.True(t, within(requestTimeout, w.caughtUp))
		for range 50 { // through that broker's later turns
			w.write(w.producer, 0, 1, true)
			require.True(t, within(2700*time.Millisecond, w.caughtUp))
		}
	})
}

func TestAFetchOverASlowLinkDoesNotTimeOut(t *testing.T) {
	timed(t, 1, func(t *testing.T, w *world) {
		w.Config = kqbatch.Config{Topic: topic, Group: "g", Offset: "first", Workers: 1}
		w.fill(topic, 0, 900, 1000)
		m := w.build(false)
		m.tap.On(kmsg.Fetch, tap.Fault{Rate: 10_000})
		require.NoError(t, m.Start(t.Context()))
		assert.True(t, within(100*time.Second, w.caughtUp))
	})
}
