package test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"

	"github.com/kqbatch/kqbatch"
)

func TestOrderingKeepsLanesInOrderWithFullBatches(t *testing.T) {
	for _, ordering := range []kqbatch.Ordering{kqbatch.ByKey, kqbatch.ByPartition} {
		t.Run(ordering.String(), func(t *testing.T) {
			w := newWorld(t, 4)
			w.cfg.Ordering, w.cfg.MaxRetry, w.rules.Graceful, w.rules.Fenced = ordering, kqbatch.RetryForever, true, true
			for p := range 4 {
				records := w.records(p, 500)
				for _, r := range records {
					r.Key = fmt.Append(nil, rand.N(100))
				}
				w.send(records...)
			}
			var (
				running gauge
				batches atomic.Int32
			)
			w.start(func(context.Context, batch) error {
				running.add(1)
				defer running.add(-1)
				time.Sleep(rand.N(5 * time.Millisecond))
				if rand.N(10) == 0 {
					return errSink
				}
				batches.Add(1)
				return nil
			}, kqbatch.WithFlushInterval(2*time.Second))
			w.caughtUp()
			assert.Greater(t, running.add(0), 1)
			assert.Less(t, batches.Load(), int32(230), "2000 messages fill 200 batches")
		})
	}
}

func TestAStuckKeyHoldsOnlyItself(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Ordering, w.cfg.ChunkSize = kqbatch.ByKey, 2
	w.cfg.MaxRetry = kqbatch.RetryForever
	w.keyed("--abb-bcbc")
	var mended atomic.Bool
	w.start(w.refusing(func(m kafka.Message) error { // its batch-mate is a b
		return map[bool]error{true: errSink}[string(m.Key) == "a" && !mended.Load()]
	}))
	w.settled(9)
	w.keyed("ab")
	w.settled(10)
	w.commitStays(2)
	assert.Equal(t, 10, w.history.Count(), "all but the key's two messages")
	mended.Store(true)
	w.caughtUp()
}

func TestAWaitingMessageRunsThoughTheWindowIsFull(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Ordering, w.cfg.ChunkSize, w.cfg.CommitWindow, w.rules.Window = kqbatch.ByKey, 2, 2, 6
	w.keyed("a" + strings.Repeat("bacaadae", 20))
	w.start(func(context.Context, batch) error { time.Sleep(time.Millisecond); return nil })
	w.caughtUp()
}

func TestARebalanceRunsTheKeysThatWaitBelowFinishedOnes(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Rebalance = kqbatch.Eager // which drains a partition that stays too
	w.cfg.Ordering, w.cfg.ChunkSize, w.rules.Graceful = kqbatch.ByKey, 1, true
	w.keyed("aaaabc")
	f, release := holding(0)
	m := w.start(f)
	w.settled(2)
	w.start(succeed)
	w.until("it drains", func() bool { return m.Stats().Workers[0].State == "draining" })
	release()
	w.caughtUp()
}

func TestACallThatWasCutShortKeepsItsKey(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Rebalance = kqbatch.Eager // which drains a partition that stays too
	w.cfg.Ordering, w.cfg.ChunkSize, w.cfg.DrainTimeout = kqbatch.ByKey, 1, 50*time.Millisecond
	w.keyed("a")
	var calls list[string]
	release := make(chan struct{})
	m := w.start(func(_ context.Context, msgs batch) error {
		if calls.add(string(msgs[0].Key)) == 1 {
			<-release
		}
		return nil
	})
	w.until("it runs", func() bool { return calls.len() == 1 })
	w.start(succeed).owns(0)
	m.owns(1)
	w.keyed("ab")
	w.until("the other key runs", func() bool { return slices.Contains(calls.all(), "b") })
	assert.Equal(t, []string{"a", "b"}, calls.all())
	close(release)
	w.caughtUp()
}
