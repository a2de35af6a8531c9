package test

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/tap"
)

// inProtocols runs a test under each of the named protocols, or under all.
func inProtocols(t *testing.T, partitions int, test func(*testing.T, *world), names ...string) {
	t.Parallel()
	if names == nil {
		names = slices.Collect(maps.Keys(protocols))
	}
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, partitions)
			w.use(protocols[name])
			test(t, w)
		})
	}
}

func (w *world) use(protocol kqbatch.Rebalance) {
	w.cfg.Rebalance = protocol
	if protocol == kqbatch.ServerSide && rig.Real() && rig.KafkaVersion < "4" {
		w.t.Skip("ServerSide needs Kafka 4")
	}
}

// classic is for a test of what only the classic protocol has.
func (w *world) classic() { w.cfg.Rebalance = min(w.cfg.Rebalance, kqbatch.Cooperative) }

func (m *member) partitions() (ids []int) {
	for _, p := range m.Stats().Partitions {
		ids = append(ids, p.Partition)
	}
	return ids
}

func TestOnlyThePartitionsThatMoveAreDrained(t *testing.T) {
	inProtocols(t, 4, func(t *testing.T, w *world) {
		w.rules.Graceful, w.cfg.BatchBy = true, kqbatch.PerPartition
		var (
			assigned, revoked list[int]
			gates             [4]chan struct{}
		)
		for p := range gates {
			gates[p] = make(chan struct{})
			w.produce(p, 10)
		}
		listing := func(into *list[int]) func(kqbatch.AssignmentEvent) {
			return func(e kqbatch.AssignmentEvent) {
				for _, p := range e.Partitions {
					into.add(p.Partition)
				}
			}
		}
		a := w.start(func(ctx context.Context, msgs batch) error {
			if msgs[0].Offset == 0 {
				<-gates[msgs[0].Partition]
			}
			return ctx.Err()
		}, kqbatch.WithHooks(kqbatch.Hooks{OnAssigned: listing(&assigned), OnRevoked: listing(&revoked)}))
		w.until("four batches run", func() bool { return a.Stats().Workers[0].Running == 4 })
		b := w.start(succeed)
		w.logged("draining partitions that move")

		for p := range gates {
			w.produce(p, 10)
		}
		w.settled(20) // those that stay go on beside the drain
		var staying []int
		for p := range gates {
			if w.history.Has(w.cfg.Topic, p, 10) {
				staying = append(staying, p)
			} else {
				close(gates[p])
			}
		}
		b.owns(2) // and the drain does not wait for their running batches
		assert.Equal(t, staying, a.partitions())
		assert.Equal(t, b.partitions(), revoked.all())
		assert.Equal(t, 4, assigned.len())
		for _, p := range staying {
			close(gates[p])
		}
		w.caughtUp()
	}, "cooperative", "server-side")
}

func TestAMixedBatchInAPartialDrain(t *testing.T) {
	t.Parallel()
	for name, completes := range map[string]bool{"that completes": true, "that runs out of time": false} {
		t.Run(name, func(t *testing.T) {
			inProtocols(t, 2, func(t *testing.T, w *world) {
				w.rules.Graceful = true
				if !completes {
					w.cfg.DrainTimeout = 100 * time.Millisecond
				}
				w.produce(0, 5)
				w.produce(1, 5)
				var calls list[int]
				hold, release := holding(0)
				a := w.start(func(ctx context.Context, msgs batch) error {
					if calls.add(len(msgs)) == 1 {
						return hold(ctx, msgs)
					}
					return ctx.Err()
				}, kqbatch.WithFlushInterval(time.Hour))
				w.until("it runs", func() bool { return calls.len() == 1 })
				b := w.start(succeed)
				w.logged("draining partitions that move")
				if completes {
					release()
				}
				b.owns(1)
				w.caughtUp()
				assert.Equal(t, map[bool][]int{true: {10}, false: {10, 5}}[completes], calls.all(), "with MaxRetry 0")
				assert.Zero(t, a.Stats().Totals.Failed)
			}, "cooperative", "server-side")
		})
	}
}

func TestAMemberThatIsCutOffStopsBeforeItsSuccessorStarts(t *testing.T) {
	inProtocols(t, 1, func(t *testing.T, w *world) {
		w.cfg.Processors, w.cfg.ChunkSize, w.cfg.CommitWindow = 1, 1, 10_000 // so that it could go on for long
		if w.cfg.Rebalance == kqbatch.ServerSide {
			w.cfg.SessionTimeout = time.Hour // the broker's counts
		}
		w.produce(0, 5000)
		var old, successor list[time.Time]
		a := w.start(func(context.Context, batch) error {
			old.add(time.Now())
			time.Sleep(10 * time.Millisecond)
			return nil
		})
		w.settled(10)
		a.Inject(func(kmsg.Key) tap.Fault { return tap.Fault{DropRequest: true} })
		w.cfg.ChunkSize, w.cfg.Processors = 100, 8
		w.start(func(context.Context, batch) error { successor.add(time.Now()); return nil })
		w.caughtUp()
		assert.Greater(t, old.len(), 100, "it went on while its session lasted")
		assert.Less(t, old.all()[old.len()-1], successor.all()[0])

		commits := a.Stats().Totals.Commits // which leaves out renewals
		a.Inject(nil)
		w.until("it is back", func() bool { return a.Stats().Workers[0].State == "consuming" })
		w.commitStays(5000)
		assert.Equal(t, commits, a.Stats().Totals.Commits)
	})
}

func TestPartitionsOfManyTopicsAreSpreadEvenlyAndFewMove(t *testing.T) {
	inProtocols(t, 1, func(t *testing.T, w *world) {
		for range 11 {
			w.cfg.Topics = append(w.cfg.Topics, w.Topic(1))
		}
		members := []*member{w.start(succeed), w.start(succeed), w.start(succeed)}
		shares := func(each int) (owners map[string]*member) {
			w.until("the shares are equal", func() bool {
				owners = map[string]*member{}
				return !slices.ContainsFunc(members, func(m *member) bool {
					partitions := m.Stats().Partitions
					for _, p := range partitions {
						owners[p.Topic] = m
					}
					return len(partitions) != each
				})
			})
			return owners
		}
		before := shares(4)
		members = append(members, w.start(succeed))
		after := shares(3)
		maps.DeleteFunc(after, func(topic string, m *member) bool { return before[topic] == m })
		assert.Len(t, after, 3)
	})
}

func TestABrokerThatCannotDoWhatIsAskedSaysSo(t *testing.T) {
	t.Parallel()
	for want, set := range map[string]func(*kqbatch.Config){
		"ServerSide protocol needs Kafka 4.0": func(c *kqbatch.Config) { c.Rebalance = kqbatch.ServerSide },
		"InstanceID needs Kafka 2.3":          func(c *kqbatch.Config) { c.Rebalance, c.InstanceID = kqbatch.Eager, "pod" },
	} {
		w := worldOn(t, rig.NewFake(t, kfake.MaxVersions(kversion.V2_1_0())), 1)
		set(&w.cfg)
		assert.ErrorContains(t, w.consumer(succeed).Run(t.Context()), want)
	}
}

func (w *world) groupProtocol() string {
	if groups, _ := w.Admin.DescribeConsumerGroups(w.t.Context(), w.cfg.Group); len(groups[w.cfg.Group].Members) > 0 {
		return "consumer"
	}
	groups, _ := w.Admin.DescribeGroups(w.t.Context(), w.cfg.Group)
	return groups[w.cfg.Group].Protocol
}

// These are the steps of docs/rebalancing.md.
func TestAGroupChangesItsProtocolUnderLoad(t *testing.T) {
	rig.NeedReal(t) // kfake does not convert a group
	t.Parallel()
	for _, step := range [][2]string{
		{"eager", "cooperative"}, {"cooperative", "eager"}, {"cooperative", "server-side"}, {"server-side", "cooperative"}, {"server-side", "eager"}, {"eager", "server-side"},
	} {
		t.Run(step[0]+" to "+step[1], func(t *testing.T) {
			w := newWorld(t, 6)
			w.cfg.Ordering, w.rules.Graceful, w.rules.Fenced = kqbatch.ByKey, true, true
			w.use(protocols[step[1]])
			w.use(protocols[step[0]])
			slow := func(context.Context, batch) error {
				time.Sleep(rand.N(30 * time.Millisecond))
				return nil
			}
			members := []*member{w.start(slow), w.start(slow), w.start(slow)}
			stopLoad := w.load(6)
			settle := func() {
				for _, m := range members {
					m.owns(2)
				}
				w.settled(w.history.Count() + 100)
			}
			settle()
			w.use(protocols[step[1]])
			for i, m := range members {
				m.stop()
				members[i] = w.start(slow)
				settle()
			}
			want := map[string]string{"eager": "range", "cooperative": "cooperative-sticky", "server-side": "consumer"}[step[1]]
			w.until("the group's protocol is "+want, func() bool { return w.groupProtocol() == want })
			stopLoad()
			w.caughtUp()
		})
	}
}

// A broker renumbers the generation when the last ServerSide member has left.
func TestACooperativeMemberKeepsItsWorkWhenItsGenerationIsRenumbered(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Rebalance, w.rules.Graceful = kqbatch.Cooperative, true
	w.produce(0, 30)
	hold, release := holding(0)
	m := w.start(hold)
	w.settled(20)
	var refused, rejoined atomic.Bool
	m.Inject(func(key kmsg.Key) tap.Fault {
		if key == kmsg.SyncGroup {
			rejoined.Store(true)
		}
		if key != kmsg.Heartbeat || refused.Swap(true) {
			return tap.Fault{}
		}
		return tap.Fault{Answer: func(r kmsg.Response) { r.(*kmsg.HeartbeatResponse).ErrorCode = int16(kafka.IllegalGeneration) }}
	})
	w.until("it has rejoined", rejoined.Load)
	release()
	w.caughtUp()
	assert.Zero(t, w.logs.count("lost membership"))
}

func TestAnEagerMemberWaitsForTheDrainsOfACooperativeGroup(t *testing.T) {
	w := newWorld(t, 2)
	w.cfg.Rebalance, w.cfg.BatchBy, w.rules.Graceful = kqbatch.Cooperative, kqbatch.PerPartition, true
	w.produce(0, 10)
	w.produce(1, 10)
	hold, release := holding(0)
	a := w.start(hold)
	w.until("both run", func() bool { return a.Stats().Workers[0].Running == 2 })
	w.cfg.Rebalance = kqbatch.Eager
	var calls atomic.Int32
	b := w.start(func(context.Context, batch) error { calls.Add(1); return nil })
	b.owns(0)
	w.holds("it gets nothing", time.Second, func() bool { return len(b.partitions()) == 0 })
	release()
	b.owns(1)
	w.caughtUp()
	assert.Zero(t, calls.Load())
}

// This is the step of docs/upgrading.md for a partition that a Reader never committed.
func TestTakingOverAReadersGroupUnderLastReadsNothingOld(t *testing.T) {
	rig.NeedReal(t)
	w := newWorld(t, 2)
	w.cfg.Offset, w.rules.Shared = "last", true
	w.Produce(w.records(1, 500)...)
	reader := kafka.NewReader(kafka.ReaderConfig{Brokers: w.Addrs, GroupID: w.cfg.Group, Topic: w.cfg.Topic, StartOffset: kafka.LastOffset, MaxWait: 100 * time.Millisecond})
	w.until("the Reader has committed its busy partition", func() bool {
		w.Produce(w.records(0, 1)...)
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		_, err := reader.ReadMessage(ctx)
		return err == nil
	})
	require.NoError(t, reader.Close())
	tool, err := rig.Tool("consumer.group.ConsumerGroupCommand", "--bootstrap-server", w.Addrs[0], "--group", w.cfg.Group, "--topic", w.cfg.Topic, "--reset-offsets", "--to-current", "--execute")
	require.NoError(t, err)
	require.NoError(t, tool.Run())
	var old atomic.Int32
	m := w.plain(kqbatch.KafkaConfig{Brokers: w.Addrs}, func(_ context.Context, msgs batch) error {
		old.Add(int32(len(slices.DeleteFunc(msgs, func(m kafka.Message) bool { return m.Partition == 0 }))))
		return nil
	})
	m.owns(2)
	w.caughtUp()
	assert.Zero(t, old.Load())
}

// Only Kafka shows the fault: kfake rebalances for any successor whose subscription differs.
func TestAStaticMemberThatDiesInADrainLeavesNoPartitionWithoutAnOwner(t *testing.T) {
	w := newWorld(t, 2)
	w.cfg.Rebalance, w.cfg.InstanceID, w.cfg.SessionTimeout = kqbatch.Cooperative, "a", 5*time.Minute
	w.produce(0, 10)
	w.produce(1, 10)
	hold, _ := holding(0)
	a := w.start(hold)
	w.until("both run", func() bool { return a.Stats().Workers[0].Running == 2 })
	w.cfg.InstanceID = "b"
	w.start(succeed)
	w.logged("draining partitions that move")
	a.crash()
	w.cfg.InstanceID = "a"
	w.start(succeed)
	w.caughtUp()
}

// The simulation's taps do for kfake what this shows of Kafka.
func TestACommitThatLandsAfterAHandOverIsRefused(t *testing.T) {
	rig.NeedReal(t)
	inProtocols(t, 2, func(_ *testing.T, w *world) {
		a := w.start(succeed, kqbatch.WithFlushInterval(time.Hour))
		a.owns(2)
		var delayed atomic.Bool
		land := make(chan struct{})
		a.Inject(func(key kmsg.Key) tap.Fault {
			if key == kmsg.OffsetCommit && !delayed.Swap(true) {
				return tap.Fault{Hold: land}
			}
			return tap.Fault{}
		})
		w.produce(0, 5)
		w.produce(1, 5)
		w.until("a commit of both partitions is held", delayed.Load)
		w.commitReaches(5)
		b := w.start(succeed)
		b.owns(1)
		moved := b.partitions()[0]
		w.produce(moved, 10)
		stored := func() bool { return w.Committed(w.cfg.Group, w.cfg.Topic)[int32(moved)] == 15 }
		w.until("the new owner has committed", stored)
		close(land)
		w.holds("its commit stays", time.Second, stored)
	})
}
