package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
)

type groupCommand struct {
	Name string `arg:"" help:"The consumer group."`
}

type groupReport struct {
	Group      string            `json:"group"`
	State      string            `json:"state"`
	Assignor   string            `json:"assignor"`
	Lag        int64             `json:"lag"`
	Pending    int64             `json:"pending"`
	Members    []memberReport    `json:"members"`
	Partitions []partitionReport `json:"partitions"`
}

type memberReport struct {
	ID         string  `json:"id"`
	InstanceID *string `json:"instance_id,omitempty"`
	ClientID   string  `json:"client_id"`
	Host       string  `json:"host"`

	assigned kadm.TopicsSet
}

// A partitionReport has -1 for a number that is not known.
type partitionReport struct {
	Topic     string    `json:"topic"`
	Partition int32     `json:"partition"`
	Member    string    `json:"member,omitempty"`
	Committed int64     `json:"committed"`
	LogEnd    int64     `json:"log_end"`
	Lag       int64     `json:"lag"`
	Pending   int64     `json:"pending"`
	Metadata  *metadata `json:"metadata,omitempty"`
	Error     string    `json:"error,omitempty"`
}

func (g *groupCommand) Run(ctx context.Context, c *connection, out *output) error {
	report := groupReport{Group: strings.TrimSpace(g.Name), Members: []memberReport{}, Partitions: []partitionReport{}}
	if err := report.describe(ctx, c.admin); err != nil {
		return failed("cannot describe the group", err)
	}
	commits, err := c.commits(ctx, report.Group)
	if err != nil {
		return err
	}
	if len(report.Members)+len(commits) == 0 {
		return notFound("the group %q has no member and no commit", report.Group)
	}
	if err := report.addPartitions(ctx, c.admin, commits); err != nil {
		return failed("cannot list the ends of the topics", err)
	}
	if out.json {
		err = out.printJSON(report)
	} else {
		err = report.print(out)
	}
	return cmp.Or(err, report.firstError())
}

// describe asks by KIP-848 first. That fails for a classic group, and on a broker before Kafka 4.0.
func (r *groupReport) describe(ctx context.Context, admin *kadm.Client) error {
	serverSide, _ := admin.DescribeConsumerGroups(ctx, r.Group)
	if group, ok := serverSide[r.Group]; ok && group.Err == nil {
		r.State = group.State
		r.Assignor = group.AssignorName
		for _, m := range group.Members {
			r.Members = append(r.Members, memberReport{m.MemberID, m.InstanceID, m.ClientID, strings.TrimPrefix(m.ClientHost, "/"), m.Assignment})
		}
		return nil
	}
	classic, err := admin.DescribeGroups(ctx, r.Group)
	group := classic[r.Group]
	if err := cmp.Or(err, group.Err); err != nil && !errors.Is(err, kerr.GroupIDNotFound) {
		return err
	}
	r.State = group.State
	r.Assignor = group.Protocol
	for _, m := range group.Members {
		var assigned kadm.TopicsSet
		if assignment, ok := m.Assigned.AsConsumer(); ok {
			for _, t := range assignment.Topics {
				assigned.Add(t.Topic, t.Partitions...)
			}
		}
		r.Members = append(r.Members, memberReport{m.MemberID, m.InstanceID, m.ClientID, strings.TrimPrefix(m.ClientHost, "/"), assigned})
	}
	return nil
}

// addPartitions lists every partition of each topic that is committed or assigned.
func (r *groupReport) addPartitions(ctx context.Context, admin *kadm.Client, commits kadm.OffsetResponses) error {
	all := commits.Partitions()
	for _, m := range r.Members {
		m.assigned.Each(func(topic string, partition int32) { all.Add(topic, partition) })
	}
	if len(all) == 0 {
		return nil
	}
	starts, startErr := admin.ListStartOffsets(ctx, all.Topics()...)
	ends, endErr := admin.ListEndOffsets(ctx, all.Topics()...)
	if err := cmp.Or(startErr, endErr); err != nil {
		return err
	}
	ends.Each(func(end kadm.ListedOffset) {
		if end.Partition >= 0 {
			all.Add(end.Topic, end.Partition)
		}
	})
	for _, topic := range slices.Sorted(maps.Keys(all)) {
		for _, partition := range slices.Sorted(maps.Keys(all[topic])) {
			p := partitionReport{Topic: topic, Partition: partition, Committed: -1, LogEnd: -1, Lag: -1, Pending: -1}
			if i := slices.IndexFunc(r.Members, func(m memberReport) bool { return m.assigned.Lookup(topic, partition) }); i >= 0 {
				p.Member = r.Members[i].ID
			}
			p.measure(commits, starts, ends)
			r.Lag += max(p.Lag, 0)
			r.Pending += max(p.Pending, 0)
			r.Partitions = append(r.Partitions, p)
		}
	}
	return nil
}

// resumeAt returns where a member would begin: at the log's start, unless the commit is inside the log.
func resumeAt(committed, start, end int64) int64 {
	if committed < start || committed > end {
		return start
	}
	return committed
}

func (p *partitionReport) measure(commits kadm.OffsetResponses, starts, ends kadm.ListedOffsets) {
	commit, committed := commits.Lookup(p.Topic, p.Partition)
	if committed && commit.Err == nil {
		p.Committed = commit.At
		p.Metadata = decodeMetadata(commit.Offset)
	}
	start, _ := starts.Lookup(p.Topic, p.Partition)
	end, listed := ends.Lookup(p.Topic, p.Partition)
	if !listed {
		end.Err = kerr.UnknownTopicOrPartition
	}
	if err := cmp.Or(commit.Err, start.Err, end.Err); err != nil {
		p.Error = err.Error()
		return
	}
	from := resumeAt(p.Committed, start.Offset, end.Offset)
	p.LogEnd = end.Offset
	p.Lag = max(end.Offset-from, 0)
	p.Pending = p.Lag - p.Metadata.finishedBetween(from, end.Offset)
}

// firstError keeps a script from trusting sums that leave a partition out.
func (r *groupReport) firstError() error {
	for _, p := range r.Partitions {
		if p.Error != "" {
			return fmt.Errorf("the lag of %s/%d is not known: %s", p.Topic, p.Partition, p.Error)
		}
	}
	return nil
}

func (r *groupReport) print(out *output) error {
	fmt.Fprintf(out.stdout, "%s is %s, with a lag of %d, of which %d is pending.\n\n", escape(r.Group), escape(r.State), r.Lag, r.Pending)
	var errs []error
	numbers := map[string]string{}
	if len(r.Members) > 0 {
		members := out.table("MEMBER HOST CLIENT ID")
		for i, m := range r.Members {
			numbers[m.ID] = number(i + 1)
			errs = append(errs, members.add(numbers[m.ID], m.Host, m.ClientID, m.ID))
		}
		errs = append(errs, members.flush())
		fmt.Fprintln(out.stdout)
	}
	partitions := out.table("TOPIC PARTITION MEMBER COMMITTED END LAG PENDING METADATA")
	for _, p := range r.Partitions {
		errs = append(errs, partitions.add(p.Topic, number(p.Partition), numbers[p.Member], number(p.Committed), number(p.LogEnd), number(p.Lag), number(p.Pending), p.Metadata.String()))
	}
	return cmp.Or(append(errs, partitions.flush())...)
}
