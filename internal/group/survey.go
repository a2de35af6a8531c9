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
func (m *Member) survey(ctx context.Context, layout cluster.Layout, patience time.Duration) error {
	select {
	case m.history.surveying <- struct{}{}:
		defer func() { <-m.history.surveying }()
	case <-ctx.Done():
		return ctx.Err()
	}
	partitions := slices.DeleteFunc(layout.Partitions(), func(p record.Partition) bool { return !m.history.awaitsSurvey(p.Topic) })
	if len(partitions) == 0 {
		return nil
	}
	m.firstEnds(ctx, partitions) // as early as can be; origins asks again for those that fail
	if err := m.awaitOthers(ctx, partitions, patience); err != nil {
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
		case slices.ContainsFunc(all, hasCommit), begun && m.client.Discovers(topic):
			m.history.decide(topic, nil)
		case !slices.ContainsFunc(all, failed):
			m.history.decide(topic, all)
		}
	}
	return nil
}

// awaitOthers returns once every partition has a commit, or the group's members have had time for that.
func (m *Member) awaitOthers(ctx context.Context, partitions []record.Partition, patience time.Duration) error {
	began := time.Now()
	for stableSince := began; time.Since(began) < patience && time.Since(stableSince) < noticeTime; {
		committed, _, err := m.fetchOffsets(ctx, partitions)
		if err != nil || len(committed) == len(partitions) {
			return err
		}
		switch m.groupState(ctx) {
		case "", "Empty", "Dead":
			return nil
		case "Stable":
		default:
			stableSince = time.Now()
		}
		if !cluster.Sleep(ctx, surveyPoll) {
			return ctx.Err()
		}
	}
	return nil
}

// groupState returns Kafka's word for the group's state, or "" if it does not say.
func (m *Member) groupState(ctx context.Context) string {
	groups := []string{m.cfg.Group}
	newer, err := ask(ctx, m, m.commits, cluster.Call{Request: &kmsg.ConsumerGroupDescribeRequest{Groups: groups}}, noCode[*kmsg.ConsumerGroupDescribeResponse])
	if err == nil && len(newer.Groups) == 1 && newer.Groups[0].ErrorCode == 0 {
		return newer.Groups[0].State
	}
	classic, err := ask(ctx, m, m.commits, cluster.Call{Request: &kmsg.DescribeGroupsRequest{Groups: groups}}, noCode[*kmsg.DescribeGroupsResponse])
	if err == nil && len(classic.Groups) == 1 && classic.Groups[0].ErrorCode == 0 {
		return classic.Groups[0].State
	}
	return ""
}

func noCode[T kmsg.Response](T) int16 { return 0 }
