package test

import (
	"context"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/tap"
)

func TestGracefulReplacementsRepeatNothing(t *testing.T) {
	t.Parallel()
	replacements := 3
	if rig.Real() {
		replacements = 20
	}
	for name, set := range map[string]func(*kqbatch.Config){
		"default": modes["default"], "clamped": modes["clamped"], "ordered": modes["ordered"],
		"ByKey": func(c *kqbatch.Config) { c.Ordering = kqbatch.ByKey },
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 6)
			set(&w.cfg)
			w.rules.Graceful, w.rules.Fenced = true, true
			slow := func(context.Context, batch) error {
				time.Sleep(rand.N(30 * time.Millisecond))
				return nil
			}
			members := []*member{w.start(slow), w.start(slow), w.start(slow)}
			stopLoad := w.load(6)
			for i := range replacements {
				members[i%3].owns(2)
				w.settled(w.history.Count() + 100)
				members[i%3].stop()
				members[i%3] = w.start(slow)
			}
			stopLoad()
			w.caughtUp()
			report := w.report()
			t.Logf("%d replacements: %d messages, %d lost, %d repeated", replacements, report.Produced, report.Lost, report.Repeated)
		})
	}
}

func TestAHalfFilledBatchDoesNotSurviveARebalance(t *testing.T) {
	w := newWorld(t, 2)
	w.rules.Graceful = true
	w.produce(0, 3)
	w.produce(1, 3)
	patient := kqbatch.WithFlushInterval(time.Hour)
	a := w.start(succeed, patient)
	w.until("it has buffered", func() bool { return a.Stats().Workers[0].BufferedBytes > 0 })
	b := w.start(succeed, patient)
	b.owns(1)
	b.stop()
	a.owns(2)
	w.produce(0, 10)
	w.produce(1, 10)
	w.settled(20)
	w.start(succeed)
	a.stop()
	w.caughtUp()
}

func TestALateBatchOfAFormerOwnerCommitsNothing(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Processors = 1
	w.produce(0, 50)
	release := make(chan struct{})
	a := w.start(func(context.Context, batch) error { <-release; return nil })
	w.until("A holds a batch", func() bool { return a.Stats().Workers[0].Running == 1 })
	a.Inject(func(kmsg.Key) tap.Fault { return tap.Fault{Cut: true} })
	w.start(succeed).owns(1)
	w.commitReaches(50)
	a.Inject(nil)
	w.until("A is back", func() bool { return a.Stats().Workers[0].State == "consuming" })
	commits := a.Count(kmsg.OffsetCommit)
	close(release)
	w.until("A has had the answer, as a member of the group", func() bool {
		s := a.Stats().Workers[0]
		return s.Running == 0 && s.State == "consuming"
	})
	a.stop()
	w.commitStays(50)
	assert.Equal(t, commits, a.Count(kmsg.OffsetCommit))
	w.caughtUp()
}

func TestCallsThatIgnoreTheirContextDoNotBlockTheGroup(t *testing.T) {
	w := newWorld(t, 2)
	w.cfg.Rebalance = kqbatch.Eager // which drains a partition that stays too
	w.cfg.DrainTimeout, w.cfg.Processors, w.cfg.CommitWindow = 100*time.Millisecond, 2, 2
	w.produce(0, 100)
	w.produce(1, 100)
	var calls atomic.Int32
	release := make(chan struct{})
	a := w.start(func(context.Context, batch) error { calls.Add(1); <-release; return nil })
	w.until("the window is full", func() bool { return calls.Load() == 2 })
	b := w.start(succeed)
	a.owns(1)
	b.owns(1)
	w.settled(100)
	joins := a.Count(kmsg.JoinGroup) + b.Count(kmsg.JoinGroup)
	w.holds("the group stays settled, and the old calls keep their processors", 3*time.Second, func() bool {
		return a.Count(kmsg.JoinGroup)+b.Count(kmsg.JoinGroup) == joins && calls.Load() == 2
	})
	assert.True(t, a.Stats().Workers[0].Oldest.CutShort)
	close(release)
	w.caughtUp()
}
