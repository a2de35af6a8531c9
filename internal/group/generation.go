package group

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/fetch"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// topicPeriod is how often a member looks for new topics and partitions.
const topicPeriod = 2 * time.Second

var errClosed = errors.New("the generation is closed")

// A generation implements source.Generation. It carries its own identity, so a
// request that it makes late is fenced by the broker.
type generation struct {
	m          *Member
	memberID   string
	assignment source.Assignment
	fetcher    *fetch.Fetcher
	late       chan []source.Start

	live    context.Context // ends, with the cause, when the generation is lost or closed
	lose    context.CancelCauseFunc
	revoked context.Context
	revoke  context.CancelCauseFunc
	running sync.WaitGroup
}

// begin starts the heartbeat, settles the start positions and starts to fetch.
func (m *Member) begin(ctx context.Context, number int32, partitions []record.Partition, notes map[string]note, layout cluster.Layout) (*generation, error) {
	g := &generation{m: m, memberID: m.id, assignment: source.Assignment{Generation: number}, late: make(chan []source.Start)}
	g.live, g.lose = context.WithCancelCause(context.Background())
	g.revoked, g.revoke = context.WithCancelCause(context.Background())
	g.running.Add(2)
	go g.heartbeat()
	go g.watchTopics(notes)

	if err := g.start(ctx, partitions, notes, layout); err != nil {
		g.Close()
		return nil, err
	}
	g.fetcher = fetch.Start(g.live, m.cfg.Fetch, m.client, m.fetches, m.log, len(partitions))
	m.setFetcher(g.fetcher)
	return g, nil
}

func (g *generation) Assignment() source.Assignment  { return g.assignment }
func (g *generation) Blocks() <-chan *record.Block   { return g.fetcher.Blocks() }
func (g *generation) Revoked() <-chan struct{}       { return g.revoked.Done() }
func (g *generation) Lost() <-chan struct{}          { return g.live.Done() }
func (g *generation) Late() <-chan []source.Start    { return g.late }
func (g *generation) Demand(demands []source.Demand) { g.fetcher.Demand(demands) }

func (g *generation) Close() {
	g.lose(errClosed)
	g.running.Wait()
	g.m.setUnstarted(nil)
	if g.fetcher != nil {
		g.fetcher.Wait()
		g.m.setFetcher(nil)
	}
	if g.m.nudge = 0; !errors.Is(context.Cause(g.revoked), kafka.RebalanceInProgress) {
		g.m.nudge = g.assignment.Generation
	}
	if cause := context.Cause(g.live); !errors.Is(cause, errClosed) {
		g.m.log.Warn("lost membership of the group; uncommitted messages will be delivered again", "generation", g.assignment.Generation, "error", cause)
	}
}

// react applies what an answer of the coordinator says about the membership.
func (g *generation) react(err error) {
	switch {
	case errors.Is(err, kafka.RebalanceInProgress):
		g.revoke(err)
	case errors.Is(err, kafka.IllegalGeneration), errors.Is(err, kafka.UnknownMemberId), errors.Is(err, kafka.FencedInstanceID):
		g.lose(err)
	}
}

// heartbeat goes on through a rebalance, so that the member can drain. The
// session is counted from when the last answered heartbeat was sent, so it ends
// here no later than at the broker.
func (g *generation) heartbeat() {
	defer g.running.Done()
	var (
		cfg      = g.m.cfg
		interval = min(time.Second, cfg.SessionTimeout/6)
		request  = kmsg.HeartbeatRequest{Group: cfg.Group, Generation: g.assignment.Generation, MemberID: g.memberID, InstanceID: g.m.instance()}
		expiry   = time.AfterFunc(cfg.SessionTimeout, func() {
			g.lose(fmt.Errorf("no heartbeat was answered within the SessionTimeout of %v", cfg.SessionTimeout))
		})
		backoff cluster.Backoff
	)
	defer expiry.Stop()
	defer g.m.observe(&g.m.status.Heartbeat, time.Time{}, nil)
	for pause := interval; cluster.Sleep(g.live, pause); {
		sent := time.Now()
		_, err := ask(g.live, g.m, g.m.membership, cluster.Call{Request: new(request)}, func(r *kmsg.HeartbeatResponse) int16 { return r.ErrorCode })
		g.react(err)
		switch {
		case err == nil || errors.Is(err, kafka.RebalanceInProgress):
			expiry.Reset(cfg.SessionTimeout - time.Since(sent))
			pause, backoff, err = interval, cluster.Backoff{}, nil
		case g.live.Err() == nil:
			g.m.log.Retrying("heartbeat failed", err)
			pause = min(interval, backoff.Next())
		}
		g.m.observe(&g.m.status.Heartbeat, sent, err)
	}
}

// watchTopics starts a rebalance when a topic's partitions are no longer the
// ones that were assigned.
func (g *generation) watchTopics(notes map[string]note) {
	defer g.running.Done()
	for cluster.Sleep(g.live, topicPeriod) {
		layout, _ := g.m.lookAtTopics(g.live, topicPeriod/2) // the heartbeat reports a cluster that is out of reach
		for name, topic := range layout {
			if count := int32(len(topic.Leaders)); count != notes[name].partitions && (topic.Err == nil || topic.Missing()) {
				g.m.log.Info("a topic's partitions have changed; rebalancing", "topic", name, "partitions", count)
				g.revoke(nil)
				return
			}
		}
	}
}
