package group

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
)

// This file is Kafka's classic protocol, in which a round of JoinGroup and SyncGroup
// makes each generation. An eager member drains before a round. A cooperative one
// (KIP-429) goes on working through it, and starts another once it has released
// what the round took away.

const (
	// idGrace is how long a stop waits for the answer to a first JoinGroup.
	idGrace = 2 * time.Second
	// staticVersion is the first JoinGroup that has an instance id.
	staticVersion = 5
	// maxRenumbering is how many generations above its own a member tries.
	maxRenumbering = 32
)

var errTurnedEager = errors.New("an eager member has joined a group that another client or an earlier release leads, so the partitions already have other owners")

// joinClassic begins a session.
func (m *Member) joinClassic(ctx context.Context, metadata cluster.Metadata) (*session, error) {
	restarted := m.cfg.InstanceID != "" && m.id == ""
	g, err := m.round(ctx, metadata, nil, func(int32) {})
	if err != nil {
		return nil, err
	}
	if restarted && !m.inheritanceFits(ctx, g, metadata) {
		m.rejoinToken = g.generation
		return nil, kafka.RebalanceInProgress
	}
	// A round also drops a member that has not joined it in time.
	term := min(m.cfg.SessionTimeout, m.cfg.RebalanceTimeout-maxInterval)
	return m.begin(ctx, g, metadata, time.Now().Add(term), func(s *session) {
		if g.incremental {
			s.running.Go(s.cooperate)
		}
		s.heartbeat(term, maxInterval, nil, s.sendHeartbeat)
	})
}

func (s *session) sendHeartbeat(generation int32) error {
	m := s.m
	request := &kmsg.HeartbeatRequest{Group: m.cfg.Group, Generation: generation, MemberID: s.memberID, InstanceID: m.instance()}
	_, err := askCoordinator(s.live, m, m.membership, cluster.Call{Request: request}, func(r *kmsg.HeartbeatResponse) int16 { return r.ErrorCode })
	return err
}

// renumber answers a refusal of the member's generation, and reports whether the session goes on.
//
// A session ends here before a round could end without the member, so its partitions have no other
// owner. The generation has only been renumbered: a group that the broker converts back from KIP-848
// takes its group epoch as its generation. No answer gives that number, but a heartbeat can try it.
// With it, the member can commit what it has running before it joins again.
func (s *session) renumber(refused int32, cause error) bool {
	g, _ := s.currentGrant()
	if g.incremental && s.m.cfg.InstanceID == "" { // it joins again with no drain, and learns the number so
		signal(s.tellCoordinator)
		return true
	}
	for generation := refused + 1; generation <= refused+maxRenumbering; generation++ {
		err := s.sendHeartbeat(generation)
		switch {
		case errors.Is(err, kafka.IllegalGeneration):
			continue
		case expelled(err):
			s.lose(err)
			return false
		case err != nil && !errors.Is(err, kafka.RebalanceInProgress):
			return false // the next heartbeat tries again
		}
		s.mu.Lock()
		s.grant.generation = max(s.grant.generation, generation)
		s.mu.Unlock()
		if g.incremental {
			signal(s.tellCoordinator)
		} else {
			s.revoke(cause)
		}
		return true
	}
	s.lose(cause)
	return false
}

// inheritanceFits reports whether a static member can go on with its predecessor's partitions,
// which it is given whatever it subscribes to. They may be for other topics. Or the predecessor
// ended in a drain, and nobody starts the round that would give its partitions to another.
func (m *Member) inheritanceFits(ctx context.Context, g grant, metadata cluster.Metadata) bool {
	mine := map[string]bool{}
	for p := range g.partitions {
		if _, subscribed := metadata[p.Topic]; !subscribed {
			return false
		}
		mine[p.Topic] = true
	}
	shares, rebalancing, err := m.classicShares(ctx)
	if err != nil {
		return false
	}
	if rebalancing { // which shows no shares, and is about to make new ones
		return true
	}
	unassigned := len(metadata.Partitions())
	for _, share := range shares {
		for _, p := range share {
			if _, subscribed := metadata[p.Topic]; !subscribed {
				continue
			}
			unassigned--
			if !mine[p.Topic] && len(share) > len(g.partitions)+1 { // it is owed a part of a topic that it has added
				return false
			}
		}
	}
	return unassigned <= 0
}

// cooperate takes part in each round, with the partitions that the member still holds.
func (s *session) cooperate() {
	m := s.m
	for backoff := (cluster.Backoff{}); ; {
		select {
		case <-s.tellCoordinator:
		case <-s.live.Done():
			return
		}
		s.mu.Lock()
		s.rounds |= 1
		s.mu.Unlock()
		metadata, err := m.lookAtTopics(s.live, 100*time.Millisecond)
		var g grant
		if err == nil {
			g, err = m.round(s.live, metadata, slices.Collect(maps.Keys(s.ownedPartitions())), func(generation int32) {
				s.mu.Lock()
				defer s.mu.Unlock()
				s.grant.generation = generation
			})
		}
		switch {
		case errors.Is(err, kafka.UnknownMemberId), errors.Is(err, kafka.FencedInstanceID):
			s.lose(err)
		case err != nil:
			m.recordJoin(s.live, err)
			cluster.Sleep(s.live, backoff.Next())
			signal(s.tellCoordinator)
		case !g.incremental && !g.withheld:
			s.lose(errTurnedEager)
		case !g.incremental: // our leader has given out nothing, so that we can drain
			s.applyGrant(g)
			s.revoke(nil)
			return
		default:
			m.recordJoin(s.live, nil)
			s.applyGrant(g)
			backoff = cluster.Backoff{}
		}
	}
}

// round joins and syncs. joined is told the generation in between.
func (m *Member) round(ctx context.Context, metadata cluster.Metadata, owned []record.Partition, joined func(generation int32)) (grant, error) {
	response, err := m.sendJoin(ctx, metadata.Names(), owned)
	if errors.Is(err, kafka.MemberIDRequired) && ctx.Err() == nil {
		response, err = m.sendJoin(ctx, metadata.Names(), owned)
	}
	if err != nil {
		return grant{}, err
	}
	if m.cfg.InstanceID != "" && response.Version < staticVersion {
		m.takenForDynamic = true
		return grant{}, fmt.Errorf("InstanceID needs Kafka 2.3 or later: %w", cluster.ErrUnsupported)
	}
	m.generation = response.Generation
	joined(m.generation)
	request := &kmsg.SyncGroupRequest{Group: m.cfg.Group, Generation: m.generation, MemberID: m.id, InstanceID: m.instance()}
	if response.LeaderID == m.id {
		request.GroupAssignment, err = m.assign(ctx, response)
		if err != nil {
			return grant{}, fmt.Errorf("assigning partitions: %w", err)
		}
	}
	synced, err := awaitCoordinator(ctx, m, func() kmsg.Request { return new(*request) }, func(r *kmsg.SyncGroupResponse) int16 { return r.ErrorCode })
	if err != nil {
		return grant{}, err
	}
	a, err := decodeAssignment(synced.MemberAssignment)
	if err != nil {
		return grant{}, err
	}
	g := grant{
		generation: m.generation, incremental: text(response.Protocol) == cooperative.ProtocolName(),
		partitions: map[record.Partition]record.TopicID{}, counts: map[string]int32{}, withheld: a.withheld,
	}
	m.previous = a.partitions
	for _, p := range a.partitions {
		g.partitions[p] = record.TopicID{}
	}
	for name, topic := range metadata {
		g.counts[name] = int32(len(topic.Leaders))
	}
	return g, nil
}

// sendJoin offers the eager assignors under either protocol, so that a group can be
// rolled from one to the other.
func (m *Member) sendJoin(ctx context.Context, topics []string, owned []record.Partition) (*kmsg.JoinGroupResponse, error) {
	request := &kmsg.JoinGroupRequest{
		Group: m.cfg.Group, MemberID: m.id, InstanceID: m.instance(), ProtocolType: "consumer",
		SessionTimeoutMillis: int32(m.cfg.SessionTimeout.Milliseconds()), RebalanceTimeoutMillis: int32(m.cfg.RebalanceTimeout.Milliseconds()),
	}
	if m.cfg.Protocol == Cooperative {
		slices.SortFunc(owned, record.Partition.Compare)
		request.Protocols = []kmsg.JoinGroupRequestProtocol{{
			Name: cooperative.ProtocolName(), Metadata: cooperative.JoinGroupMetadata(topics, cluster.ByTopic(owned), m.generation),
		}}
	}
	mine := subscription{topics: topics, rejoinToken: m.rejoinToken, hasPartitions: len(owned) > 0}
	if m.cfg.InstanceID == "" { // a static member's successor would differ, and some brokers rebalance for that
		mine.generation = m.generation
		mine.previous = m.previous
	}
	for _, balancer := range eager {
		request.Protocols = append(request.Protocols, kmsg.JoinGroupRequestProtocol{Name: balancer.ProtocolName(), Metadata: mine.encode()})
	}
	if m.id == "" && m.cfg.InstanceID == "" {
		// The group waits for a member from the moment that it gives out an id, and
		// only this answer has the id with which to leave.
		patient, cancel := context.WithCancel(context.WithoutCancel(ctx))
		defer cancel()
		defer context.AfterFunc(ctx, func() { cluster.Sleep(patient, idGrace); cancel() })()
		ctx = patient
	}
	joined, err := awaitCoordinator(ctx, m, func() kmsg.Request { return new(*request) }, func(r *kmsg.JoinGroupResponse) int16 { return r.ErrorCode })
	if err == nil || errors.Is(err, kafka.MemberIDRequired) {
		m.id = joined.MemberID
	}
	return joined, err
}

// leaveClassic does nothing for a static member, which keeps its partitions for its successor.
func (m *Member) leaveClassic(ctx context.Context) error {
	if m.cfg.InstanceID != "" && !m.takenForDynamic {
		return nil
	}
	request := &kmsg.LeaveGroupRequest{Group: m.cfg.Group, MemberID: m.id, Members: []kmsg.LeaveGroupRequestMember{{MemberID: m.id}}}
	_, err := askCoordinator(ctx, m, m.membership, cluster.Call{Request: request}, func(r *kmsg.LeaveGroupResponse) int16 { return r.ErrorCode })
	return err
}
