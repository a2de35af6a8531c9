//go:build !race

package sim

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"pgregory.net/rapid"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/check"
	"github.com/kqbatch/kqbatch/test/sink"
	"github.com/kqbatch/kqbatch/test/tap"
)

var (
	tries      = flag.Int("tries", 1, "runs of each schedule")
	repeatable = flag.Int("repeatable", 1, "of every three plans, how many have that option")
	only       = flag.String("only", "", "fail only on this guarantee; for the negative controls")
)

func TestSchedules(t *testing.T) {
	var first sync.Once
	tally := map[string]int{}
	rapid.Check(t, func(rt *rapid.T) {
		p := drawPlan(rt)
		var report check.Report
		for range *tries {
			var (
				err error
				log strings.Builder // one handler writes it, under its lock
			)
			synctest.Test(t, func(*testing.T) { report, err = run(p, &log) })
			err = errors.Join(err, report.Err())
			if err != nil && strings.Contains(err.Error(), *only) {
				first.Do(func() { t.Log("the first failure:", err) }) // a race may not come back for rapid's own report
				*tries = max(*tries, 30)                              // so that a race comes back while rapid shrinks
				rt.Logf("%v\nplan: %+v\n%s", err, p, &log)
				rt.Fatal("a guarantee is broken")
			}
		}
		tally[p.Mode]++
		tally[[]string{"Eager", "Cooperative", "ServerSide"}[p.Config.Rebalance]]++
		tally[p.Config.Ordering.String()]++
		tally["messages"] += report.Produced
		tally["bytes checked"] += report.Compared
		tally["commits"] += report.Commits
		tally["late commits"] += report.LateCommits
		tally["repeats that the sink ignored"] += report.Ignored
		tally["unclean generations"] += report.Unclean
		for name, on := range map[string]bool{"graceful": p.Graceful, "stuck": p.Stuck, "rewritten": p.Rewritten, "SkipFinished": p.Config.SkipFinished,
			"Adaptive": p.Config.Adaptive, "limiter": p.Permit > 0, "throttled": p.Sink.Throttles > 0, "seeks": p.Seeks, "expiring": p.Expiring, "erasing": p.Erasing,
			"ReuseBuffers": p.Config.ReuseBuffers, "CrashLimit": p.Config.CrashLimit > 0, "no failure settings": p.Sink.Bare,
			"Repeatable": p.Config.Repeatable, "trimmed": p.Trimmed} {
			if on {
				tally[name]++
			}
		}
	})
	t.Log(tally)
}

// isolationTime is enough for the slowest configuration to work off the partitions beside a stuck one.
const isolationTime = time.Minute

// olderMessages are in partition 0 before the group begins.
const olderMessages = 15

func run(p plan, log io.Writer) (report check.Report, err error) {
	w := newWorld(p, log)
	defer w.close()
	w.placeLeaders(0)
	w.write(w.producer, 0, olderMessages, p.Config.Offset == "first")
	if p.Stuck {
		w.Sink.StuckUntil = time.Now().Add(isolationTime + 20*time.Second)
	}
	first := w.join(p.Config.SkipFinished)
	w.write(w.producer, 0, 2, true) // "last" is fixed once Start has returned, and stored once the consumer has its partitions
	if p.Config.Offset == "last" && !within(time.Minute, func() bool { return len(first.Stats().Partitions) == p.Partitions }) {
		return report, errors.New("the first consumer never had every partition")
	}
	if p.Stuck {
		for i := range 3 * p.Partitions {
			w.write(w.producer, i, 30, true)
			time.Sleep(300 * time.Millisecond)
		}
		time.Sleep(isolationTime)
		w.history.Isolated(check.Partition{Topic: topic}, isolationTime)
	}
	for _, s := range p.Steps {
		time.Sleep(s.After)
		w.log.Info(string(s.Action), "target", s.Target)
		w.do(s)
	}

	// The faults run their course, and then the consumers must catch up unaided.
	time.Sleep(time.Until(w.quietAt))
	for _, m := range w.live {
		m.tap.Inject(nil)
		m.sink.Calm.Store(true)
		m.Resume()
		m.ResumeTopic(topic)
	}
	if len(w.live) == 0 {
		w.join(p.Config.SkipFinished).sink.Calm.Store(true)
	}
	done := func() bool { return w.caughtUp() && (!p.Rewritten || w.complete()) }
	if !within(time.Minute, done) {
		w.endRebalance()
	}
	if !within(5*time.Minute, done) {
		err = errors.New(`violated "progress": the lag never reached 0`)
		for _, m := range w.live {
			w.log.Info("stuck", "stats", fmt.Sprintf("%+v", m.Stats()), "health", m.Healthy())
		}
	}
	for _, m := range w.live {
		if stopErr := m.stop(time.Minute); p.Graceful {
			err = errors.Join(err, stopErr)
		}
	}
	w.background.Wait()

	window := p.Config.CommitWindow
	if p.Mode == "clamped" {
		window = 1
	} else if p.Config.Ordering == kqbatch.ByKey {
		window++
	}
	if p.Rewritten || p.Seeks || p.Erasing { // a reset begins a new window
		window = 0
	}
	chunk := p.Config.ChunkSize
	if p.Config.Repeatable {
		chunk = largestChunk
	}
	if p.MaxMetadata > 0 { // a partition that begins again at a lower limit has a new window
		window = 0
	}
	return w.history.Check(check.Rules{
		Older:   map[check.Partition]int64{{Topic: topic}: olderMessages},
		Rewound: p.Rewritten || p.Erasing, Lanes: sink.Lanes(p.Config.Ordering), Window: window * chunk, Complete: true, Graceful: p.Graceful,
		Fenced: !p.Seeks && !p.Config.Repeatable, // which gives up on a bad message before it writes the earlier ones
	}), err
}

func (w *world) do(s step) {
	switch s.Action {
	case produce:
		w.write(w.producer, s.Target, s.Count, true)
	case transact:
		// kfake omits the aborted list from a response that reaches its size limit.
		commit := s.Target%2 == 0 || w.Config.BufferBytes > 0
		must(w.txn.BeginTransaction())
		w.write(w.txn, s.Target/2, s.Count, commit)
		must(w.txn.EndTransaction(context.Background(), kgo.TransactionEndTry(commit)))
	case moveLeaders:
		w.placeLeaders(s.Target)
	case truncate:
		w.truncate(int32(s.Target%w.Partitions), s.Count)
		w.write(w.producer, s.Target, s.Count, true)
	case recreate:
		w.recreate()
		w.write(w.producer, s.Target, s.Count, true)
	case compact:
		w.compact()
	case expire:
		w.expire(int32(s.Target%w.Partitions), 1+s.Count/3) // kfake loses the epochs of an empty log
	case evictSessions:
		w.evictSessions(s.For, s.Target%2 == 0)
		w.write(w.producer, s.Target, s.Count, true)
	case moveCoordinator:
		w.fake.RehashCoordinators()
	case rest:
		w.rest(s)
	case erase:
		w.erase(s)
	case freezeBroker:
		w.stale.Freeze(w.fake.ListenAddrs()[s.Target%3], s.For)
		w.placeLeaders(s.Target)
		w.write(w.producer, s.Target, s.Count, true)
		w.expectFault(s.For)
	case join:
		if len(w.live) < 3 {
			w.join(s.Skip)
		}
	default:
		if len(w.live) == 0 {
			w.join(s.Skip)
			return
		}
		// Give the fault some work to hit.
		w.write(w.producer, s.Target, s.Count, true)
		w.strike(w.live[s.Target%len(w.live)], s)
	}
}

func (w *world) expectFault(d time.Duration) {
	if end := time.Now().Add(d + time.Second); end.After(w.quietAt) {
		w.quietAt = end
	}
}

func (w *world) strike(m *member, s step) {
	commits := kmsg.OffsetCommit
	w.expectFault(s.For)
	switch s.Action {
	case leave:
		time.Sleep(s.For / 10)
		w.remove(m)
		w.background.Go(func() { _ = m.stop(30 * time.Second) }) // the checkers judge the drain
	case crash:
		time.Sleep(s.For / 10)
		w.remove(m)
		m.crash()
	case pause:
		m.Pause()
		time.AfterFunc(s.For, m.Resume)
	case pauseTopic:
		m.PauseTopic(topic, s.Target%w.Partitions)
		time.AfterFunc(s.For, func() { m.ResumeTopic(topic, s.Target%w.Partitions) })
	case seek:
		time.Sleep(s.For / 50)
		ref := check.Ref{Partition: check.Partition{Topic: topic, ID: int32(s.Target % w.Partitions)}}
		ref.Offset = w.end(ref.ID) * int64(s.Target) / 11
		if w.Config.Offset == "last" { // what is older than the group is not to be delivered
			ref.Offset = min(max(ref.Offset, olderMessages), w.end(ref.ID))
		}
		w.history.Sought(ref)
		ctx, cancel := context.WithTimeout(context.Background(), s.For)
		defer cancel()
		_ = m.Seek(ctx, topic, int(ref.ID), ref.Offset) // another member may have the partition
	case revoke:
		w.remove(m)
		m.sink.Revoked.Store(true)
		w.background.Go(func() { time.Sleep(s.For); _ = m.stop(30 * time.Second) }) // unless a call has stopped it
	case cut:
		m.tap.Cut()
	case silence:
		m.tap.SilenceNext([]kmsg.Key{kmsg.Fetch, kmsg.OffsetCommit, kmsg.Heartbeat, kmsg.ConsumerGroupHeartbeat, kmsg.JoinGroup, kmsg.Metadata}[s.Target%6])
	case isolate:
		m.fault(s.For, nil, tap.Fault{DropRequest: true})
	case loseCommits:
		m.fault(s.For, &commits, tap.Fault{DropRequest: true})
	case loseAnswers:
		m.fault(s.For, &commits, tap.Fault{DropResponse: true})
	case lateCommits:
		m.fault(time.Second, &commits, tap.Fault{Delay: s.For})
	case refuseCommits:
		m.fault(s.For, &commits, tap.Fault{Refuse: kerr.NotCoordinator.Code})
	default:
		panic(s.Action)
	}
}
