package core

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/retry"
)

func (w *world) marker(i int) resume.CrashMarker {
	pos := w.stored[i]
	marker, _ := resume.CutMarker(pos.Partition.Topic, pos.Partition.ID, pos.Metadata)
	return marker
}

// survive runs to the end of the logs, and crashes whenever a call has a deadly message.
// forgiven says that some process has settled enough batches before its crash to forgive the earlier ones.
func (w *world) survive(deadly func(delivery) bool) (crashes int, dead []int64, forgiven bool) {
	for ; crashes < 20; crashes++ {
		w.settleDownUnless("progress", 0, nil, func() bool {
			return slices.ContainsFunc(w.steps, func(s *pending) bool { return s.kind == calling && slices.ContainsFunc(s.messages, deadly) })
		}, func(s *pending) {
			for _, m := range s.messages {
				if s.kind == givingUp && !slices.Contains(dead, m.offset) {
					dead = append(dead, m.offset)
				}
			}
		})
		if w.caughtUp(0) {
			break
		}
		forgiven = forgiven || crashes > 0 && w.core.totals.Batches >= int64(2*w.Window)
		w.restart()
	}
	return crashes, dead, forgiven
}

func TestAMessageThatEndsTheProcessIsTheOnlyOneGivenUpOn(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := drawPlan(t)
		p.CrashLimit, p.Flow.Per = rapid.IntRange(1, 3).Draw(t, "limit"), 0
		p.CanGiveUp = true
		p.Repeatable, p.Whole = false, false
		offset := rapid.IntRange(0, len(p.Logs[0])-1).Draw(t, "offset")
		p.Logs[0] = p.Logs[0][:offset] + "a" + p.Logs[0][offset+1:]
		crashes, dead, forgiven := newWorld(p).survive(func(m delivery) bool { return m.id.ID == 0 && m.offset == int64(offset) })
		require.Equal(t, []int64{int64(offset)}, dead)
		if !forgiven {
			require.LessOrEqual(t, crashes, p.CrashLimit+4)
		}
	})
}

func TestTwoDeadlyMessagesInOneBatchAreBothFound(t *testing.T) {
	w := backlogs(1, func(c *Config) { c.CrashLimit, c.ChunkSize, c.Clamped, c.Processors, c.Window = 1, 10, true, 1, 1 })
	crashes, dead, _ := w.survive(func(m delivery) bool { return m.offset == 3 || m.offset == 6 })
	assert.Equal(t, []int64{3, 6}, dead)
	assert.Equal(t, 6, crashes)
}

func TestADeadlyMessageWaitsUncalledAtTheDeadLetterLimit(t *testing.T) {
	w := backlogs(1, func(c *Config) { c.CrashLimit, c.ChunkSize = 1, 1 })
	w.Flow.GiveUps, w.Flow.Per = 1, time.Hour
	for range 3 {
		w.settleDownUnless("progress", 0, nil, func() bool { return len(w.steps) > 0 }, nil)
		w.restart()
	}
	began := w.now
	require.True(t, w.limiter.GiveUp(began, 1) == 1)
	w.settleDownUnless("progress", 0, nil, func() bool { return len(w.steps) > 0 || w.now.Sub(began) > time.Minute }, nil)
	require.Empty(t, w.steps)
	assert.Equal(t, OverLimit, w.core.View(w.now).Partitions[0].Held.Cause)

	w.pass(time.Hour)
	require.Len(t, w.steps, 1)
	assert.Equal(t, givingUp, w.steps[0].kind)
}

// onTrial returns a world in which offset 0 has begun to run alone, after as many crashes as make it hunted.
func onTrial(t *testing.T) *world {
	w := backlogs(1, func(c *Config) { c.CrashLimit, c.ChunkSize = 1, 1 })
	w.acknowledge(0)
	w.restart()
	w.settleDownUnless("progress", 0, nil, func() bool { return len(w.steps) > 0 }, nil)
	require.Equal(t, resume.CrashMarker{Crashes: 2, Until: 1, Strikes: 1}, w.marker(0))
	return w
}

func TestADeathLateInACallCountsAgainstNoMessage(t *testing.T) {
	w := onTrial(t)
	w.pass(trialTime - time.Millisecond)
	require.False(t, w.acknowledge(0))
	w.pass(time.Millisecond)
	w.acknowledge(0)
	assert.Equal(t, resume.CrashMarker{Crashes: 2}, w.marker(0))
}

func TestADeathInARetryCountsAgainstNoMessage(t *testing.T) {
	w := onTrial(t)
	w.answer(0, failed(retry.Fault{Err: errSink}), nil)
	w.advance()
	w.settleDownUnless("progress", 0, nil, func() bool { return w.calls(0) > 0 }, nil)
	assert.Zero(t, w.marker(0).Strikes)
}

func TestADrainCountsAsNoCrashAndForgivesNone(t *testing.T) {
	w := onTrial(t)
	w.draining = true
	w.core.Stop(w.now, time.Time{}, time.Time{})
	w.answer(0, succeeded, nil)
	w.advance()
	w.settleDownUnless("progress", 0, nil, func() bool { return !w.draining }, nil)
	assert.Equal(t, resume.CrashMarker{Crashes: 1}, w.marker(0))
}

func TestCrashesAreForgivenAtTheEndOfTheLog(t *testing.T) {
	w := onTrial(t)
	w.settleDown("progress", 0, nil)
	for w.advance(); w.acknowledge(0); {
		w.advance()
	}
	assert.Equal(t, resume.CrashMarker{Crashes: 1}, w.marker(0), "as if it died now")
}
