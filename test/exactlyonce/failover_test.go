//go:build unix

package exactlyonce

import (
	"context"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqpg"
	"github.com/kqbatch/kqbatch/test/rig"
)

// A pair is a world on a primary and a standby of its own.
type pair struct {
	*world
	primary, standby *rig.Postgres
}

// newPair replicates synchronously, until a test says otherwise.
func newPair(t *testing.T) *pair {
	t.Parallel()
	p := &pair{primary: rig.StartPostgres(t)}
	p.standby = rig.StartStandby(t, p.primary)
	p.world = worldAt(t, rig.New(t), rig.EitherURL(p.primary, p.standby))
	p.replicate("*")
	return p
}

func (p *pair) replicate(standbys string) {
	p.exec("ALTER SYSTEM SET synchronous_standby_names = '" + standbys + "'")
	p.exec("SELECT pg_reload_conf()")
	p.pool.Reset()
	rig.Until(p.t, "the setting is in force", func() bool {
		return p.texts("SHOW synchronous_standby_names")[0] == standbys && (standbys == "" || len(p.texts("SELECT '' FROM pg_stat_replication WHERE sync_state = 'sync'")) == 1)
	})
}

// failOver promotes the standby, which is stopped, with only what it had.
func (p *pair) failOver() {
	require.NoError(p.t, p.primary.Crash())
	require.NoError(p.t, p.standby.Start())
	require.NoError(p.t, p.standby.Promote())
	p.pool.Reset()
}

// lose has the first 100 messages applied on both servers, and the next 100 on the primary alone.
func (p *pair) lose() []string {
	want := p.produce(100)
	p.caughtUp()
	require.NoError(p.t, p.standby.Crash())
	p.replicate("")
	want = append(want, p.produce(100)...)
	p.caughtUp()
	return want
}

func TestWhatNoStandbyHasAcknowledgedIsNotSettled(t *testing.T) {
	p := newPair(t)
	p.cfg.ProcessTimeout = 300 * time.Millisecond
	var calls atomic.Int64
	sink := p.sink(insert)
	p.start(kqbatch.ProcessorFunc(func(ctx context.Context, msgs batch) error {
		defer calls.Add(1)
		return sink.ProcessBatch(ctx, msgs)
	}))
	want := p.produce(100)
	p.caughtUp()
	require.NoError(t, p.standby.Crash())
	before := calls.Load()
	want = append(want, p.produce(50)...)
	rig.Until(t, "commits that timed out can be seen, and are retried", func() bool { return len(p.written()) > 100 && calls.Load() > before+15 })
	assert.EqualValues(t, 100, p.Committed(p.cfg.Group, p.cfg.Topic)[0])
	p.failOver()
	p.caughtUp()
	assert.ElementsMatch(t, want, p.written())
}

func TestACrashLosesNothingWithSynchronousCommitOff(t *testing.T) {
	t.Parallel()
	server := rig.StartPostgres(t)
	w := worldAt(t, rig.New(t), server.URL+"&synchronous_commit=off")
	w.exec("ALTER SYSTEM SET wal_writer_delay = '10s'")
	w.exec("SELECT pg_reload_conf()")
	w.exec("CHECKPOINT")
	want := w.produce(300)
	w.start(w.sink(insert))
	w.caughtUp()
	require.NoError(t, server.Crash())
	require.NoError(t, server.Start())
	w.pool.Reset()
	assert.ElementsMatch(t, want, w.written())
}

func TestALossUnderARunningConsumerStopsItUntilItIsReadAgain(t *testing.T) {
	p := newPair(t)
	stopped := make(chan error, 1)
	c := p.consumer(p.sink(insert))
	go func() { stopped <- c.Run(t.Context()) }()
	want := p.lose()
	p.failOver()
	want = append(want, p.produce(100)...)
	select {
	case err := <-stopped:
		require.ErrorContains(t, err, "partition 0 to offset 100;")
	case <-time.After(rig.Patience):
		require.Fail(t, "the consumer goes on")
	}
	require.ErrorContains(t, p.toEnd(p.sink(insert)), "partition 0 to offset 100;", "a restart alone does not help")
	p.reset(100)
	require.NoError(t, p.toEnd(p.sink(insert)))
	assert.ElementsMatch(t, want, p.written())
	assert.Empty(t, p.texts("SELECT topic FROM kqpg_lost"))
}

func TestAResetFillsExactlyWhatWasLostWhileNoConsumerRan(t *testing.T) {
	p := newPair(t)
	c := p.start(p.sink(insert))
	want := p.lose()
	require.NoError(t, c.Stop(t.Context()))
	p.failOver()
	want = append(want, p.produce(100)...)
	var log strings.Builder
	require.NoError(t, p.toEnd(p.sink(insert, kqpg.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))))
	assert.Contains(t, log.String(), "record_end=100 committed=200")
	p.reset(0)
	require.NoError(t, p.toEnd(p.sink(insert)))
	assert.ElementsMatch(t, want, p.written())
}

func TestTheOffsetThatALossNamesIsWhereTheRecordNowEnds(t *testing.T) {
	w := newWorld(t, rig.New(t))
	w.produce(10)
	require.NoError(t, w.toEnd(w.sink(insert)))
	w.produce(10)
	w.reset(11) // an old hole, which is no part of the loss
	returning, gone := w.sink(insert), w.sink(insert)
	for _, owner := range []*kqpg.Sink{returning, gone, returning} {
		w.produce(100)
		require.NoError(t, w.toEnd(owner))
	}
	w.exec("UPDATE kqpg_claims SET offsets = offsets * '{[0,150)}'")
	w.exec("VACUUM FULL kqpg_format") // to the sink, that is a restore
	w.produce(10)
	assert.ErrorContains(t, w.toEnd(returning), "partition 0 to offset 150;")
}
