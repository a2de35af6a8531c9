package group

import (
	"context"
	"sync"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// A History is what a consumer has seen of its topics. It tells a partition
// that is newer than the group, and so must be read from its beginning, from
// one whose old messages Offset "last" skips.
//
// A partition with no commit is new if the group has one elsewhere on its topic. That
// must be judged before any member commits the first start positions: by an eager
// leader before it assigns, and under the other protocols by each member before it joins.
type History struct {
	mu       sync.Mutex
	original cluster.Layout
	topics   map[string]topicHistory
	sent     map[record.Partition]source.Position // the last commit of each
}

type topicHistory struct {
	id    record.TopicID
	young bool  // it was missing at some time, or has been created again
	seen  int32 // its partition count at first sight
	// original is its partition count when the group had no commit on it. Some of those
	// partitions can miss their first generation, if a rebalance overtakes their owner's
	// SyncGroup. That does not make them new.
	original int32
}

// NewHistory returns an empty history.
func NewHistory() *History {
	return &History{topics: map[string]topicHistory{}, sent: map[record.Partition]source.Position{}}
}

func (h *History) update(name string, change func(*topicHistory)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	t := h.topics[name]
	change(&t)
	h.topics[name] = t
}

// found notes the consumer's topics. One that comes after its first look is a pattern's, and new.
func (h *History) found(layout cluster.Layout) {
	h.mu.Lock()
	if h.original == nil {
		h.original = layout
	}
	original := h.original
	h.mu.Unlock()
	for name := range layout {
		if _, old := original[name]; !old {
			h.update(name, func(t *topicHistory) { t.young = true })
		}
	}
	h.see(layout)
}

func (h *History) see(layout cluster.Layout) {
	for name, topic := range layout {
		h.update(name, func(t *topicHistory) {
			if t.young = t.young || topic.Missing() || topic.Replaces(t.id); topic.Err == nil {
				t.id = topic.ID
			}
			if t.seen == 0 {
				t.seen = int32(len(topic.Leaders))
			}
		})
	}
}

// firstNew returns the number from which a topic's partitions have no history to skip.
// Under a foreign eager leader, nobody has judged those that were there before us.
func (h *History) firstNew(name string, foreign bool) int32 {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch t := h.topics[name]; {
	case t.young:
		return 0
	case foreign:
		return t.seen
	default:
		return t.original
	}
}

// learn takes in an eager leader's verdicts.
func (h *History) learn(notes map[string]note) {
	for name, n := range notes {
		h.update(name, func(t *topicHistory) { t.original = n.firstNew })
	}
}

// survey judges topics by the group's commits.
func (m *Member) survey(ctx context.Context, topics []string, layout cluster.Layout) (notes map[string]note, err error) {
	var partitions []record.Partition
	for _, name := range topics {
		for id := range layout[name].Leaders {
			partitions = append(partitions, record.Partition{Topic: name, ID: int32(id)})
		}
	}
	committed, unknown, err := m.fetchOffsets(ctx, partitions)
	if err != nil {
		return nil, err
	}
	begun := map[string]bool{}
	for _, p := range partitions {
		_, has := committed[p]
		begun[p.Topic] = begun[p.Topic] || has || unknown[p] != nil // it may have one, and that errs towards reading more
	}
	m.history.see(layout)
	notes = map[string]note{}
	for _, name := range topics {
		count := int32(len(layout[name].Leaders))
		if !begun[name] {
			m.history.update(name, func(t *topicHistory) { t.original = count })
		}
		notes[name] = note{partitions: count, firstNew: m.history.firstNew(name, false)}
	}
	return notes, nil
}

func (h *History) sending(positions []source.Position) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, pos := range positions {
		h.sent[pos.Partition] = pos
	}
}

// topicOf returns the topic that a stored position belongs to. That is the current
// one, unless it is our own commit for a former topic, which a broker took by name.
func (h *History) topicOf(pos source.Position, current record.TopicID) record.TopicID {
	h.mu.Lock()
	defer h.mu.Unlock()
	if sent := h.sent[pos.Partition]; sent.Offset == pos.Offset && sent.Epoch == pos.Epoch && sent.TopicID != (record.TopicID{}) {
		return sent.TopicID
	}
	return current
}
