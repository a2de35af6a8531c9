package group

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/fetch"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

const (
	// topicPeriod is how often a member looks for new topics and partitions.
	topicPeriod       = 2 * time.Second
	coordinatorPeriod = 5 * time.Second
	maxInterval       = time.Second // between heartbeats
)

var errClosed = errors.New("the session is closed")

// A session implements source.Session.
//
// Under the incremental protocols a broker takes a member's commit for a partition
// that it has lost, and says late that it has. So the fence is our own: a partition is
// committed only while it is owned, the group is told that it is until it is released,
// and the session ends here before it can end at the coordinator.
type session struct {
	m        *Member
	memberID string
	first    source.Change
	changes  chan source.Change
	fetcher  *fetch.Fetcher

	live    context.Context // ends, with the cause, when the session is lost or closed
	lose    context.CancelCauseFunc
	revoked context.Context
	revoke  context.CancelCauseFunc
	running sync.WaitGroup

	regranted       chan struct{} // wakes reconcile
	tellCoordinator chan struct{} // wakes the protocol: the coordinator should hear from us
	expiry          *time.Timer

	mu      sync.Mutex
	grant   grant
	regrant chan struct{} // closed when grant is replaced
	rounds  int           // odd while a cooperative member is rejoining
	owned   map[record.Partition]ownership
	expires time.Time
}

// A grant is what the coordinator last said.
type grant struct {
	generation  int32 // or member epoch
	incremental bool  // partitions come and go within the session
	// partitions has the id of each one's topic, if the protocol gives it.
	partitions map[record.Partition]record.TopicID
	counts     map[string]int32 // of the topics' partitions when the member joined; nil if the broker watches them
	withheld   bool             // an eager leader waits for the drains of cooperative members
	owedBy     time.Time        // if set, the broker fences the member then, unless it has released what is not granted
}

// begin resolves the start positions of a first grant, and starts to fetch. protocol
// keeps the membership until the session ends.
func (m *Member) begin(ctx context.Context, first grant, metadata cluster.Metadata, expires time.Time, protocol func(*session)) (*session, error) {
	s := &session{
		m: m, memberID: m.id, changes: make(chan source.Change), owned: map[record.Partition]ownership{},
		regranted: make(chan struct{}, 1), tellCoordinator: make(chan struct{}, 1), regrant: make(chan struct{}), expires: expires,
	}
	s.live, s.lose = context.WithCancelCause(context.Background())
	s.revoked, s.revoke = context.WithCancelCause(context.Background())
	s.expiry = time.AfterFunc(time.Until(expires), s.expire)
	s.applyGrant(first)
	s.fetcher = fetch.Start(s.live, m.cfg.Fetch, m.client, m.fetches, m.log)
	m.began(s)
	s.running.Go(func() { protocol(s) })
	s.running.Go(s.watchTopics)
	s.running.Go(s.watchCoordinator)
	if err := s.start(ctx, metadata); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *session) First() source.Change                   { return s.first }
func (s *session) Changes() <-chan source.Change          { return s.changes }
func (s *session) Blocks() <-chan *record.Block           { return s.fetcher.Blocks() }
func (s *session) Ends() <-chan []source.End              { return s.fetcher.Ends() }
func (s *session) Revoked() <-chan struct{}               { return s.revoked.Done() }
func (s *session) SetSpare(bytes int)                     { s.fetcher.SetSpare(bytes) }
func (s *session) SetCredit(credits []source.FetchCredit) { s.fetcher.SetCredit(credits) }

// Lost also looks at the clock: a process that was frozen can run before its timers do.
func (s *session) Lost() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Until(s.expires) <= 0 {
		s.expire()
	}
	return s.live.Done()
}

func (s *session) expire() {
	s.lose(errors.New("no heartbeat was answered within the SessionTimeout"))
}

func (s *session) extend(until time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if by := s.grant.owedBy; !by.IsZero() && by.Before(until) {
		until = by
	}
	s.expires = until
	s.expiry.Reset(time.Until(until))
}

func (s *session) Close() {
	s.lose(errClosed)
	s.running.Wait()
	s.expiry.Stop()
	s.fetcher.Wait()
	s.m.ended()
	s.m.rejoinToken = 0
	if !errors.Is(context.Cause(s.revoked), kafka.RebalanceInProgress) {
		s.m.rejoinToken = s.grant.generation
	}
	if cause := context.Cause(s.live); !errors.Is(cause, errClosed) {
		s.m.log.Warn("lost membership of the group; uncommitted messages will be delivered again", "generation", s.grant.generation, "error", cause)
	}
}

// currentGrant returns the grant, and the count of rounds.
func (s *session) currentGrant() (grant, int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.grant, s.rounds
}

// handleGroupError applies what an answer of the coordinator says about the membership. It
// reports whether the request, sent in generation and round, only crossed a change of those.
func (s *session) handleGroupError(err error, generation int32, round int) (crossed bool) {
	g, now := s.currentGrant()
	outdated := errors.Is(err, kafka.RebalanceInProgress) || errors.Is(err, kafka.IllegalGeneration)
	switch {
	case outdated && (now != round || round%2 == 1 || g.generation != generation):
		return true
	case errors.Is(err, kafka.RebalanceInProgress) && !g.incremental:
		s.revoke(err)
	case errors.Is(err, kafka.RebalanceInProgress), errors.Is(err, errStaleEpoch):
		signal(s.tellCoordinator)
		return true
	case outdated && s.m.cfg.Protocol != ServerSide:
		return s.renumber(generation, err)
	case outdated, expelled(err):
		s.lose(err)
	}
	return false
}

// expelled reports whether the coordinator no longer has the member in its group.
func expelled(err error) bool {
	for _, code := range []kafka.Error{kafka.UnknownMemberId, kafka.FencedInstanceID, kafka.GroupIdNotFound, errFencedEpoch} {
		if errors.Is(err, code) {
			return true
		}
	}
	return false
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// heartbeat goes on through a rebalance, so that the member can drain. The session's
// term is counted from when the last answered heartbeat was sent, so it ends here no
// later than at the broker.
func (s *session) heartbeat(term, interval time.Duration, early <-chan struct{}, beat func(generation int32) error) {
	var backoff cluster.Backoff
	interval = min(interval, maxInterval, term/6)
	for pause := interval; ; {
		select {
		case <-time.After(pause):
		case <-early:
		case <-s.live.Done():
			return
		}
		sent := time.Now()
		g, round := s.currentGrant()
		err := beat(g.generation)
		crossed := s.handleGroupError(err, g.generation, round)
		switch {
		case err == nil, errors.Is(err, kafka.RebalanceInProgress):
			s.extend(sent.Add(term))
		case !crossed && s.live.Err() == nil:
			s.m.log.Retrying("heartbeat failed", err)
			s.m.observe(&s.m.status.Heartbeat, sent, err)
			pause = min(interval, backoff.Next())
			continue
		}
		s.m.observe(&s.m.status.Heartbeat, sent, nil)
		pause = interval
		backoff = cluster.Backoff{}
	}
}

// watchCoordinator follows a change that the former coordinator does not know of: cut off
// from the controller, it goes on answering heartbeats.
func (s *session) watchCoordinator() {
	for cluster.Sleep(s.live, coordinatorPeriod) {
		_, _ = s.m.locateCoordinator(s.live) // the heartbeat reports a cluster that is out of reach
	}
}

// watchTopics starts a rebalance when a topic's partitions are no longer the
// ones that were shared out.
func (s *session) watchTopics() {
	for cluster.Sleep(s.live, topicPeriod) {
		metadata, err := s.m.lookAtTopics(s.live, topicPeriod/2)
		if err != nil { // the heartbeat reports a cluster that is out of reach
			continue
		}
		_, _, _ = s.m.fetchOffsets(s.live, s.m.history.freshPartitions()) // those that others have begun are fresh no more
		g, round := s.currentGrant()
		rebalancing := round%2 == 1 || s.revoked.Err() != nil
		if g.counts == nil || rebalancing {
			continue
		}
		for _, name := range slices.AppendSeq(metadata.Names(), maps.Keys(g.counts)) { // a pattern's topics come and go
			topic := metadata[name]
			count := int32(len(topic.Leaders))
			unreadable := topic.Err != nil && !topic.Missing()
			if count == g.counts[name] || unreadable {
				continue
			}
			s.m.log.Info("a topic's partitions have changed; rebalancing", "topic", name, "partitions", count)
			if g.incremental {
				signal(s.tellCoordinator)
			} else {
				s.revoke(nil)
			}
			break
		}
	}
}
