package test

import (
	"bufio"
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
)

// A peer joins the world's group with another client, until ctx ends. It reports
// each message before it commits it.
type peer func(ctx context.Context, w *world)

func kafkaGoPeer(ctx context.Context, w *world) {
	reader := kafka.NewReader(kafka.ReaderConfig{
		Brokers: w.Addrs, GroupID: w.cfg.Group, Topic: w.cfg.Topic, MaxWait: 100 * time.Millisecond,
		HeartbeatInterval: 500 * time.Millisecond, JoinGroupBackoff: 200 * time.Millisecond,
	})
	defer reader.Close()
	for ctx.Err() == nil {
		if m, err := reader.FetchMessage(ctx); err == nil {
			w.settle(m)
			_ = reader.CommitMessages(ctx, m) // fails in a rebalance
		}
	}
}

func franzPeer(ctx context.Context, w *world) {
	balancers := kgo.Balancers(kgo.RoundRobinBalancer(), kgo.RangeBalancer())
	if w.cfg.Rebalance != kqbatch.Eager {
		balancers = kgo.Balancers(kgo.CooperativeStickyBalancer())
	}
	client := w.NewClient(kgo.ConsumerGroup(w.cfg.Group), kgo.ConsumeTopics(w.cfg.Topic), balancers,
		kgo.HeartbeatInterval(500*time.Millisecond), kgo.AutoCommitInterval(100*time.Millisecond))
	defer client.Close()
	for ctx.Err() == nil {
		for _, r := range client.PollFetches(ctx).Records() {
			w.settle(kafka.Message{Topic: r.Topic, Partition: int(r.Partition), Offset: r.Offset})
		}
	}
}

// Its output can trail its commits, so it makes none.
func javaPeer(ctx context.Context, w *world) {
	protocol := map[kqbatch.Rebalance][2]string{
		kqbatch.Eager:       {"heartbeat.interval.ms=500", "group.protocol=classic"},
		kqbatch.Cooperative: {"heartbeat.interval.ms=500", "partition.assignment.strategy=org.apache.kafka.clients.consumer.CooperativeStickyAssignor"},
		kqbatch.ServerSide:  {"max.poll.records=500", "group.protocol=consumer"},
	}[w.cfg.Rebalance]
	java, err := rig.Tool("consumer.ConsoleConsumer", "--bootstrap-server", w.Addrs[0], "--topic", w.cfg.Topic, "--group", w.cfg.Group, "--from-beginning",
		"--command-property", "enable.auto.commit=false", "--command-property", protocol[0], "--command-property", protocol[1],
		"--formatter-property", "print.partition=true", "--formatter-property", "print.offset=true")
	require.NoError(w.t, err)
	out, err := java.StdoutPipe()
	require.NoError(w.t, err)
	require.NoError(w.t, java.Start())
	context.AfterFunc(ctx, func() { _ = java.Process.Signal(syscall.SIGTERM) })
	for lines := bufio.NewScanner(out); lines.Scan(); {
		m := kafka.Message{Topic: w.cfg.Topic}
		if _, err := fmt.Sscanf(lines.Text(), "Partition:%d Offset:%d", &m.Partition, &m.Offset); err == nil {
			w.settle(m)
		}
	}
	_ = java.Wait() // reports the signal
}

// sharedBy waits until the group is stable, with one owner for each of 8
// partitions, and some for each member.
func (w *world) sharedBy(members int) {
	w.t.Helper()
	w.until(strconv.Itoa(members)+" members share the partitions", func() bool {
		if w.cfg.Rebalance == kqbatch.ServerSide {
			groups, _ := w.Admin.DescribeConsumerGroups(w.t.Context(), w.cfg.Group)
			group := groups[w.cfg.Group]
			return group.State == "Stable" && len(group.Members) == members &&
				!slices.ContainsFunc(group.Members, func(m kadm.ConsumerGroupMember) bool { return len(m.Assignment[w.cfg.Topic]) != 8/members })
		}
		groups, _ := w.Admin.DescribeGroups(w.t.Context(), w.cfg.Group)
		group := groups[w.cfg.Group]
		var owned []int32
		for _, m := range group.Members {
			assigned, ok := m.Assigned.AsConsumer()
			if !ok || len(assigned.Topics) == 0 {
				return false
			}
			owned = append(owned, assigned.Topics[0].Partitions...)
		}
		slices.Sort(owned)
		return group.State == "Stable" && len(group.Members) == members && slices.Equal(owned, []int32{0, 1, 2, 3, 4, 5, 6, 7})
	})
}

// The first member to join leads the group.
func TestAGroupSharedWithOtherClients(t *testing.T) {
	t.Parallel()
	for name, clients := range map[string][]string{"eager": {"kqbatch", "kafka-go", "franz-go"}, "cooperative": {"kqbatch", "franz-go"}, "server-side": {"kqbatch"}} {
		if rig.Real() {
			clients = append(clients, "java")
		}
		if len(clients) > 1 {
			testSharedGroup(t, name, clients)
		}
	}
}

func testSharedGroup(t *testing.T, protocol string, clients []string) {
	for first, leader := range clients {
		t.Run(protocol+", "+leader+" first", func(t *testing.T) {
			w := newWorld(t, 8)
			w.use(protocols[protocol])
			w.rules.Shared = true
			ctx, leave := context.WithCancel(t.Context())
			var peers sync.WaitGroup
			defer peers.Wait()
			defer leave()
			var ours *member
			order := slices.Concat(clients[first:], clients[:first])
			if leader == "java" { // it cannot parse a kafka-go Reader's subscription, and exits
				order = slices.DeleteFunc(order, func(name string) bool { return name == "kafka-go" })
			}
			for i, name := range order {
				if join := map[string]peer{"kafka-go": kafkaGoPeer, "franz-go": franzPeer, "java": javaPeer}[name]; join != nil {
					peers.Go(func() { join(ctx, w) })
				} else {
					ours = w.start(succeed)
				}
				if i == 0 {
					w.sharedBy(1)
				}
			}
			w.sharedBy(len(order))
			for p := range 8 {
				w.produce(p, 20)
			}
			w.settled(160)
			assert.Positive(t, ours.Stats().Totals.Rebalances)
			leave()
			ours.owns(8)
			for p := range 8 {
				w.produce(p, 1)
			}
			w.caughtUp()
			assert.Zero(t, w.logs.count("unreadable"))
		})
	}
}
