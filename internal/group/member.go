// Package group is membership of a consumer group: joining, heartbeats, what the member
// holds, start positions, commits and leaving. classic.go and serverside.go are the
// protocols; the rest is the same under each.
package group

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/fetch"
	"github.com/kqbatch/kqbatch/internal/logs"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

const (
	leaveAttempts   = 3
	coordinatorTime = 10 * time.Second
)

// A Protocol is how the group rebalances.
type Protocol int

// The values are those of kqbatch.Rebalance.
const (
	Eager Protocol = iota
	Cooperative
	ServerSide
)

// Config describes one member.
type Config struct {
	Group            string
	Protocol         Protocol
	InstanceID       string // empty for a dynamic member
	SessionTimeout   time.Duration
	RebalanceTimeout time.Duration
	ReadMetadata     bool // fill in Start.LogEnd
	// FenceCommits has a commit that gets no answer end the session, and retire the member id. Such a
	// commit may land at any time and erase newer metadata, and Kafka refuses it only once its member is gone.
	FenceCommits bool
	Fetch        fetch.Config
}

// A Member implements source.Member. Join and Leave belong to one goroutine.
type Member struct {
	cfg         Config
	client      *cluster.Client
	history     *History
	log         *logs.Logger
	coordinator atomic.Int32 // AnyBroker when it must be looked up
	commitBytes atomic.Int32 // lowered when the broker refuses a commit for its size

	unanswered atomic.Bool // under FenceCommits, id has sent such a commit

	membership, commits *cluster.ConnPool
	fetches             fetch.Pool

	id string // kept across errors, or the group would wait for a member that never comes back
	// rejoinToken goes into the subscription. A follower that rejoins with the same bytes
	// starts no rebalance, so after a generation that no rebalance ended, this is
	// its number: the next one then has any new partitions, and fences late commits.
	rejoinToken     int32
	generation      int32                         // the last that it joined
	previous        []record.Partition            // what it was last assigned
	plan            map[string][]record.Partition // what it last assigned as an eager leader, by sortKey
	takenForDynamic bool                          // the broker has taken a static member for a dynamic one

	mu      sync.Mutex
	status  source.Status
	fetcher *fetch.Fetcher
}

// NewMember returns a member that has not joined. The members of one consumer
// share a client and a history.
func NewMember(cfg Config, client *cluster.Client, history *History, log *logs.Logger) *Member {
	m := &Member{cfg: cfg, client: client, history: history, log: log}
	m.membership = client.NewPool()
	m.commits = client.NewPool()
	m.fetches = fetch.NewPool(cfg.Fetch, client)
	m.coordinator.Store(cluster.AnyBroker)
	m.commitBytes.Store(maxCommitBytes)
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

// began has Status report on a session.
func (m *Member) began(s *session) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.fetcher = s.fetcher
	m.status.MemberID = s.memberID
}

// ended clears what Status had of a session.
func (m *Member) ended() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.fetcher = nil
	m.status = source.Status{Join: m.status.Join, Topics: m.status.Topics}
}

// Join implements source.Member.
func (m *Member) Join(ctx context.Context) (source.Session, error) {
	for backoff := (cluster.Backoff{}); ; {
		s, err := m.join(ctx)
		switch {
		case err == nil:
			m.recordJoin(ctx, nil)
			return s, nil
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case errors.Is(err, kafka.FencedInstanceID):
			return nil, fmt.Errorf("another consumer has joined group %q as instance %q; give each process its own InstanceID: %w", m.cfg.Group, m.cfg.InstanceID, err)
		case errors.Is(err, cluster.ErrUnsupported):
			return nil, err
		case errors.Is(err, kafka.UnknownMemberId):
			m.id = ""
		default:
			m.recordJoin(ctx, err)
		}
		if !cluster.Sleep(ctx, backoff.Next()) {
			return nil, ctx.Err()
		}
	}
}

func (m *Member) join(ctx context.Context) (*session, error) {
	if err := m.retireID(ctx); err != nil {
		return nil, err
	}
	metadata, err := m.lookAtTopics(ctx, 100*time.Millisecond)
	if err == nil {
		err = m.survey(ctx, metadata, m.cfg.RebalanceTimeout)
	}
	switch {
	case err != nil:
		return nil, err
	case m.cfg.Protocol == ServerSide:
		return m.joinServerSide(ctx, metadata)
	}
	return m.joinClassic(ctx, metadata)
}

// retireID gives up a member id whose commit got no answer. That of a classic static member is
// fenced by the next join.
func (m *Member) retireID(ctx context.Context) error {
	if !m.unanswered.Load() {
		return nil
	}
	if err := m.Leave(ctx); err != nil {
		return err
	}
	m.id = ""
	m.unanswered.Store(false)
	return nil
}

// recordJoin records the result of an attempt to join, and names the setting behind a refusal.
func (m *Member) recordJoin(ctx context.Context, err error) {
	switch {
	case ctx.Err() != nil, errors.Is(err, kafka.RebalanceInProgress), errors.Is(err, kafka.IllegalGeneration):
		return
	case errors.Is(err, kafka.InvalidSessionTimeout):
		err = fmt.Errorf("SessionTimeout of %v is outside the broker's group.min.session.timeout.ms and group.max.session.timeout.ms: %w", m.cfg.SessionTimeout, err)
	case errors.Is(err, kafka.InconsistentGroupProtocol):
		err = fmt.Errorf("the group's members share no assignor with this one; if they are cooperative, set Rebalance to Cooperative: %w", err)
	case errors.Is(err, kafka.GroupIdNotFound):
		err = fmt.Errorf("the group cannot change to ServerSide while it has these members; move them to Cooperative first: %w", err)
	case errors.Is(err, errUnreleased):
		err = fmt.Errorf("instance %q is still in the group; it is freed when its session ends, unless another process has the same InstanceID: %w", m.cfg.InstanceID, err)
	}
	m.observe(&m.status.Join, time.Now(), err)
	if err != nil && !coordinatorStarting(m.Status().Join) {
		m.log.Retrying("cannot join the group", err)
	}
}

// coordinatorStarting reports whether a fault is only that the coordinator is not ready yet. On a fresh
// cluster, the first group to ask for one has the offsets topic created.
func coordinatorStarting(fault source.Fault) bool {
	return time.Since(fault.Since) < coordinatorTime &&
		(errors.Is(fault.Err, kafka.GroupCoordinatorNotAvailable) || errors.Is(fault.Err, kafka.GroupLoadInProgress) || errors.Is(fault.Err, kafka.NotCoordinatorForGroup))
}

// lookAtTopics returns the metadata, and reports the topics that cannot be read.
func (m *Member) lookAtTopics(ctx context.Context, maxAge time.Duration) (cluster.Metadata, error) {
	metadata, err := m.client.Metadata(ctx, maxAge)
	if err != nil {
		return nil, err
	}
	m.history.see(metadata)
	for _, name := range m.history.recreated(metadata, m.client.ClusterID()) { // the fetcher says so only of the partitions that it has then
		m.log.Error("the topic has been deleted and created again", "topic", name)
	}
	if len(metadata) == 0 {
		m.log.WarnOnce(`no topic matches TopicPattern yet; it is a regular expression for the whole name, such as orders-.*`)
	}
	var fault error
	for _, name := range metadata.Names() {
		if err := metadata[name].Err; err != nil {
			fault = fmt.Errorf("topic %q: %w", name, err)
			m.log.Retrying("waiting for a topic", fault)
		}
	}
	m.observe(&m.status.Topics, time.Now(), fault)
	return metadata, nil
}

// Leave gives up a dynamic member's partitions at once. A static member keeps
// them for its successor.
func (m *Member) Leave(ctx context.Context) error {
	leave := m.leaveClassic
	if m.cfg.Protocol == ServerSide {
		leave = m.leaveServerSide
	}
	var backoff cluster.Backoff
	for attempt := 1; m.id != ""; attempt++ {
		err := leave(ctx)
		if err == nil || errors.Is(err, kafka.UnknownMemberId) || errors.Is(err, kafka.GroupIdNotFound) || errors.Is(err, kafka.FencedInstanceID) {
			break
		}
		if attempt == leaveAttempts || !cluster.Sleep(ctx, backoff.Next()) {
			return fmt.Errorf("cannot leave the group, which will wait for the session to time out: %w", err)
		}
	}
	return nil
}
