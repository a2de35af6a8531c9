// Package check judges a run by kqbatch's guarantees. A History takes, in one
// order, what the broker received and what the sink did; Check replays it, so
// each commit is judged by what had been settled when it was sent.
//
// It shares no code with the library.
package check

import (
	"sync"
	"time"

	"github.com/segmentio/kafka-go"
)

// A Partition names a partition.
type Partition struct {
	Topic string
	ID    int32
}

// A Ref names a message. A log that is truncated or created again reuses offsets, so
// Life counts the times that had happened to any log when the message was written.
type Ref struct {
	Partition
	Offset int64
	Life   int
}

// LifeHeader is the header in which a message has its Life, as one byte, unless that is 0.
const LifeHeader = "life"

// Refs names messages.
func Refs(msgs ...kafka.Message) []Ref {
	refs := make([]Ref, len(msgs))
	for i, m := range msgs {
		refs[i] = Ref{Partition: Partition{m.Topic, int32(m.Partition)}, Offset: m.Offset}
		if len(m.Headers) > 0 && m.Headers[0].Key == LifeHeader {
			refs[i].Life = int(m.Headers[0].Value[0])
		}
	}
	return refs
}

// A Change says that a partition's log is gone from Ref.Offset on, and that what is
// written next has Ref.Life.
type Change struct {
	Ref
	// A truncation has the last leader epoch before it, and a re-creation the former id.
	Epoch   int32
	TopicID [16]byte
}

// A Generation is one member's turn in one generation of the group.
type Generation struct {
	Member string
	ID     int32
}

// Incremental is the ID of a member whose partitions outlast the generations.
const Incremental = -1

// A Commit is one partition's part of a commit request.
type Commit struct {
	Generation
	Ref
	TopicID [16]byte
	Epoch   int32
}

// A Call is one call of a processor.
type Call struct {
	consumer string
	refs     []Ref
	whole    bool // it has ended, and was not cut short
}

type assignment struct {
	consumer   string
	generation Generation
	partitions []Partition
}

// An event applies itself to a replay.
type event struct {
	at    time.Time
	apply func(*replay)
}

// A History is safe for concurrent use. The zero value is ready.
type History struct {
	mu        sync.Mutex
	events    []event
	log       map[Ref][]byte
	written   map[Ref]time.Time
	sums      map[Ref]uint32
	settled   map[Ref]bool
	inserted  map[string]bool // ids
	changes   []Change
	settledAt map[Partition]time.Time // the last time
}

func (h *History) add(apply func(*replay)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.events = append(h.events, event{time.Now(), apply})
}

// Produced declares a message that must be delivered, and may come at any time
// before Check. To deliver any other is a violation.
func (h *History) Produced(ref Ref, key []byte) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.log == nil {
		h.log, h.written = map[Ref][]byte{}, map[Ref]time.Time{}
	}
	h.log[ref], h.written[ref] = key, time.Now()
}

// Isolated records that one partition is stuck, and that nothing else has gone
// wrong for at least d. By now the others must be committed past every message
// that was produced more than d ago.
func (h *History) Isolated(stuck Partition, d time.Duration) {
	h.add(func(r *replay) { r.isolated(stuck, h.written, r.now.Add(-d)) })
}

// Changed records a truncation or a re-creation.
func (h *History) Changed(c Change) {
	h.add(func(r *replay) { r.change(c) })
	h.mu.Lock()
	defer h.mu.Unlock()
	h.changes = append(h.changes, c)
}

// Seeded records an offset that something other than a consumer has stored.
func (h *History) Seeded(ref Ref) {
	h.add(func(r *replay) {
		r.store(ref)
		r.partition(ref.Partition).seed = ref.Offset
	})
}

// Erased records that the group has lost its commit of a partition. It may then be read
// from its beginning, with the messages that are older than the group.
func (h *History) Erased(id Partition) { h.add(func(r *replay) { r.erase(id) }) }

// Sought records that a seek is asked for. From then on, a commit may fall to its offset,
// or pass the messages below it.
func (h *History) Sought(ref Ref) { h.add(func(r *replay) { r.sought(ref) }) }

// Assigned records the answer to a consumer's SyncGroup.
func (h *History) Assigned(consumer string, g Generation, partitions []Partition) {
	h.add(func(r *replay) { r.assigned(assignment{consumer, g, partitions}) })
}

// Revoked records, at each assignment, all that an incremental member is to drain. They leave its
// window when it has, which is some time before the broker hears of that.
func (h *History) Revoked(g Generation, partitions []Partition) {
	h.add(func(r *replay) {
		if t := r.turns[g]; t != nil {
			r.revoked(t, partitions)
		}
	})
}

// Released records that an incremental member has stopped claiming partitions.
func (h *History) Released(g Generation, partitions []Partition) {
	h.add(func(r *replay) { r.released(g, partitions) })
}

// Sent records a commit on its way to the broker.
func (h *History) Sent(c *Commit) { h.add(func(r *replay) { r.sent(c) }) }

// Stored records that the broker has accepted a commit.
func (h *History) Stored(c *Commit) { h.add(func(r *replay) { r.stored(c) }) }

// Began records the start of a call.
func (h *History) Began(consumer string, refs []Ref) *Call {
	call := &Call{consumer: consumer, refs: refs}
	h.add(func(r *replay) { r.began(call) })
	return call
}

// Ended records the end of a call. One that never ends counts as cut short.
func (h *History) Ended(call *Call, cutShort bool) {
	h.add(func(r *replay) { r.ended(call) })
	h.mu.Lock()
	defer h.mu.Unlock()
	call.whole = !cutShort
}

// Settled records that the sink has written, or a handler has taken, messages.
func (h *History) Settled(refs []Ref, cutShort bool) {
	h.add(func(r *replay) { r.settle(refs, cutShort) })
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.settled == nil {
		h.settled = map[Ref]bool{}
		h.settledAt = map[Partition]time.Time{}
	}
	for _, ref := range refs {
		h.settledAt[ref.Partition] = time.Now()
		h.settled[ref] = true
	}
}

// Convicted records that a message is given up on for ending the process.
func (h *History) Convicted(ref Ref) {
	h.add(func(r *replay) { r.Convicted = append(r.Convicted, ref) })
}

// Has reports whether a message of a log's first life has been settled.
func (h *History) Has(topic string, partition int, offset int64) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.settled[Ref{Partition: Partition{topic, int32(partition)}, Offset: offset}]
}

// SettledAt returns when a partition last settled a message.
func (h *History) SettledAt(p Partition) time.Time {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.settledAt[p]
}

// Count returns how many different messages have been settled.
func (h *History) Count() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.settled)
}
