//go:build unix

package test

import (
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/spans"
	"github.com/kqbatch/kqbatch/test/check"
	"github.com/kqbatch/kqbatch/test/proc"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/sink"
)

// spawn starts a consumer process, and returns what counts the settled messages.
func (w *world) spawn(plan sink.Plan) (p *proc.Process, settled func() int) {
	farm, err := proc.NewFarm(w.t.TempDir(), w.Addrs, w.cfg.Topic, w.history)
	require.NoError(w.t, err)
	w.t.Cleanup(farm.Close)
	p, err = farm.Start(w.cfg, plan)
	require.NoError(w.t, err)
	return p, func() int { farm.CatchUp(); return w.history.Count() }
}

func TestAHeldBatchReturnsAfterSIGKILL(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		w.produce(0, 100)
		p, settled := w.spawn(sink.Plan{HoldFirst: true})
		w.until("the first batch runs", func() bool { settled(); return w.report().WidestWindow > 0 })
		if !w.cfg.ManualCommit {
			w.until("the later ones have finished", func() bool { return settled() == 90 })
		}
		w.commitStays(0)
		require.NoError(t, p.End(os.Kill))
		w.start(succeed)
		w.caughtUp()
	})
}

func TestSkipFinishedRepeatsOnlyTheHeldBatchAfterSIGKILL(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		skip     bool
		repeated int
	}{"on": {true, 0}, "off": {false, 2000}} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 1)
			w.cfg.SkipFinished = tc.skip
			w.produce(0, 2010)
			p, settled := w.spawn(sink.Plan{HoldFirst: true})
			w.until("200 batches have finished", func() bool { return settled() == 2000 })
			if tc.skip {
				w.rangesReach(spans.Span{From: 10, To: 2010})
			}
			require.NoError(t, p.End(os.Kill))

			var delivered list[int]
			w.start(sizes(&delivered))
			w.caughtUp()
			assert.Equal(t, tc.repeated, w.report().Repeated)
			assert.Equal(t, 1+tc.repeated/10, delivered.len())
		})
	}
}

func TestAFrozenConsumersLateWorkCommitsNothing(t *testing.T) {
	w := newWorld(t, 1)
	w.produce(0, 1000)
	p, settled := w.spawn(sink.Plan{Latency: 500 * time.Millisecond, Deaf: true})
	w.until("it works", func() bool { return settled() > 0 })
	require.NoError(t, p.Signal(syscall.SIGSTOP))
	w.start(succeed)
	w.caughtUp()
	require.NoError(t, p.Signal(syscall.SIGCONT))
	w.holds("the offset stays", 2*time.Second, func() bool { return w.committed() == 1000 })
	require.NoError(t, p.End(syscall.SIGTERM))
	assert.EqualValues(t, 1000, w.committed())
}

// Each crash leaves its members in the group until their session ends, so these have a short one.
func TestAMessageThatEndsTheProcessBecomesTheOnlyDeadLetter(t *testing.T) {
	rig.NeedReal(t)
	w := newWorld(t, 3)
	w.cfg.CrashLimit, w.cfg.Workers, w.cfg.ChunkSize, w.cfg.StopAtEnd, w.cfg.SessionTimeout = 2, 3, 100, true, 3*time.Second
	for p := range 3 {
		w.produce(p, 1000)
	}
	farm, err := proc.NewFarm(t.TempDir(), w.Addrs, w.cfg.Topic, w.history)
	require.NoError(t, err)
	t.Cleanup(farm.Close)
	deadly, crashes := check.Ref{Partition: check.Partition{Topic: w.cfg.Topic, ID: 1}, Offset: 637}, 0
	for ; ; crashes++ {
		require.LessOrEqual(t, crashes, w.cfg.CrashLimit+4)
		p, err := farm.Start(w.cfg, sink.Plan{Deadly: &deadly, Latency: 2 * time.Millisecond})
		require.NoError(t, err)
		defer time.AfterFunc(2*rig.Patience, func() { _ = p.Signal(os.Kill) }).Stop()
		if code := p.Wait(); code != sink.DeadlyExit {
			require.Zero(t, code)
			break
		}
	}
	t.Logf("%d crashes", crashes)
	farm.CatchUp()
	w.caughtUp()
	assert.Equal(t, []check.Ref{deadly}, w.report().Convicted)
}

func TestAStopDuringTheSearchLeavesBatchesThatHadNoCall(t *testing.T) {
	w := newWorld(t, 2)
	w.cfg.CrashLimit = 1
	var offsets kadm.Offsets
	for p := range int32(2) {
		w.produce(int(p), 50)
		offsets.Add(kadm.Offset{Topic: w.cfg.Topic, Partition: p, LeaderEpoch: -1, Metadata: resume.CrashMarker{Crashes: 1}.Encode(w.cfg.Topic, p)})
		w.history.Seeded(check.Ref{Partition: check.Partition{Topic: w.cfg.Topic, ID: p}})
	}
	w.until("the trails are stored", func() bool { return w.Admin.CommitAllOffsets(t.Context(), w.cfg.Group, offsets) == nil })
	hold, release := holding(0)
	m := w.start(hold, w.deadLetters(&list[kqbatch.Failure]{}))
	w.until("each partition has a batch", func() bool { return m.Stats().Workers[0].Running == 2 })
	time.AfterFunc(300*time.Millisecond, release)
	m.stop()
}
