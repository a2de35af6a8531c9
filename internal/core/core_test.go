package core

import (
	"cmp"
	"flag"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/retry"
	"github.com/kqbatch/kqbatch/internal/sched"
	"github.com/kqbatch/kqbatch/internal/source"
	"github.com/kqbatch/kqbatch/internal/spans"
)

const plenty = 1 << 20

var (
	succeeded  = Result{Outcome: Succeeded}
	panicked   = Result{Outcome: Failed, Answer: retry.Answer{Fault: retry.Fault{Err: errSink}, Panicked: true}}
	throttling = Result{Outcome: Failed, Answer: retry.Answer{Fault: retry.Fault{Err: errSink, Throttled: true}}, Hold: 700 * time.Millisecond}
)

func failed(f retry.Fault) Result { return Result{Outcome: Failed, Answer: retry.Answer{Fault: f}} }

func drawPlan(t *rapid.T) plan {
	one := func(label string, choices ...int) int { return rapid.SampledFrom(choices).Draw(t, label) }
	mode := one("mode", 0, 0, 1, 2)
	p := plan{Config: Config{
		CommitAtOnce: mode != 1, Clamped: mode == 2, SkipFinished: one("skip", 0, 1) == 1, AwaitEnd: one("hooks", 0, 1) == 1,
		Order: resume.Order(one("order", 0, 1, 2)), Scope: sched.Scope(one("scope", 0, 1, 2)),
		ChunkSize: one("chunk", 3, 1, 5), ChunkBytes: one("chunk bytes", 0, 4), Processors: one("processors", 4, 1, 2),
		BufferLen: one("buffer", 12, 2, 40), BufferBytes: one("bytes", plenty, plenty, 3000, 100), Window: one("window", 16, 16, 1, 2, 5),
		Policy:        retry.Policy{MaxRetry: one("retries", -1, 0, 2), MaxBad: one("bisect", 0, 1, 9), PanicAsError: one("panics", 0, 1) == 1},
		FlushInterval: 500 * time.Millisecond, StallTimeout: time.Minute, DrainTimeout: 3 * time.Second, CommitGrace: time.Second,
		RateLimited: one("limiter", 0, 0, 1) == 1,
	}}
	p.CanGiveUp = one("handler", 1, 1, 0) == 1
	p.CrashLimit, p.Flow.GiveUps, p.Flow.Per = one("crashes", 0, 0, 1), 2, time.Duration(one("dead-letter limit", 0, 0, 2))*time.Second
	p.CanGiveUp = p.CanGiveUp || p.CrashLimit > 0
	p.Flow.Adaptive = one("adaptive", 0, 0, 1) == 1
	p.CommitInterval = time.Duration(one("commit interval", 0, 0, 700)) * time.Millisecond
	p.ShortOfEnds = one("stop at end", -1, -1, 0, 4)
	p.Renews = one("renews", 0, 1) == 1
	if p.Clamped {
		p.Processors, p.Window = 1, 1
	}
	p.Repeatable = p.CrashLimit == 0 && p.Order != resume.ByKey && one("repeatable", 0, 1) == 1
	if p.Repeatable {
		p.Scope, p.SkipFinished, p.MaxBad, p.Whole = sched.PerPartition, false, 0, true
	}
	for _, bits := range rapid.SliceOfN(rapid.Uint64(), 1, 4).Draw(t, "logs") {
		log := make([]byte, 6+bits%27)
		for i := range log {
			bits = bits*6364136223846793005 + 1442695040888963407
			log[i] = "aaabcd- "[bits>>61]
		}
		p.Logs = append(p.Logs, string(log))
	}
	p.Choices = rapid.SliceOfN(rapid.Uint32(), 40, 160).Draw(t, "choices")
	return p
}

// settleDown answers everything, and lets time pass only when the core asks for
// that, until the partitions from first on are committed to their ends.
func (w *world) settleDown(guarantee string, first int, fault func(int, delivery) retry.Fault) {
	w.settleDownUnless(guarantee, first, fault, func() bool { return false }, nil)
}

func (w *world) caughtUp(first int) bool {
	return len(w.core.operator.seeks) == 0 && !slices.ContainsFunc(w.stored[first:], func(pos source.Position) bool { return pos.Offset < w.end(pos.Partition) })
}

// settleDownUnless also ends when interrupted says so, and shows see each step that it answers.
func (w *world) settleDownUnless(guarantee string, first int, fault func(int, delivery) retry.Fault, interrupted func() bool, see func(*pending)) {
	for range 4000 {
		if interrupted() {
			return
		}
		acted := w.acknowledge(0)
		for i, t := range w.tenures {
			if !t.live && !w.draining {
				w.open(i)
				acted = true
			}
			acted = w.fetch(i, 7) || acted
		}
		if w.caughtUp(first) {
			return
		}
		if len(w.steps) > 0 {
			if see != nil {
				see(w.steps[0])
			}
			w.answer(0, succeeded, fault)
		} else if at, ok := w.core.Deadline(); !acted && ok {
			w.now = at
		} else if !acted {
			break
		}
		w.advance()
	}
	broken(guarantee, "the commits stay at %v", w.stored)
}

func run(p plan) *world {
	w := newWorld(p)
	w.fixEnds()
	for _, choice := range p.Choices {
		w.play(choice, everyAction)
	}
	for len(w.neighbours) > 0 {
		w.neighbourReturns(dice{})
	}
	if w.halted {
		w.restart()
	}
	w.core.SetPaused(false)
	w.suspend(0)
	w.advance()
	w.settleDown("progress", 0, nil)
	return w
}

// `make soak` runs 100,000 of these.
func TestSchedules(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) { run(drawPlan(t)) })
}

var tally = flag.Bool("tally", false, "run TestTally; for the negative controls")

// TestTally goes on after a schedule has failed, and prints how often each guarantee was broken.
func TestTally(t *testing.T) {
	if !*tally {
		t.Skip("for make controls")
	}
	broken := map[string]int{}
	for seed := range 3000 {
		func() {
			defer func() {
				if failure := recover(); failure != nil {
					guarantee := regexp.MustCompile(`violated "[a-z ]+"`).FindString(fmt.Sprint(failure))
					broken[cmp.Or(guarantee, "a panic")]++
				}
			}()
			run(rapid.Custom(drawPlan).Example(seed))
		}()
	}
	for guarantee, schedules := range broken {
		t.Errorf("%s in %d schedules", guarantee, schedules)
	}
}

func TestOneSeedGivesOneRun(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := drawPlan(t)
		require.Equal(t, run(p).effects, run(p).effects)
	})
}

func failsFor(stuck func(delivery) bool) func(int, delivery) retry.Fault {
	return func(_ int, m delivery) retry.Fault {
		if stuck(m) {
			return retry.Fault{Err: errSink}
		}
		return retry.Fault{}
	}
}

func TestAPartitionThatFailsForEverHoldsOnlyItself(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := drawPlan(t)
		p.Clamped, p.MaxRetry, p.BufferBytes, p.Window = false, -1, plenty, 4*p.Processors
		newWorld(p).settleDown("isolation", 1, failsFor(func(m delivery) bool { return m.id.ID == 0 }))
	})
}

func TestAFailingHalfOfABisectedBatchHoldsOnlyItsPartition(t *testing.T) {
	for name, failure := range map[string]Result{"an error": failed(retry.Fault{Err: errSink}), "a panic": panicked} {
		t.Run(name, func(t *testing.T) {
			w := backlogs(2, func(c *Config) { c.MaxBad, c.ChunkSize, c.Processors = 9, 8, 1 })
			for i, log := range []string{"abc", "abcde"} {
				w.Logs[i], w.tenures[i].log = log, log
				w.fetch(i, len(log))
			}
			w.pass(time.Second)
			require.Len(t, w.steps[0].messages, 8)
			require.EqualValues(t, 1, w.steps[0].messages[4].id.ID, "both halves have the partition that fails")
			w.answer(0, failed(retry.Fault{Err: errSink, Permanent: true}), nil)
			for range 10 {
				w.pass(time.Second)
				if w.calls(1) > 0 {
					w.answer(0, failure, nil)
				} else if len(w.steps) > 0 {
					w.answer(0, succeeded, nil)
				}
				w.acknowledge(0)
			}
			assert.Equal(t, []int64{3, 0}, []int64{w.stored[0].Offset, w.stored[1].Offset})
			w.advance()
			w.settleDown("progress", 0, nil)
		})
	}
}

func TestAClampedDrainCommitsWhatAPartitionThatMovesHasSettledInAMixedBatch(t *testing.T) {
	w := backlogs(2, func(c *Config) { c.Clamped, c.ChunkSize, c.Processors, c.Window = true, 8, 1, 1 })
	for i := range 2 {
		w.Logs[i], w.tenures[i].log = "abc", "abc"
		w.fetch(i, 3)
	}
	w.pass(time.Second)
	require.Len(t, w.steps[0].messages, 6)
	w.draining = true
	w.core.Revoke(w.now, []record.Partition{w.stored[1].Partition})
	w.answer(0, succeeded, func(_ int, m delivery) retry.Fault {
		return []retry.Fault{{Err: errSink, Permanent: true}, {}}[m.id.ID]
	})
	w.advance()
	w.acknowledge(0)
	w.advance()
	assert.False(t, w.tenures[1].live, "it does not wait for the other's dead letters")
	assert.Equal(t, []int64{0, 3}, []int64{w.stored[0].Offset, w.stored[1].Offset})
	w.settleDown("progress", 0, nil)
}

func backlogs(partitions int, change func(*Config)) *world {
	cfg := Config{
		CommitAtOnce: true, ChunkSize: 2, Processors: 4, BufferLen: 8, BufferBytes: plenty, Window: 128, Policy: retry.Policy{MaxRetry: -1, CanGiveUp: true},
		FlushInterval: time.Second, StallTimeout: time.Hour, DrainTimeout: time.Minute,
	}
	change(&cfg)
	w := newWorld(plan{Config: cfg, Logs: slices.Repeat([]string{"abcdefghijklmnopqrstuvwxyzabcdefghijklmn"}, partitions)})
	for i := range partitions {
		w.open(i)
	}
	w.advance()
	return w
}

func (w *world) fetchAll(partitions ...int) {
	for _, i := range partitions {
		for w.fetch(i, 10) {
			w.advance()
		}
	}
}

func (w *world) pass(d time.Duration) {
	w.now = w.now.Add(d)
	w.advance()
}

func TestAnOutageSpendsTheAttemptsOfOnlyProcessorsBatches(t *testing.T) {
	w := backlogs(12, func(c *Config) { c.MaxRetry = 2 })
	w.fetchAll(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11)
	givenUp, probed := 0, map[int32]bool{}
	for range 31 { // the pauses are 300 ms, so this is 5 rounds
		for len(w.steps) > 0 {
			s, res := w.steps[0], succeeded
			givenUp += count(s.kind == givingUp)
			if s.kind == calling {
				res, probed[s.messages[0].id.ID] = failed(retry.Fault{Err: errSink}), true
			}
			w.answer(0, res, nil)
			w.advance()
		}
		w.pass(100 * time.Millisecond)
	}
	assert.InDelta(t, 5*w.Processors, givenUp, float64(w.Processors))
	assert.Len(t, probed, 12)
}

func TestAPartitionThatHangsFromTheStartKeepsOnlyItsShare(t *testing.T) {
	w := backlogs(2, func(*Config) {})
	w.fetchAll(0)
	assert.Len(t, w.steps, 2, "the other's first fetch may be on its way")
	w.pass(time.Second)
	assert.Len(t, w.steps, 4, "it has no rival")
}

func TestPartitionsThatShareTheirBatchesNeedNotEarnProcessors(t *testing.T) {
	w := backlogs(2, func(c *Config) { c.ChunkSize, c.BufferLen, c.Processors, c.FlushInterval = 100, 100, 8, time.Second/10 })
	for n := range 7 {
		for i := range 2 {
			w.tenures[i].log = "abcdefg"[:n+1] // no backlog
			w.fetch(i, 1)
			w.advance()
		}
		w.pass(time.Second / 10)
	}
	assert.Len(t, w.steps, 7)
}

func TestNothingIsDeliveredPastTheEnds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := drawPlan(t)
		p.FlushInterval = time.Hour
		w, ends := newWorld(p), map[record.Partition]int64{}
		for i, log := range p.Logs {
			ends[w.stored[i].Partition] = int64(rapid.IntRange(0, len(log)).Draw(t, "end"))
		}
		w.core.SetEnds(ends)
		began := w.now
		w.settleDownUnless("progress", 0, nil, func() bool {
			return !slices.ContainsFunc(w.stored, func(pos source.Position) bool { return pos.Offset != ends[pos.Partition] })
		}, func(s *pending) {
			for _, m := range s.messages {
				require.Less(t, m.offset, ends[m.id])
			}
		})
		require.Less(t, w.now.Sub(began), time.Hour)
	})
}

func TestASeekThatWouldChangeNothingRepeatsNothing(t *testing.T) {
	w := backlogs(1, func(*Config) {})
	w.fetchAll(0)
	for direction, offset := range map[Direction]int64{Backwards: 30, Forwards: 0} {
		assert.True(t, w.core.Seek(w.now, w.stored[0].Partition, offset, direction).Stored)
	}
	w.settleDown("progress", 0, nil)
}

func TestAStopStartsNothingThatCannotFinish(t *testing.T) {
	for left, want := range map[time.Duration]int{600 * time.Millisecond: 0, 800 * time.Millisecond: 1} {
		w := backlogs(1, func(c *Config) { c.Processors = 1 })
		w.fetchAll(0)
		w.core.Stop(w.now, w.now.Add(700*time.Millisecond+left), time.Time{})
		w.pass(700 * time.Millisecond)
		w.answer(0, succeeded, nil)
		w.advance()
		assert.Len(t, w.steps, want, "with %v left", left)
	}
}

func TestAHeldPartitionGivesBackWhatItHasNotDispatched(t *testing.T) {
	w := backlogs(2, func(c *Config) { c.Order, c.BufferBytes, c.BufferLen = resume.ByKey, 8000, 40 })
	w.fetchAll(0)
	require.GreaterOrEqual(t, w.core.buffer.Bytes(), 8000*7/8)
	first := w.tenures[0].credit.Stream
	w.settleDown("isolation", 1, failsFor(func(m delivery) bool { return m.id.ID == 0 }))
	assert.NotEqual(t, first, w.tenures[0].credit.Stream, "it fetches them again")
	w.settleDown("progress", 0, nil)
}

func TestTheViewSaysWhichPartitionIsHeldSinceWhenAndWhy(t *testing.T) {
	w := backlogs(3, func(c *Config) { c.Order = resume.ByPartition })
	began := w.now
	w.fetchAll(0, 1)
	w.answer(0, failed(retry.Fault{Err: errSink}), nil)
	w.pass(heldAge)
	leases := w.core.View(w.now).Partitions
	assert.Equal(t, &Held{leases[0].Partition, 0, began, Retrying, errSink}, leases[0].Held)
	assert.Equal(t, &Held{leases[1].Partition, 0, began, SlowCall, nil}, leases[1].Held)
	assert.Nil(t, leases[2].Held)
}

func (w *world) calls(partition int32) (n int) {
	for _, s := range w.steps {
		n += count(s.kind == calling && s.messages[0].id.ID == partition)
	}
	return n
}

func TestAPartitionThatBeginsToHangLeavesItsRivalProcessors(t *testing.T) {
	w := backlogs(2, func(c *Config) { c.Processors, c.BufferLen = 8, 40 })
	w.fetch(1, 8)
	w.fetchAll(0)
	w.pass(time.Second)
	w.answer(slices.IndexFunc(w.steps, func(s *pending) bool { return s.messages[0].id.ID == 0 }), succeeded, nil)
	for w.advance(); w.calls(1) > 0; w.advance() {
		w.answer(slices.IndexFunc(w.steps, func(s *pending) bool { return s.messages[0].id.ID == 1 }), succeeded, nil)
	}
	assert.Equal(t, 5, w.calls(0), "while the rival waits for a fetch")
}

func TestACancelledCallThatKeepsItsKeyHoldsOnlyItsPartition(t *testing.T) {
	w := backlogs(2, func(c *Config) { c.Order, c.ChunkSize = resume.ByKey, 1 })
	w.Logs[0], w.tenures[0].log = strings.Repeat("a", 40), strings.Repeat("a", 40)
	w.fetchAll(0)
	w.core.Lose()
	w.advance()
	w.steps = nil // it never returns
	w.open(0)
	w.open(1)
	w.advance()
	w.fetchAll(0)
	w.settleDown("isolation", 1, nil)
	assert.Zero(t, w.stored[0].Offset)
}

func TestALossCancelsTheCallsOfALogThatWasReplaced(t *testing.T) {
	w := backlogs(1, func(c *Config) { c.Processors = 1 })
	w.fetchAll(0)
	w.reset(0, 0)
	w.advance()
	require.False(t, w.steps[0].cancelled)
	w.core.Lose()
	w.advance()
	assert.True(t, w.steps[0].cancelled)
}

func TestAPausedPartitionHoldsOnlyItself(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := drawPlan(t)
		p.Clamped, p.BufferBytes, p.Window = false, plenty, 4*p.Processors
		w := newWorld(p)
		for _, choice := range p.Choices[:40] {
			w.play(choice, traffic) // calls fail, and the partition is caught in their retries
		}
		w.suspend(1)
		w.advance()
		w.settleDown("isolation", 1, nil)
	})
}

func TestRangesThatWereSkippedBeforeAPauseAreSkippedAfterIt(t *testing.T) {
	cfg := Config{CommitAtOnce: true, SkipFinished: true, ChunkSize: 20, Processors: 1, BufferLen: 20, BufferBytes: plenty, Window: 4, FlushInterval: time.Second, StallTimeout: time.Hour}
	w := newWorld(plan{Config: cfg, Logs: []string{"abcdefgh"}})
	w.stored[0].Metadata = resume.Encode("a", 0, resume.Payload{Settled: spans.Set{{From: 4, To: 6}}})
	w.open(0)
	w.advance()
	w.fetchAll(0)
	for _, paused := range []uint32{1, 0} {
		w.suspend(paused)
		w.advance()
	}
	w.fetch(0, 4)
	w.advance()
	w.pass(time.Second)
	w.answer(0, succeeded, nil)
	w.advance()
	require.True(t, w.acknowledge(0))
	assert.EqualValues(t, 4, w.stored[0].Offset, "the skipped messages are yet to come again")
	w.settleDown("progress", 0, nil)
}
