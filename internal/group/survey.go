package group

import (
	"context"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
)

const (
	// noticeTime is what a running member needs to notice a new topic and commit its start.
	noticeTime = topicPeriod + 3*time.Second
	surveyPoll = 200 * time.Millisecond
)

// survey finds which topics are new to the group: one that was named and has no commit, and one of
// a pattern if the group has no commit anywhere. It must come before the consumer's own first
// commits, so one member does it while the others wait to join.
//
// If the group has other members, they get up to patience to commit first. They may know that
// a topic was created a moment ago, or be half way through the start positions of a new group.
// If they might yet have, no topic is taken for new.
func (m *Member) survey(ctx context.Context, metadata cluster.Metadata, patience time.Duration) error {
	select {
	case m.history.surveying <- struct{}{}:
		defer func() { <-m.history.surveying }()
	case <-ctx.Done():
		return ctx.Err()
	}
	partitions := slices.DeleteFunc(metadata.Partitions(), func(p record.Partition) bool { return !m.history.awaitsSurvey(p.Topic) })
	if len(partitions) == 0 {
		return nil
	}
	m.firstEnds(ctx, partitions) // as early as can be; origins asks again for those that fail
	doubt, err := m.awaitOthers(ctx, partitions, patience)
	if err != nil {
		return err
	}

	committed, failures, err := m.fetchOffsets(ctx, partitions)
	if err != nil {
		return err
	}
	begun := false
	if slices.ContainsFunc(partitions, func(p record.Partition) bool { return m.client.Discovers(p.Topic) }) {
		begun, err = m.hasAnyCommit(ctx)
	}
	if err != nil {
		return err
	}
	byTopic := map[string][]record.Partition{}
	for _, p := range partitions {
		byTopic[p.Topic] = append(byTopic[p.Topic], p)
	}
	hasCommit := func(p record.Partition) bool {
		_, has := committed[p]
		return has
	}
	failed := func(p record.Partition) bool { return failures[p] != nil }
	for topic, all := range byTopic {
		switch {
		case doubt, slices.ContainsFunc(all, hasCommit), begun && m.client.Discovers(topic):
			m.history.decide(topic, nil)
		case !slices.ContainsFunc(all, failed):
			m.history.decide(topic, all)
		}
	}
	return nil
}

// awaitOthers returns once every partition has a commit, or the group's members have had time for
// that. The time does not run while they rebalance, or while one of them subscribes to a topic that
// has no commit at all: it may be draining. doubt says that patience has ended first.
func (m *Member) awaitOthers(ctx context.Context, partitions []record.Partition, patience time.Duration) (doubt bool, _ error) {
	if patience == 0 {
		return false, nil
	}
	began := time.Now()
	for idleSince := began; time.Since(idleSince) < noticeTime; {
		committed, _, err := m.fetchOffsets(ctx, partitions)
		if err != nil || len(committed) == len(partitions) {
			return false, err
		}
		unbegun := cluster.ByTopic(partitions)
		for p := range committed {
			delete(unbegun, p.Topic)
		}
		state, subscribed := m.describeGroup(ctx)
		switch {
		case state == "", state == "Empty", state == "Dead":
			return false, nil
		case time.Since(began) >= patience:
			return true, nil
		case state != "Stable", slices.ContainsFunc(subscribed, func(topic string) bool { return unbegun[topic] != nil }):
			idleSince = time.Now()
		}
		if !cluster.Sleep(ctx, surveyPoll) {
			return false, ctx.Err()
		}
	}
	return false, nil
}

// describeGroup returns Kafka's word for the group's state, or "" if it does not say, and the
// topics that its members subscribe to.
func (m *Member) describeGroup(ctx context.Context) (state string, subscribed []string) {
	groups := []string{m.cfg.Group}
	newer, err := askCoordinator(ctx, m, m.commits, cluster.Call{Request: &kmsg.ConsumerGroupDescribeRequest{Groups: groups}}, noCode[*kmsg.ConsumerGroupDescribeResponse])
	if err == nil && len(newer.Groups) == 1 && newer.Groups[0].ErrorCode == 0 {
		for _, member := range newer.Groups[0].Members {
			subscribed = append(subscribed, member.SubscribedTopics...)
		}
		return newer.Groups[0].State, subscribed
	}
	classic, err := askCoordinator(ctx, m, m.commits, cluster.Call{Request: &kmsg.DescribeGroupsRequest{Groups: groups}}, noCode[*kmsg.DescribeGroupsResponse])
	if err == nil && len(classic.Groups) == 1 && classic.Groups[0].ErrorCode == 0 {
		for _, member := range classic.Groups[0].Members {
			s, _ := decodeSubscription(member.ProtocolMetadata) // one that is unreadable has none
			subscribed = append(subscribed, s.topics...)
		}
		return classic.Groups[0].State, subscribed
	}
	return "", nil
}

func noCode[T kmsg.Response](T) int16 { return 0 }
