package group

import (
	"maps"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// An ownership is a partition that the member tells the group it has: from the moment
// that it is granted until the worker has released it.
type ownership struct {
	topicID record.TopicID
	stage   stage
}

// covers reports whether h is of the topic with this id. Under KIP-848 the
// partition of a topic that is created again is another, and may be another member's.
func (h ownership) covers(id record.TopicID) bool {
	return h.topicID == id || h.topicID == record.TopicID{}
}

type stage int

const (
	starting stage = iota // the worker has not been given it
	running
	draining
)

// applyGrant applies a grant.
func (s *session) applyGrant(g grant) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.grant = g
	s.rounds += s.rounds % 2
	close(s.regrant)
	s.regrant = make(chan struct{})
	s.ownGranted()
}

// ownGranted takes on the granted partitions, and wakes reconcile. The caller holds s.mu.
func (s *session) ownGranted() {
	for p, id := range s.grant.partitions {
		if _, owned := s.owned[p]; !owned {
			s.owned[p] = ownership{topicID: id}
		}
	}
	signal(s.regranted)
}

// Release implements source.Session.
func (s *session) Release(partitions []record.Partition) {
	s.fetcher.Forget(partitions)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range partitions {
		delete(s.owned, p)
	}
	s.ownGranted() // one may have been granted again meanwhile
	signal(s.tellCoordinator)
}

func (s *session) ownershipOf(p record.Partition) (ownership, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	h, ok := s.owned[p]
	return h, ok
}

func (s *session) ownedPartitions() map[record.Partition]ownership {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.owned)
}

// at returns the partitions that are at a stage, in order.
func (s *session) at(stage stage) (partitions []record.Partition) {
	for p, h := range s.ownedPartitions() {
		if h.stage == stage {
			partitions = append(partitions, p)
		}
	}
	slices.SortFunc(partitions, record.Partition.Compare)
	return partitions
}

func (s *session) started(starts []source.Start) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, start := range starts {
		s.owned[start.Partition] = ownership{s.owned[start.Partition].topicID, running}
	}
}

// ungranted returns the owned partitions that the grant has left out. Those that run are
// now draining; only one drain is asked for at a time, so that each has its full time.
func (s *session) ungranted() (drain, unstarted []record.Partition) {
	busy := len(s.at(draining)) > 0
	s.mu.Lock()
	defer s.mu.Unlock()
	for p, h := range s.owned {
		switch id, granted := s.grant.partitions[p]; {
		case granted && id == h.topicID, !s.grant.incremental:
		case h.stage == starting:
			unstarted = append(unstarted, p)
		case !busy:
			drain = append(drain, p)
			s.owned[p] = ownership{h.topicID, draining}
		}
	}
	slices.SortFunc(drain, record.Partition.Compare)
	return drain, unstarted
}

// reconcile tells the worker of each partition that is to start or to be drained. One that
// is taken away at once still gets an attempt at its start position.
func (s *session) reconcile(starter *starter) {
	var backoff cluster.Backoff
	for told := s.first.Generation; ; {
		var retry <-chan time.Time
		if len(s.at(starting)) > 0 {
			retry = time.After(backoff.Next())
		} else {
			backoff = cluster.Backoff{}
		}
		select {
		case <-s.regranted:
		case <-retry:
		case <-s.live.Done():
			return
		}
		var change source.Change
		change.Starts, _ = starter.attempt()
		drain, unstarted := s.ungranted()
		if len(unstarted) > 0 {
			starter.forget(unstarted)
			s.Release(unstarted)
		}
		g, _ := s.currentGrant()
		change.Generation = g.generation
		change.Revoked = drain
		if g.generation != told || len(change.Starts)+len(drain) > 0 {
			select {
			case s.changes <- change:
			case <-s.live.Done():
			}
			told = g.generation
		}
		s.m.setUnstarted(starter.faults)
	}
}
