package group

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// A History is what a consumer has seen of its topics and of the group's commits. Its members share it.
//
// The Origin applies only to a partition that is fresh: it existed when the consumer started, and
// survey found its topic new to the group. It stops being fresh once it is seen with a commit.
// Every other partition without a commit is read from its beginning, so doubt ends in a replay.
type History struct {
	origin    Origin
	started   time.Time
	surveying chan struct{} // held by the one member that surveys

	mu        sync.Mutex
	ids       map[string]record.TopicID // nil before the first look at the topics
	undecided map[string]bool           // topics that were there at the first look, and have not been surveyed
	fresh     map[record.Partition]bool
	committed map[record.Partition]bool // at some time
	ends      map[record.Partition]cluster.Offset
	sent      map[record.Partition]sentCommit
	everSeen  map[topicName][]record.TopicID // a broker that is behind may give a former one again
}

// A topicName is of one cluster. In a copy of that, the topic has another id.
type topicName struct{ clusterID, name string }

// A sentCommit is a partition's last commit, unless a broker is known to have taken it by topic id.
type sentCommit struct {
	source.Position
	clusterID string
}

// NewHistory returns an empty history.
func NewHistory(origin Origin) *History {
	return &History{
		origin:    origin,
		surveying: make(chan struct{}, 1),
		undecided: map[string]bool{},
		fresh:     map[record.Partition]bool{},
		committed: map[record.Partition]bool{},
		ends:      map[record.Partition]cluster.Offset{},
		sent:      map[record.Partition]sentCommit{},
		everSeen:  map[topicName][]record.TopicID{},
	}
}

// Begin fixes the moment of the consumer's start, before any member joins. Timestamps count
// milliseconds, so that moment is the next whole one, and it is returned for the caller to wait for.
func (h *History) Begin() time.Time {
	h.started = time.Now().Truncate(time.Millisecond).Add(time.Millisecond)
	return h.started
}

// see notes the consumer's topics. One that is missing, or created again, has no past to skip.
func (h *History) see(metadata cluster.Metadata) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.ids == nil {
		h.ids = map[string]record.TopicID{}
		for name := range metadata {
			h.undecided[name] = h.origin.Rule != FromFirst
		}
	}
	for name, topic := range metadata {
		if topic.Missing() || topic.Replaces(h.ids[name]) {
			h.forget(name)
		}
		if topic.Err == nil {
			h.ids[name] = topic.ID
		}
	}
	for name := range h.ids {
		if _, there := metadata[name]; !there { // a pattern's, and deleted
			h.forget(name)
			delete(h.ids, name)
		}
	}
}

// recreated returns the topics that have been created again. It returns each such event once.
func (h *History) recreated(metadata cluster.Metadata, clusterID string) (names []string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for name, topic := range metadata {
		key := topicName{clusterID, name}
		former := h.everSeen[key]
		if topic.Err != nil || topic.ID == (record.TopicID{}) || slices.Contains(former, topic.ID) {
			continue
		}
		h.everSeen[key] = append(former, topic.ID)
		if len(former) > 0 {
			names = append(names, name)
		}
	}
	return names
}

// forget drops what is known of a topic's log. The caller holds h.mu.
func (h *History) forget(topic string) {
	ofTopic := func(p record.Partition, _ bool) bool { return p.Topic == topic }
	delete(h.undecided, topic)
	maps.DeleteFunc(h.fresh, ofTopic)
	maps.DeleteFunc(h.committed, ofTopic)
}

// awaitsSurvey reports whether it is not known yet if a topic is new to the group.
func (h *History) awaitsSurvey(topic string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.undecided[topic]
}

// decide ends the survey of a topic.
func (h *History) decide(topic string, fresh []record.Partition) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.undecided[topic] {
		return
	}
	delete(h.undecided, topic)
	for _, p := range fresh {
		if !h.committed[p] {
			h.fresh[p] = true
		}
	}
}

func (h *History) isFresh(p record.Partition) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.fresh[p]
}

func (h *History) freshPartitions() []record.Partition {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Collect(maps.Keys(h.fresh))
}

// sawCommit notes that the group has a commit for p.
func (h *History) sawCommit(p record.Partition) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.committed[p] = true
	delete(h.fresh, p)
}

// sawNoCommit notes that the group has none for p, and reports whether it has had one. If so,
// any other may have been erased as well, and nothing is fresh any more.
func (h *History) sawNoCommit(p record.Partition) (erased bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.committed[p] {
		clear(h.fresh)
		clear(h.undecided)
	}
	return h.committed[p]
}

// endsOf returns the ends that are kept for partitions, and the partitions that have none.
func (h *History) endsOf(partitions []record.Partition) (ends map[record.Partition]cluster.Offset, unknown []record.Partition) {
	h.mu.Lock()
	defer h.mu.Unlock()
	ends = map[record.Partition]cluster.Offset{}
	for _, p := range partitions {
		if end, known := h.ends[p]; known {
			ends[p] = end
		} else {
			unknown = append(unknown, p)
		}
	}
	return ends, unknown
}

// keepEnds keeps the first end that is listed for each partition.
func (h *History) keepEnds(listed map[record.Partition]cluster.Offset) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for p, end := range listed {
		if _, known := h.ends[p]; !known {
			h.ends[p] = end
		}
	}
}

// sending notes commits that a broker may take by their topic's name.
func (h *History) sending(positions []source.Position, clusterID string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, pos := range positions {
		h.sent[pos.Partition] = sentCommit{pos, clusterID}
	}
}

// takenByID notes commits that cannot have gone to another topic of the same name.
func (h *History) takenByID(positions []source.Position) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, pos := range positions {
		delete(h.sent, pos.Partition)
	}
}

// topicOf returns the topic that a stored position belongs to. That is the current one, unless it
// is our own commit for a former topic, which this cluster took by name. The same position in
// a copy of the cluster was put there for the copy's topic.
func (h *History) topicOf(pos source.Position, current record.TopicID, clusterID string) record.TopicID {
	h.mu.Lock()
	defer h.mu.Unlock()
	sent := h.sent[pos.Partition]
	ours := sent.clusterID == clusterID && sent.Offset == pos.Offset && sent.Epoch == pos.Epoch
	if ours && sent.TopicID != (record.TopicID{}) {
		return sent.TopicID
	}
	return current
}
