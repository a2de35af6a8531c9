package group

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
)

// An Observer asks about a group as a whole, and never joins it. It is safe for concurrent use.
type Observer struct{ m *Member }

// NewObserver returns an observer of cfg.Group.
func NewObserver(cfg Config, client *cluster.Client) *Observer {
	return &Observer{NewMember(cfg, client, NewHistory(Origin{}), nil)}
}

// Reached reports whether the group's commits are known to have reached goals.
func (o *Observer) Reached(ctx context.Context, goals map[record.Partition]int64) bool {
	partitions := slices.Collect(maps.Keys(goals))
	commits, _, _ := o.m.fetchOffsets(ctx, partitions) // the members report the same faults
	ends, _ := o.m.client.ListOffsets(ctx, partitions, cluster.LogEnd, false)
	return !slices.ContainsFunc(partitions, func(p record.Partition) bool {
		commit, committed := commits[p]
		end, known := ends[p]
		if !known {
			return !o.m.client.Dropped(ctx, p.Topic)
		}
		// A log may have shrunk since. A commit beyond its end is yet to be reset.
		return !committed || commit.Offset < min(goals[p], end.At) || commit.Offset > end.At
	})
}

// A Peer is a member of the group, as the coordinator describes it.
type Peer struct{ MemberID, ClientID, Host string }

// shares returns the partitions of each member. While a classic group rebalances, it has given out none.
func (o *Observer) shares(ctx context.Context) (map[Peer][]record.Partition, error) {
	shares, err := o.m.serverSideShares(ctx)
	if errors.Is(err, kafka.GroupIdNotFound) || errors.Is(err, kafka.UnsupportedVersion) || errors.Is(err, cluster.ErrUnsupported) {
		shares, _, err = o.m.classicShares(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("describing the group: %w", err)
	}
	return shares, nil
}

// Owner returns the member that the group has given a partition to, if it is known to have done so.
func (o *Observer) Owner(ctx context.Context, p record.Partition) (Peer, bool) {
	shares, _ := o.shares(ctx)
	for member, share := range shares {
		if slices.Contains(share, p) {
			return member, true
		}
	}
	return Peer{}, false
}

// AssignedToOthers returns the partitions that the group has given to members whose ids are not in ours.
func (o *Observer) AssignedToOthers(ctx context.Context, ours []string) (map[record.Partition]bool, error) {
	shares, err := o.shares(ctx)
	if err != nil {
		return nil, err
	}
	taken := map[record.Partition]bool{}
	for member, share := range shares {
		if slices.Contains(ours, member.MemberID) {
			continue
		}
		for _, p := range share {
			taken[p] = true
		}
	}
	return taken, nil
}

// classicShares returns the partitions of each member, and whether a rebalance is under way.
func (m *Member) classicShares(ctx context.Context) (shares map[Peer][]record.Partition, rebalancing bool, err error) {
	call := cluster.Call{Request: &kmsg.DescribeGroupsRequest{Groups: []string{m.cfg.Group}}}
	shares = map[Peer][]record.Partition{}
	_, err = askCoordinator(ctx, m, m.commits, call, func(r *kmsg.DescribeGroupsResponse) (code int16) {
		for _, group := range r.Groups {
			code = group.ErrorCode
			rebalancing = group.State == "PreparingRebalance"
			for _, member := range group.Members {
				a, _ := decodeAssignment(member.MemberAssignment) // one that is unreadable has none
				shares[Peer{member.MemberID, member.ClientID, member.ClientHost}] = a.partitions
			}
		}
		return code
	})
	return shares, rebalancing, err
}

// serverSideShares returns the partitions that each member will have, once the others have released them.
func (m *Member) serverSideShares(ctx context.Context) (map[Peer][]record.Partition, error) {
	call := cluster.Call{Request: &kmsg.ConsumerGroupDescribeRequest{Groups: []string{m.cfg.Group}}}
	shares := map[Peer][]record.Partition{}
	names := map[record.TopicID]string{} // an assignment is of topic ids
	for name, topic := range m.client.Known() {
		names[topic.ID] = name
	}
	_, err := askCoordinator(ctx, m, m.commits, call, func(r *kmsg.ConsumerGroupDescribeResponse) (code int16) {
		for _, group := range r.Groups {
			code = cmp.Or(code, group.ErrorCode)
			if group.AssignmentEpoch < group.Epoch {
				continue // the targets are from before the last join
			}
			for _, member := range group.Members {
				peer := Peer{member.MemberID, member.ClientID, member.ClientHost}
				for _, topic := range member.TargetAssignment.TopicPartitions {
					for _, id := range topic.Partitions {
						shares[peer] = append(shares[peer], record.Partition{Topic: names[topic.TopicID], ID: id})
					}
				}
			}
		}
		return code
	})
	return shares, err
}
