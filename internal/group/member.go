// Package group is membership of a consumer group under Kafka's classic
// protocol: join, sync, heartbeat, offsets and leave.
package group

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/fetch"
	"github.com/kqbatch/kqbatch/internal/logs"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/source"
)

const (
	leaveAttempts = 3
	// idGrace is how long a stop waits for the answer to a first JoinGroup.
	idGrace = 2 * time.Second
)

// Config describes one member.
type Config struct {
	Group            string
	InstanceID       string   // empty for a dynamic member
	Topics           []string // sorted
	SessionTimeout   time.Duration
	RebalanceTimeout time.Duration
	ReadMetadata     bool // fill in Start.LogEnd
	Fetch            fetch.Config
}

// A Member implements source.Member. Join and Leave belong to one goroutine.
type Member struct {
	cfg           Config
	client        *cluster.Client
	history       *History
	log           *logs.Logger
	coordinator   atomic.Int32 // AnyBroker when it must be looked up
	metadataLimit atomic.Int32 // lowered when the broker refuses commit metadata

	membership, commits, fetches *cluster.Lane

	id string // kept across errors, or the group would wait for a ghost
	// nudge goes into the subscription. A follower that rejoins with the same bytes
	// starts no rebalance, so after a generation that no rebalance ended, this is
	// its number: the next one then has any new partitions, and fences late commits.
	nudge int32

	mu      sync.Mutex
	status  source.Status
	fetcher *fetch.Fetcher
}

// NewMember returns a member that has not joined. The members of one consumer
// share a client and a history.
func NewMember(cfg Config, client *cluster.Client, history *History, log *logs.Logger) *Member {
	m := &Member{cfg: cfg, client: client, history: history, log: log}
	m.membership, m.commits, m.fetches = client.NewLane(), client.NewLane(), fetch.NewLane(cfg.Fetch, client)
	m.coordinator.Store(cluster.AnyBroker)
	m.metadataLimit.Store(resume.MaxLen)
	return m
}

// Status implements source.Member.
func (m *Member) Status() source.Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	status := m.status
	if m.fetcher != nil {
		m.fetcher.Report(&status)
	}
	return status
}

// instance returns the protocol's nullable instance id.
func (m *Member) instance() *string {
	if m.cfg.InstanceID == "" {
		return nil
	}
	return &m.cfg.InstanceID
}

func (m *Member) observe(fault *source.Fault, at time.Time, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	fault.Observe(at, err)
}

func (m *Member) setUnstarted(faults map[record.Partition]source.Fault) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.status.Unstarted = faults
}

func (m *Member) setFetcher(f *fetch.Fetcher) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.fetcher = f
}

// Join implements source.Member.
func (m *Member) Join(ctx context.Context) (source.Generation, error) {
	for backoff := (cluster.Backoff{}); ; {
		g, err := m.join(ctx)
		switch {
		case err == nil:
			m.observe(&m.status.Join, time.Now(), nil)
			return g, nil
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case errors.Is(err, kafka.FencedInstanceID):
			return nil, fmt.Errorf("another consumer has joined group %q as instance %q; give each process its own InstanceID: %w", m.cfg.Group, m.cfg.InstanceID, err)
		case errors.Is(err, kafka.UnknownMemberId):
			m.id = ""
		case errors.Is(err, kafka.RebalanceInProgress), errors.Is(err, kafka.IllegalGeneration):
		default:
			if errors.Is(err, kafka.InvalidSessionTimeout) {
				err = fmt.Errorf("SessionTimeout of %v is outside the broker's group.min.session.timeout.ms and group.max.session.timeout.ms: %w", m.cfg.SessionTimeout, err)
			}
			m.observe(&m.status.Join, time.Now(), err)
			m.log.Retrying("cannot join the group", err)
		}
		if !cluster.Sleep(ctx, backoff.Next()) {
			return nil, ctx.Err()
		}
	}
}

func (m *Member) join(ctx context.Context) (*generation, error) {
	layout, err := m.lookAtTopics(ctx, 100*time.Millisecond)
	if err != nil {
		return nil, err
	}
	joined, err := m.sendJoin(ctx)
	if errors.Is(err, kafka.MemberIDRequired) && ctx.Err() == nil {
		joined, err = m.sendJoin(ctx)
	}
	if err != nil {
		return nil, err
	}
	request := &kmsg.SyncGroupRequest{Group: m.cfg.Group, Generation: joined.Generation, MemberID: m.id, InstanceID: m.instance()}
	if joined.LeaderID == m.id {
		if request.GroupAssignment, err = m.assign(ctx, joined); err != nil {
			return nil, fmt.Errorf("assigning partitions: %w", err)
		}
	}
	synced, err := ask(ctx, m, m.membership, cluster.Call{Request: request, Wait: m.cfg.RebalanceTimeout},
		func(r *kmsg.SyncGroupResponse) int16 { return r.ErrorCode })
	if err != nil {
		return nil, err
	}
	partitions, notes, err := decodeAssignment(synced.MemberAssignment)
	if err != nil {
		return nil, err
	}
	if m.cfg.InstanceID != "" && m.outdated(partitions, notes) {
		m.nudge = joined.Generation
		return nil, kafka.RebalanceInProgress
	}
	return m.begin(ctx, joined.Generation, partitions, m.history.learn(notes, layout), layout)
}

// outdated reports whether an assignment was made for other topics. A static
// member that restarts is given its predecessor's, whatever it subscribes to.
func (m *Member) outdated(partitions []record.Partition, notes map[string]note) bool {
	return notes != nil && !slices.Equal(slices.Sorted(maps.Keys(notes)), m.cfg.Topics) ||
		slices.ContainsFunc(partitions, func(p record.Partition) bool { return !slices.Contains(m.cfg.Topics, p.Topic) })
}

func (m *Member) sendJoin(ctx context.Context) (*kmsg.JoinGroupResponse, error) {
	request := &kmsg.JoinGroupRequest{
		Group: m.cfg.Group, MemberID: m.id, InstanceID: m.instance(), ProtocolType: "consumer",
		SessionTimeoutMillis: int32(m.cfg.SessionTimeout.Milliseconds()), RebalanceTimeoutMillis: int32(m.cfg.RebalanceTimeout.Milliseconds()),
	}
	subscription := encodeSubscription(m.cfg.Topics, m.nudge)
	for _, balancer := range balancers {
		request.Protocols = append(request.Protocols, kmsg.JoinGroupRequestProtocol{Name: balancer.ProtocolName(), Metadata: subscription})
	}
	if m.id == "" && m.cfg.InstanceID == "" {
		// The group waits for a member from the moment that it gives out an id, and
		// only this answer has the id with which to leave.
		patient, cancel := context.WithCancel(context.WithoutCancel(ctx))
		defer cancel()
		defer context.AfterFunc(ctx, func() { cluster.Sleep(patient, idGrace); cancel() })()
		ctx = patient
	}
	joined, err := ask(ctx, m, m.membership, cluster.Call{Request: request, Wait: m.cfg.RebalanceTimeout},
		func(r *kmsg.JoinGroupResponse) int16 { return r.ErrorCode })
	if err == nil || errors.Is(err, kafka.MemberIDRequired) {
		m.id = joined.MemberID
	}
	return joined, err
}

// lookAtTopics returns the layout, and reports the topics that cannot be read.
func (m *Member) lookAtTopics(ctx context.Context, maxAge time.Duration) (cluster.Layout, error) {
	layout, err := m.client.Layout(ctx, maxAge)
	if err != nil {
		return nil, err
	}
	m.history.see(layout)
	var fault error
	for _, name := range m.cfg.Topics {
		if err := layout[name].Err; err != nil {
			fault = fmt.Errorf("topic %q: %w", name, err)
			m.log.Retrying("waiting for a topic", fault)
		}
	}
	m.observe(&m.status.Topics, time.Now(), fault)
	return layout, nil
}

// Leave gives up a dynamic member's partitions at once. A static member keeps
// them for its successor.
func (m *Member) Leave(ctx context.Context) error {
	if m.id == "" || m.cfg.InstanceID != "" {
		return nil
	}
	var backoff cluster.Backoff
	for attempt := 1; ; attempt++ {
		request := &kmsg.LeaveGroupRequest{Group: m.cfg.Group, MemberID: m.id, Members: []kmsg.LeaveGroupRequestMember{{MemberID: m.id}}}
		_, err := ask(ctx, m, m.membership, cluster.Call{Request: request}, func(r *kmsg.LeaveGroupResponse) int16 { return r.ErrorCode })
		if err == nil || errors.Is(err, kafka.UnknownMemberId) {
			return nil
		}
		if attempt == leaveAttempts || !cluster.Sleep(ctx, backoff.Next()) {
			return fmt.Errorf("cannot leave the group, which will wait for the session to time out: %w", err)
		}
	}
}
