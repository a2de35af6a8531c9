package group

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
)

// This file is KIP-848, in which the broker assigns the partitions, and one kind of
// request joins, heartbeats, says what the member still holds, and leaves.

// The member epochs that are requests.
const (
	joinEpoch        = 0
	leaveEpoch       = -1
	staticLeaveEpoch = -2 // the partitions wait for the instance's successor
)

const (
	sessionSetting = "consumer.session.timeout.ms"
	// defaultBeats is how many heartbeat intervals a session has on a broker's default settings.
	defaultBeats = 9
)

var (
	errFencedEpoch = kafka.Error(kerr.FencedMemberEpoch.Code)
	errUnreleased  = kafka.Error(kerr.UnreleasedInstanceID.Code)
	errStaleEpoch  = kafka.Error(kerr.StaleMemberEpoch.Code)
)

func (m *Member) joinServerSide(ctx context.Context, metadata cluster.Metadata) (*session, error) {
	if m.id == "" {
		m.id = rand.Text()
	}
	term := m.serverTimeout(ctx)
	sent := time.Now()
	response, err := m.sendBeat(ctx, joinEpoch, nil)
	if errors.Is(err, kafka.UnsupportedVersion) || errors.Is(err, cluster.ErrUnsupported) {
		m.id = ""
		return nil, fmt.Errorf("the ServerSide protocol needs Kafka 4.0 or later, with the consumer protocol enabled; use Cooperative: %w", cluster.ErrUnsupported)
	}
	if m.cfg.InstanceID != "" && (errors.Is(err, errUnreleased) || errors.Is(err, errFencedEpoch)) {
		_ = m.leaveServerSide(ctx) // the instance may be held by our own former session; the broker refuses this if it is a twin's
	}
	if err != nil {
		return nil, err
	}
	if id := text(response.MemberID); id != "" {
		m.id = id
	}
	var assigned []kmsg.ConsumerGroupHeartbeatResponseAssignmentTopic
	names := map[record.TopicID]string{}
	read := func(ctx context.Context, r *kmsg.ConsumerGroupHeartbeatResponse) grant {
		if r.Assignment != nil {
			assigned = r.Assignment.Topics
		}
		return m.resolve(ctx, r.MemberEpoch, assigned, names)
	}
	interval := time.Duration(max(response.HeartbeatIntervalMillis, 10)) * time.Millisecond
	term = min(cmp.Or(term, defaultBeats*interval), m.cfg.SessionTimeout)
	return m.begin(ctx, read(ctx, response), metadata, sent.Add(term), func(s *session) {
		s.heartbeat(term, interval, s.tellCoordinator, func(epoch int32) error {
			now := time.Now()
			owned := s.ownedPartitions()
			response, err := m.sendBeat(s.live, epoch, owned)
			if err != nil {
				return err
			}
			g := read(s.live, response)
			for p, h := range owned {
				if g.partitions[p] != h.topicID {
					g.owedBy = sent.Add(m.cfg.RebalanceTimeout)
				}
			}
			if g.owedBy.IsZero() {
				sent = now // of the last heartbeat at which nothing was owed
			}
			s.applyGrant(g)
			return nil
		})
	})
}

// serverTimeout returns the broker's session timeout for the group, or 0 if the login may not see it.
func (m *Member) serverTimeout(ctx context.Context) (timeout time.Duration) {
	request := &kmsg.DescribeConfigsRequest{Resources: []kmsg.DescribeConfigsRequestResource{{
		ResourceType: kmsg.ConfigResourceTypeGroupConfig, ResourceName: m.cfg.Group, ConfigNames: []string{sessionSetting},
	}}}
	response, err := askCoordinator(ctx, m, m.membership, cluster.Call{Request: request}, noCode[*kmsg.DescribeConfigsResponse])
	if err != nil {
		return 0
	}
	for _, resource := range response.Resources {
		for _, config := range resource.Configs {
			if millis, _ := strconv.Atoi(text(config.Value)); config.Name == sessionSetting {
				timeout = time.Duration(millis) * time.Millisecond
			}
		}
	}
	return timeout
}

// resolve names the topics of an assignment. One that the metadata does not have yet
// is left for a later heartbeat.
func (m *Member) resolve(ctx context.Context, epoch int32, assigned []kmsg.ConsumerGroupHeartbeatResponseAssignmentTopic, names map[record.TopicID]string) grant {
	g := grant{generation: epoch, incremental: true, partitions: map[record.Partition]record.TopicID{}}
	for _, t := range assigned {
		if names[t.TopicID] == "" {
			metadata, _ := m.lookAtTopics(ctx, 100*time.Millisecond) // the next heartbeat asks again
			for name, topic := range metadata {
				names[topic.ID] = name
			}
		}
		for _, id := range t.Partitions {
			if name := names[t.TopicID]; name != "" {
				g.partitions[record.Partition{Topic: name, ID: id}] = t.TopicID
			}
		}
	}
	return g
}

// sendBeat always says everything, so that a lost request or answer needs no memory.
func (m *Member) sendBeat(ctx context.Context, epoch int32, owned map[record.Partition]ownership) (*kmsg.ConsumerGroupHeartbeatResponse, error) {
	request := &kmsg.ConsumerGroupHeartbeatRequest{
		Group: m.cfg.Group, MemberID: m.id, MemberEpoch: epoch, InstanceID: m.instance(), SubscribedTopicNames: m.client.Known().Names(),
		RebalanceTimeoutMillis: int32(m.cfg.RebalanceTimeout.Milliseconds()), Topics: []kmsg.ConsumerGroupHeartbeatRequestTopic{},
	}
	if m.cfg.Fetch.Rack != "" {
		request.RackID = &m.cfg.Fetch.Rack
	}
	topics := map[record.TopicID][]int32{}
	for p, h := range owned {
		topics[h.topicID] = append(topics[h.topicID], p.ID)
	}
	for id, partitions := range topics {
		request.Topics = append(request.Topics, kmsg.ConsumerGroupHeartbeatRequestTopic{TopicID: id, Partitions: partitions})
	}
	return askCoordinator(ctx, m, m.membership, cluster.Call{Request: request}, func(r *kmsg.ConsumerGroupHeartbeatResponse) int16 { return r.ErrorCode })
}

func (m *Member) leaveServerSide(ctx context.Context) error {
	epoch := int32(leaveEpoch)
	if m.cfg.InstanceID != "" {
		epoch = staticLeaveEpoch
	}
	_, err := m.sendBeat(ctx, epoch, nil)
	return err
}
