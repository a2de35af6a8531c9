package group

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
)

// The assignors that a member offers by name.
var (
	cooperative = kgo.CooperativeStickyBalancer()
	eager       = []kgo.GroupBalancer{kgo.RangeBalancer(), kgo.RoundRobinBalancer()}
)

// sortKey orders static members by their instance, which outlasts a member id.
func sortKey(member kmsg.JoinGroupResponseMember) string {
	return cmp.Or(text(member.InstanceID), member.MemberID)
}

// assign does the leader's job.
func (m *Member) assign(ctx context.Context, joined *kmsg.JoinGroupResponse) ([]kmsg.SyncGroupRequestGroupAssignment, error) {
	members := slices.SortedFunc(slices.Values(joined.Members), func(a, b kmsg.JoinGroupResponseMember) int { return cmp.Compare(sortKey(a), sortKey(b)) })
	protocol := text(joined.Protocol)
	if protocol == cooperative.ProtocolName() {
		return m.balance(ctx, cooperative, members)
	}
	chosen := slices.IndexFunc(eager, func(b kgo.GroupBalancer) bool { return b.ProtocolName() == protocol })
	if chosen < 0 {
		return nil, fmt.Errorf("the coordinator chose the protocol %q, which this member did not offer", protocol)
	}
	return m.assignEagerly(ctx, eager[chosen], members)
}

// assignEagerly uses the assignor that the group agreed on only if some member is
// another client's, which may rely on it. Among our own it spreads the partitions of
// all topics evenly, and moves few.
func (m *Member) assignEagerly(ctx context.Context, agreed kgo.GroupBalancer, members []kmsg.JoinGroupResponseMember) ([]kmsg.SyncGroupRequestGroupAssignment, error) {
	var (
		balancer      = kgo.StickyBalancer()
		subscriptions = map[string]subscription{}
		stillWorking  bool
	)
	for _, member := range members {
		s, err := decodeSubscription(member.ProtocolMetadata)
		if err != nil {
			m.log.Warn("a member's subscription is unreadable; it gets no partitions", "member", member.MemberID, "error", err)
			s = subscription{}
		}
		subscriptions[member.MemberID] = s
		stillWorking = stillWorking || s.hasPartitions
		if !s.ours {
			balancer = agreed
		}
	}
	for i, member := range members {
		s := subscriptions[member.MemberID]
		if s.previous == nil {
			s.previous = m.plan[sortKey(member)]
		}
		members[i].ProtocolMetadata = balancer.JoinGroupMetadata(s.topics, cluster.ByTopic(s.previous), s.generation)
	}
	assignments, err := m.balance(ctx, balancer, members)
	if err != nil {
		return nil, err
	}
	shares := map[string][]record.Partition{}
	for _, a := range assignments {
		if !stillWorking { // or a cooperative member is still at work, and starts another round once it has drained
			share, _ := decodeAssignment(a.MemberAssignment)
			shares[a.MemberID] = share.partitions
		}
	}
	assignments = nil
	m.plan = map[string][]record.Partition{}
	for _, member := range members {
		share := assignment{partitions: shares[member.MemberID], withheld: stillWorking && subscriptions[member.MemberID].ours}
		m.plan[sortKey(member)] = share.partitions
		assignments = append(assignments, kmsg.SyncGroupRequestGroupAssignment{MemberID: member.MemberID, MemberAssignment: share.encode()})
	}
	return assignments, nil
}

func (m *Member) balance(ctx context.Context, balancer kgo.GroupBalancer, members []kmsg.JoinGroupResponseMember) ([]kmsg.SyncGroupRequestGroupAssignment, error) {
	planner, topics, err := balancer.MemberBalancer(members)
	if err != nil {
		return nil, err
	}
	metadata, err := m.client.Describe(ctx, slices.Sorted(maps.Keys(topics)))
	if err != nil {
		return nil, err
	}
	counts := map[string]int32{}
	for name, topic := range metadata {
		count := len(topic.Leaders)
		if known := m.client.Known()[name]; !topic.Replaces(known.ID) { // this broker may be behind
			count = max(count, len(known.Leaders))
		}
		if count > 0 {
			counts[name] = int32(count)
		}
	}
	plan, err := planner.(kgo.GroupMemberBalancerOrError).BalanceOrError(counts)
	if err != nil {
		return nil, err
	}
	return plan.IntoSyncAssignment(), nil
}
