package group

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

var balancers = []kafka.GroupBalancer{kafka.RangeGroupBalancer{}, kafka.RoundRobinGroupBalancer{}}

// assign does the leader's job.
func (m *Member) assign(ctx context.Context, joined *kmsg.JoinGroupResponse) ([]kmsg.SyncGroupRequestGroupAssignment, error) {
	chosen := slices.IndexFunc(balancers, func(b kafka.GroupBalancer) bool { return b.ProtocolName() == text(joined.Protocol) })
	if chosen < 0 {
		return nil, fmt.Errorf("the coordinator chose the protocol %q, which this member did not offer", text(joined.Protocol))
	}
	var (
		members []kafka.GroupMember
		topics  = slices.Clone(m.cfg.Topics)
		ours    = map[string][]string{} // the topics of the members that read notes
		noted   []string
	)
	for _, member := range joined.Members {
		s, err := decodeSubscription(member.ProtocolMetadata)
		if err != nil {
			m.log.Warn("a member's subscription is unreadable; it gets no partitions", "member", member.MemberID, "error", err)
			s = subscription{}
		}
		members = append(members, kafka.GroupMember{ID: sortKey(member), Topics: s.topics})
		if topics = append(topics, s.topics...); s.ours {
			ours[member.MemberID], noted = s.topics, append(noted, s.topics...)
		}
	}
	slices.Sort(topics)
	layout, err := m.client.Describe(ctx, slices.Compact(topics))
	if err != nil {
		return nil, err
	}
	var (
		all []kafka.Partition
		own []record.Partition
	)
	for name, topic := range layout {
		for id := range topic.Leaders {
			all = append(all, kafka.Partition{Topic: name, ID: id})
			if slices.Contains(noted, name) {
				own = append(own, record.Partition{Topic: name, ID: int32(id)})
			}
		}
	}
	committed, unknown, err := m.fetchOffsets(ctx, own)
	if err != nil {
		return nil, err
	}
	for p := range unknown { // it may have one, and that errs towards reading more
		committed[p] = source.Position{}
	}
	notes := m.history.notes(noted, layout, committed)

	shares := balancers[chosen].AssignGroups(members, all)
	assignments := make([]kmsg.SyncGroupRequestGroupAssignment, len(joined.Members))
	for i, member := range joined.Members {
		theirs := map[string]note{}
		for _, topic := range ours[member.MemberID] {
			theirs[topic] = notes[topic]
		}
		assignments[i] = kmsg.SyncGroupRequestGroupAssignment{MemberID: member.MemberID, MemberAssignment: encodeAssignment(shares[sortKey(member)], theirs)}
	}
	return assignments, nil
}

// sortKey orders static members by their instance, which outlasts a member id.
func sortKey(member kmsg.JoinGroupResponseMember) string {
	return cmp.Or(text(member.InstanceID), member.MemberID)
}
