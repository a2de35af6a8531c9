package group

import (
	"sync"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// A History is what a consumer has seen of its topics. It tells a partition
// that is newer than the group, and so must be read from its beginning, from
// one whose old messages Offset "last" skips.
type History struct {
	mu      sync.Mutex
	missing map[string]bool // at some time, or else seen to be created again
	ids     map[string]record.TopicID
	// original is the partition count of a topic on which the group had no commit.
	// Some of those partitions can miss their first generation, if a rebalance
	// overtakes their owner's SyncGroup. That does not make them new.
	original map[string]int32
	sent     map[record.Partition]source.Position // the last commit of each
}

// NewHistory returns an empty history.
func NewHistory() *History {
	return &History{missing: map[string]bool{}, ids: map[string]record.TopicID{}, original: map[string]int32{}, sent: map[record.Partition]source.Position{}}
}

func (h *History) see(layout cluster.Layout) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for name, topic := range layout {
		if topic.Missing() || topic.Replaces(h.ids[name]) {
			h.missing[name] = true
		}
		if topic.Err == nil {
			h.ids[name] = topic.ID
		}
	}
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

// notes is the leader's verdict on each topic.
func (h *History) notes(topics []string, layout cluster.Layout, committed map[record.Partition]source.Position) map[string]note {
	h.see(layout)
	started := map[string]bool{}
	for p := range committed {
		started[p.Topic] = true
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	notes := map[string]note{}
	for _, name := range topics {
		n := note{partitions: int32(len(layout[name].Leaders))}
		if !started[name] {
			h.original[name] = n.partitions
		}
		if !h.missing[name] {
			n.firstNew = h.original[name]
		}
		notes[name] = n
	}
	return notes
}

// learn takes in the leader's notes and returns one for every topic of layout.
// Where the leader gave none, partitions follow Offset.
func (h *History) learn(leaders map[string]note, layout cluster.Layout) map[string]note {
	h.mu.Lock()
	defer h.mu.Unlock()
	notes := map[string]note{}
	for name, topic := range layout {
		n, ok := leaders[name]
		if ok {
			h.original[name] = n.firstNew
		} else {
			n = note{partitions: int32(len(topic.Leaders)), firstNew: 1<<31 - 1}
		}
		if h.missing[name] {
			n.firstNew = 0
		}
		notes[name] = n
	}
	return notes
}
