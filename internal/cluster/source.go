package cluster

import (
	"cmp"
	"hash/maphash"
	"maps"
	"slices"
	"time"
)

// A broker that is cut off from the controller goes on answering with what it last heard, as the
// leader and the coordinator too. Nothing in its answers says so. So the metadata comes from a few
// brokers in turn, and an answer that is older than what we know is refused.
const (
	// turnTime is how long one broker gives the metadata.
	turnTime = 1500 * time.Millisecond
	// maxSources bounds the brokers that take turns, and so the connections.
	maxSources = 3
	// shunTime is how long a broker that has failed, or was behind, gets no turn.
	shunTime = 30 * time.Second
	// regressTime is how long every answer must be older before that is believed, as after a restore.
	regressTime = 10 * time.Second
)

// A source is where AnyBroker goes. Client.mu guards it.
type source struct {
	address string
	since   time.Time
	listed  []string // the brokers of the latest answer; it leaves out those that the controller has fenced
	shunned map[string]time.Time
	seed    maphash.Seed // spreads the clients over the brokers

	olderSince time.Time // zero if the last answer was accepted
}

// rotate moves on to the next broker, if this one has had its turn.
func (s *source) rotate(now time.Time) {
	if now.Sub(s.since) < turnTime {
		return
	}
	maps.DeleteFunc(s.shunned, func(_ string, at time.Time) bool { return now.Sub(at) >= shunTime })
	ring := slices.DeleteFunc(slices.Clone(s.listed), func(address string) bool { return !s.shunned[address].IsZero() })
	if len(ring) == 0 {
		return
	}
	slices.SortFunc(ring, func(a, b string) int { return cmp.Compare(maphash.String(s.seed, a), maphash.String(s.seed, b)) })
	s.next(now, ring[:min(len(ring), maxSources)])
}

func (s *source) next(now time.Time, ring []string) {
	s.address = ring[(slices.Index(ring, s.address)+1)%len(ring)]
	s.since = now
}

// passOver moves AnyBroker on from an address that has failed: through the
// bootstrap addresses and the known brokers, round and round. The caller holds c.mu.
func (c *Client) passOver(failed string) {
	if failed == "" {
		return
	}
	c.source.shunned[failed] = time.Now()
	if c.source.address != failed {
		return
	}
	all := append(slices.Collect(maps.Values(c.addresses)), c.cfg.Brokers...)
	slices.Sort(all)
	c.source.next(time.Now(), slices.Compact(all))
}

// Distrust has the next broker give the metadata, without waiting for its turn.
func (c *Client) Distrust() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.source.since = time.Time{}
}

// refuses reports whether an answer is to be ignored, because it is older than the known metadata.
// The caller holds c.mu.
func (c *Client) refuses(answer Metadata, from string) bool {
	s := &c.source
	if !answer.olderThan(c.metadata) {
		s.olderSince = time.Time{}
		return false
	}
	if s.olderSince.IsZero() {
		s.olderSince = time.Now()
	}
	c.passOver(from)
	return time.Since(s.olderSince) < regressTime
}

// olderThan reports whether l has a topic of known with fewer partitions, or with a lower leader epoch.
func (l Metadata) olderThan(known Metadata) bool {
	for name, topic := range l {
		before := known[name]
		if topic.Err != nil || topic.ID != before.ID {
			continue
		}
		if len(topic.Leaders) < len(before.Leaders) {
			return true
		}
		for id, leader := range before.Leaders {
			if epoch := topic.Leaders[id].Epoch; epoch >= 0 && epoch < leader.Epoch {
				return true
			}
		}
	}
	return false
}
