package test

import (
	"context"
	"net"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/tap"
)

type contextKey struct{}

func TestCancellingStartDrainsWithALiveContext(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		w.produce(0, 10)
		ctx, cancel := context.WithCancel(context.WithValue(context.Background(), contextKey{}, "kept"))
		var failed list[kqbatch.Failure]
		m := w.consumer(func(ctx context.Context, _ batch) error {
			assert.Equal(t, "kept", ctx.Value(contextKey{}))
			cancel()
			select {
			case <-ctx.Done():
				return ctx.Err()
			case <-time.After(200 * time.Millisecond):
				return nil
			}
		}, w.handler(&failed))
		require.NoError(t, m.Run(ctx))
		assert.Zero(t, failed.len())
		assert.EqualValues(t, 10, w.committed())
	})
}

// The sink and the handler use the program's context, so neither works once that has ended.
func TestAFailureThatAStopCausesIsLeftToTheNextOwner(t *testing.T) {
	for name, run := range map[string]func(context.Context, *member) error{
		"Run": func(ctx context.Context, m *member) error { return m.Run(ctx) },
		"a context that the consumer does not know": func(ctx context.Context, m *member) error {
			require.NoError(m.t, m.Start(context.Background()))
			<-ctx.Done()
			time.Sleep(200 * time.Millisecond)
			return m.stopWithin(rig.Patience)
		},
		"Start and Stop": func(ctx context.Context, m *member) error {
			require.NoError(m.t, m.Start(ctx))
			<-ctx.Done()
			return m.stopWithin(rig.Patience)
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 2)
			w.produce(0, 500)
			w.produce(1, 500)
			program, cancel := context.WithCancel(t.Context())
			defer cancel()
			var calls, handled atomic.Int64
			m := w.consumer(func(context.Context, batch) error {
				if calls.Add(1) == 20 {
					cancel()
				}
				return program.Err()
			}, kqbatch.WithErrorHandler(func(context.Context, kafka.Message, error) { handled.Add(1) }))
			require.NoError(t, run(program, m))
			assert.Zero(t, handled.Load())
			w.start(succeed)
			w.caughtUp()
		})
	}
}

func TestAStopLeavesWhatTheHandlerHasNotBegun(t *testing.T) {
	w := newWorld(t, 1)
	w.produce(0, 10)
	program, cancel := context.WithCancel(t.Context())
	defer cancel()
	m := w.consumer(fail, kqbatch.WithErrorHandler(func(_ context.Context, m kafka.Message, _ error) {
		if program.Err() == nil {
			w.settle(m)
		}
		if m.Offset == 2 {
			cancel()
		}
	}))
	require.NoError(t, m.Run(program))
	assert.EqualValues(t, 3, w.committed())
}

func TestStopRunsTheBufferButNotThePrefetch(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Processors, w.rules.Graceful = 1, true
	w.produce(0, 1000)
	f, release := holding(0)
	m := w.start(f, kqbatch.WithBufferLen(25), kqbatch.WithFlushInterval(time.Hour))
	w.until("the log is fetched", func() bool { return m.Count(kmsg.Fetch) > 2 && m.Stats().Workers[0].Running == 1 })
	var stopping sync.WaitGroup
	for range 3 {
		stopping.Go(func() { assert.NoError(t, m.stopWithin(rig.Patience)) })
	}
	w.until("it drains", func() bool { return m.Stats().Workers[0].State == "draining" })
	release()
	stopping.Wait()
	assert.EqualValues(t, 35, w.committed())
	m.stop()
	assert.Error(t, m.Start(t.Context()))

	group, err := w.Admin.DescribeGroups(t.Context(), w.cfg.Group)
	require.NoError(t, err)
	assert.Empty(t, group[w.cfg.Group].Members)
}

func TestWorkCutShortIsNeitherHandledNorCommitted(t *testing.T) {
	t.Parallel()
	hold, _ := holding(0)
	for name, tc := range map[string]struct {
		f        process
		maxRetry int
		end      func(*world, *member)
	}{
		"Stop's deadline": {hold, 0, func(w *world, m *member) {
			assert.ErrorIs(w.t, m.stopWithin(50*time.Millisecond), context.DeadlineExceeded)
		}},
		"a retry pause": {fail, 1, func(_ *world, m *member) { m.stop() }},
		"membership lost": {hold, 0, func(w *world, m *member) {
			m.Inject(func(kmsg.Key) tap.Fault { return tap.Fault{Cut: true} })
			w.logged("lost membership")
		}},
		"drain time over": {hold, 0, func(w *world, _ *member) {
			w.start(hold)
			w.logged("DrainTimeout has passed")
		}},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 1)
			w.cfg.Rebalance = kqbatch.Eager // which drains a partition that stays too
			w.cfg.MaxRetry, w.cfg.DrainTimeout = tc.maxRetry, 100*time.Millisecond
			w.produce(0, 10)
			var (
				failed list[kqbatch.Failure]
				called atomic.Bool
			)
			m := w.start(func(ctx context.Context, msgs batch) error { called.Store(true); return tc.f(ctx, msgs) },
				w.handler(&failed), kqbatch.WithBackoff(func(int, error) time.Duration { return time.Hour }))
			w.until("the batch runs", called.Load)
			tc.end(w, m)
			w.logged("cut short and will be delivered again")
			w.commitStays(0)
			assert.Zero(t, failed.len())
		})
	}
}

func TestRunGivesTheDrainDrainTimeout(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.DrainTimeout = 50 * time.Millisecond
	w.produce(0, 10)
	ctx, cancel := context.WithCancel(t.Context())
	m := w.consumer(func(ctx context.Context, _ batch) error {
		cancel()
		<-ctx.Done()
		return ctx.Err()
	})
	require.ErrorIs(t, m.Run(ctx), context.DeadlineExceeded)
	assert.EqualValues(t, 0, w.committed())
}

func TestWorkersLeaveTogether(t *testing.T) {
	w := newWorld(t, 3)
	w.classic()
	w.cfg.Workers = 3
	f, release := holding(0)
	m := w.start(f)
	w.until("each worker has a partition", func() bool {
		p := m.Stats().Partitions
		return len(p) == 3 && p[0].Worker+p[1].Worker+p[2].Worker == 3 && p[0].Worker != p[1].Worker
	})
	w.produce(0, 10)
	w.until("a batch runs", func() bool {
		return slices.ContainsFunc(m.Stats().Workers, func(s kqbatch.WorkerStats) bool { return s.Running > 0 })
	})
	var stopping sync.WaitGroup
	stopping.Go(func() { assert.NoError(t, m.stopWithin(rig.Patience)) })
	w.holds("no worker leaves", 500*time.Millisecond, func() bool { return m.Count(kmsg.LeaveGroup) == 0 })
	release()
	stopping.Wait()
	assert.Equal(t, 3, m.Count(kmsg.LeaveGroup))
	w.caughtUp()
}

// Kafka holds a rebalance for a member that has an id and never uses it; kfake does not.
func TestAStopDuringTheFirstJoinLeavesNoGhost(t *testing.T) {
	w := newWorld(t, 2)
	w.classic()
	w.cfg.SessionTimeout = 5 * time.Minute
	staying := w.start(succeed)
	staying.owns(2)
	m := w.consumer(succeed)
	m.On(kmsg.JoinGroup, tap.Fault{Delay: 200 * time.Millisecond})
	require.NoError(t, m.Start(t.Context()))
	w.until("it joins", func() bool { return m.Count(kmsg.JoinGroup) > 0 })
	m.stop()
	assert.Equal(t, 1, m.Count(kmsg.LeaveGroup))
	w.start(succeed).owns(1)
	staying.owns(1)
}

// ourGoroutines counts those that are in the library or in kafka-go.
func ourGoroutines() (n int) {
	stacks := make([]byte, 16<<20)
	for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
		if slices.ContainsFunc([]string{"kafka-go.", "kqbatch.", "kqbatch/worker", "kqbatch/internal"}, func(s string) bool { return strings.Contains(stack, s) }) {
			n++
		}
	}
	return n
}

type countedConn struct {
	net.Conn
	closed func()
}

func (c countedConn) Close() error { c.closed(); return c.Conn.Close() }

// It is not parallel, because it looks at the whole process. How long these
// stops take is asserted on a fake clock, in package sim.
func TestStopLeavesNoGoroutineOrSocket(t *testing.T) {
	for name, blackhole := range map[string]bool{"idle": false, "the network drops everything": true} {
		t.Run(name, func(t *testing.T) {
			w := worldOn(t, rig.New(t), 3)
			w.cfg.Workers = 3
			relay := tap.New("c", w.history, new(net.Dialer).DialContext)
			defer relay.Close()
			var sockets atomic.Int32
			k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.Addrs, Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
				conn, err := relay.Dial(ctx, network, address)
				if err != nil {
					return nil, err
				}
				sockets.Add(1)
				return countedConn{conn, sync.OnceFunc(func() { sockets.Add(-1) })}, nil
			}})
			m := &member{kqbatch.New(k, w.cfg, kqbatch.ProcessorFunc(succeed), kqbatch.WithLogger(w.logs.logger())), relay, t}
			require.NoError(t, m.Start(t.Context()))
			m.owns(3)
			require.Positive(t, ourGoroutines())

			began := time.Now()
			if blackhole {
				relay.Inject(func(kmsg.Key) tap.Fault { return tap.Fault{DropRequest: true} })
				require.ErrorIs(t, m.stopWithin(300*time.Millisecond), context.DeadlineExceeded)
			} else {
				m.stop()
			}
			t.Log("Stop took", time.Since(began))
			w.until("nothing is left", func() bool { return ourGoroutines() == 0 && sockets.Load() == 0 })
		})
	}
}
