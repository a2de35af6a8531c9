package check

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"
)

type message struct {
	offset  int64
	life    int
	erased  bool     // by a change, at some time
	skipped bool     // by a seek, retention or compaction
	before  *message // in its lane
	lane    *lane
	settled int // times
}

func (m *message) owed() bool { return m.settled == 0 && !m.skipped }

type lane struct {
	newest, lastWritten *message
	calls               map[string]*Call // running, by consumer
}

type partition struct {
	log          []*message // as it is now
	later        []*message // of the lives to come
	changes      []Change   // so far
	seeks        []int64    // so far
	soughtAt     int        // the step at which the last commit of one of those was sent
	storedSentAt int        // the step at which the commit that is stored was
	prefix       int        // log[:prefix] is settled
	stored       int64
	seed         int64 // what something else has stored; a consumer may renew it
	erasures     int   // of its commit
	lastSettle   time.Time
	storedAt     int // the step at which stored was; 0 if never
}

// A turn is the state of one Generation.
type turn struct {
	sent     map[Partition]int64 // has every assigned partition
	begun    map[Partition]map[int64]bool
	open     int // in begun
	leaving  []Partition
	drained  []Partition // now or ever
	regained []Partition // during their drain, which then ends with no word to the broker
}

// window counts the begun messages of the partitions that stay.
func (t *turn) window() int {
	open := t.open
	for p, begun := range t.begun {
		if slices.Contains(t.leaving, p) {
			open -= len(begun)
		}
	}
	return open
}

type holding struct {
	consumer  string
	partition Partition
}

type replay struct {
	Report
	rules      Rules
	changes    []Change // of the whole history
	step       int
	now        time.Time
	messages   map[Ref]*message
	lanes      []*lane
	partitions map[Partition]*partition
	turns      map[Generation]*turn
	holders    map[holding]*turn
	sentAt     map[*Commit]int
	written    map[Ref]time.Time
	ids        ids
	setBack    int // messages that late commits have uncommitted
}

// Check replays the history so far.
func (h *History) Check(rules Rules) Report {
	h.mu.Lock()
	defer h.mu.Unlock()
	r := &replay{
		Report: Report{Produced: len(h.log), Violations: map[Guarantee]int{}, first: map[Guarantee]string{}},
		rules:  rules, changes: h.changes, messages: make(map[Ref]*message, len(h.log)), partitions: map[Partition]*partition{},
		turns: map[Generation]*turn{}, holders: map[holding]*turn{}, sentAt: map[*Commit]int{}, written: h.written,
	}
	r.ids = ids{map[string]Batch{}, map[*message][]string{}, map[*message]int{}}
	r.load(h.log, h.changes)
	for i, e := range h.events {
		r.step, r.now = i+1, e.at
		e.apply(r)
	}
	r.conclude()
	return r.Report
}

func (r *replay) partition(id Partition) *partition {
	if r.partitions[id] == nil {
		r.partitions[id] = &partition{}
	}
	return r.partitions[id]
}

func (r *replay) load(log map[Ref][]byte, changes []Change) {
	type laneID struct {
		Partition
		key string
	}
	lanes := map[laneID]*lane{}
	for _, ref := range slices.SortedFunc(maps.Keys(log), func(a, b Ref) int { return cmp.Or(a.Life-b.Life, cmp.Compare(a.Offset, b.Offset)) }) {
		m, p := &message{offset: ref.Offset, life: ref.Life}, r.partition(ref.Partition)
		m.erased = erased(changes, ref.Partition, m, math.MaxInt)
		r.messages[ref] = m
		if slices.ContainsFunc(changes, func(c Change) bool { return c.Partition == ref.Partition && c.Life <= m.life }) {
			p.later = append(p.later, m)
		} else {
			p.log = append(p.log, m)
		}
		id := laneID{Partition: ref.Partition}
		switch {
		case r.rules.Lanes == KeyLanes && log[ref] != nil:
			id.key = string(log[ref])
		case r.rules.Lanes != PartitionLanes:
			continue
		}
		if lanes[id] == nil {
			lanes[id] = &lane{calls: map[string]*Call{}}
			r.lanes = append(r.lanes, lanes[id])
		}
		m.lane = lanes[id]
		m.before, m.lane.newest = m.lane.newest, m
		for m.before != nil && erased(changes, ref.Partition, m.before, m.life) {
			m.before = m.before.before
		}
	}
}

// erased reports whether m is gone from its log in a life.
func erased(changes []Change, id Partition, m *message, life int) bool {
	return slices.ContainsFunc(changes, func(c Change) bool {
		return c.Partition == id && m.life < c.Life && c.Life <= life && m.offset >= c.Offset
	})
}

// change cuts the log, and adds the messages that are written before its next change.
func (r *replay) change(c Change) {
	p := r.partition(c.Partition)
	if c.TopicID != [16]byte{} { // the epochs begin again
		p.changes = slices.DeleteFunc(p.changes, func(old Change) bool { return old.TopicID == [16]byte{} })
	}
	p.changes, p.stored, p.prefix = append(p.changes, c), min(p.stored, c.Offset), 0
	p.log = slices.DeleteFunc(p.log, func(m *message) bool { return m.offset >= c.Offset })
	next := math.MaxInt
	for _, other := range r.changes {
		if other.Partition == c.Partition && other.Life > c.Life {
			next = min(next, other.Life)
		}
	}
	for len(p.later) > 0 && p.later[0].life < next {
		p.log, p.later = append(p.log, p.later[0]), p.later[1:]
	}
}

// worth returns the offset in today's log from which a commit has the next owner
// read. A commit that names a former log says so, and is worth no more than what is left of that.
func (p *partition) worth(c *Commit) int64 {
	offset := c.Offset
	for _, change := range p.changes {
		if change.TopicID != [16]byte{} && change.TopicID == c.TopicID || c.Epoch >= 0 && c.Epoch <= change.Epoch && change.TopicID == [16]byte{} {
			offset = min(offset, change.Offset)
		}
	}
	return offset
}

func (r *replay) erase(id Partition) {
	p := r.partition(id)
	p.erasures++
	p.stored = 0
	p.storedAt = 0
}

func (r *replay) sought(ref Ref) {
	p := r.partition(ref.Partition)
	p.seeks = append(p.seeks, ref.Offset)
	for _, m := range p.log {
		m.skipped = m.skipped || m.offset < ref.Offset
	}
}

func (r *replay) assigned(a assignment) {
	t := r.turns[a.generation]
	if t == nil { // a static member's successor may share its generation
		t = &turn{sent: map[Partition]int64{}, begun: map[Partition]map[int64]bool{}}
		r.turns[a.generation] = t
	}
	for _, p := range a.partitions {
		t.sent[p], r.holders[holding{a.consumer, p}] = -1, t
		if t.begun[p] == nil {
			t.begun[p] = map[int64]bool{}
		}
	}
}

func (r *replay) revoked(t *turn, partitions []Partition) {
	t.regained = slices.DeleteFunc(t.regained, func(p Partition) bool { return slices.Contains(partitions, p) })
	for _, p := range t.leaving {
		if !slices.Contains(partitions, p) && !slices.Contains(t.regained, p) {
			t.regained, r.Unclean = append(t.regained, p), r.Unclean+1
		}
	}
	t.leaving, t.drained = append(t.leaving, partitions...), append(t.drained, partitions...)
}

func (r *replay) released(g Generation, partitions []Partition) {
	t := r.turns[g]
	// One request may tell of two ends: a drain's, and the session's after that.
	uncleanEnds := map[bool]bool{}
	for _, p := range partitions {
		if len(t.begun[p]) > 0 {
			uncleanEnds[slices.Contains(t.leaving, p)] = true
		}
		t.open -= len(t.begun[p])
		delete(t.begun, p)
	}
	t.leaving = slices.DeleteFunc(t.leaving, func(p Partition) bool { return t.begun[p] == nil })
	r.Unclean += len(uncleanEnds)
}

func (r *replay) sent(c *Commit) {
	r.Commits++
	r.sentAt[c] = r.step
	p := r.partition(c.Partition)
	if slices.Contains(p.seeks, c.Offset) {
		p.soughtAt = r.step
	}
	for p.prefix < len(p.log) && !p.log[p.prefix].owed() {
		p.prefix++
	}
	switch {
	case p.prefix == len(p.log), p.log[p.prefix].offset >= p.worth(c), c.Offset == p.seed && c.Offset == p.stored:
	case p.storedAt == 0:
		r.violate(NoSkip, "the start position %v passes offset %d, which is not settled", *c, p.log[p.prefix].offset)
	default:
		r.violate(NoLoss, "the commit %v passes offset %d, which is not settled", *c, p.log[p.prefix].offset)
	}

	t := r.turns[c.Generation]
	if t == nil || t.begun[c.Partition] == nil {
		r.violate(NoRegression, "the commit %v is of a partition that is not assigned in its generation", *c)
		return
	}
	// A member that gets a partition back begins again at what is stored, below a last commit that has failed.
	regained := slices.Contains(t.drained, c.Partition) && c.Offset == p.stored
	if c.Offset < t.sent[c.Partition] && !regained && !r.rules.Rewound && !slices.Contains(p.seeks, c.Offset) {
		r.violate(NoRegression, "the commit %v follows one of offset %d", *c, t.sent[c.Partition])
	}
	t.sent[c.Partition] = c.Offset
}

func (r *replay) stored(c *Commit) {
	p := r.partition(c.Partition)
	switch {
	case c.Offset >= p.stored, r.rules.Rewound:
	case slices.Contains(p.seeks, c.Offset), p.storedSentAt < p.soughtAt: // a seek, or what follows one that an older commit has overwritten
	case r.sentAt[c] < p.storedAt:
		r.LateCommits++
		for _, m := range p.log {
			if c.Offset <= m.offset && m.offset < p.stored {
				r.setBack++
			}
		}
	default:
		r.violate(NoRegression, "the commit %v was sent after offset %d was stored", *c, p.stored)
	}
	r.store(Ref{Partition: c.Partition, Offset: p.worth(c)})
	p.storedSentAt = r.sentAt[c]
	if t := r.turns[c.Generation]; t != nil {
		begun := t.begun[c.Partition]
		t.open -= len(begun)
		maps.DeleteFunc(begun, func(offset int64, _ bool) bool { return offset < c.Offset })
		t.open += len(begun)
	}
}

func (r *replay) store(ref Ref) {
	p := r.partition(ref.Partition)
	p.stored, p.storedAt = ref.Offset, r.step
}

func (r *replay) isolated(stuck Partition, written map[Ref]time.Time, before time.Time) {
	for ref, at := range written {
		if ref.Partition == stuck || !at.Before(before) {
			continue
		}
		r.Isolated++
		if r.partitions[ref.Partition].stored <= ref.Offset {
			r.violate(Isolation, "%v is not committed after %v, while %v is stuck", ref, r.now.Sub(at), stuck)
		}
	}
}

func (r *replay) conclude() {
	for _, t := range r.turns {
		if t.window() > 0 {
			r.Unclean++
		}
		if t.open > t.window() { // a drain has ended by itself, and the broker never heard of it
			r.Unclean++
		}
	}
	if bound := r.Unclean*r.rules.Window + r.setBack; r.rules.Window > 0 && r.Repeated > bound {
		r.violate(Bounds, "%d messages were repeated; %d unclean generations and %d late commits allow %d", r.Repeated, r.Unclean, r.LateCommits, bound)
	}
	if !r.rules.Complete {
		return
	}
	for id, p := range r.partitions {
		for _, m := range p.log {
			if m.owed() {
				r.Lost++
				r.violate(Progress, "%v was never settled", Ref{id, m.offset, m.life})
			}
		}
		if n := len(p.log); n > 0 && p.stored <= p.log[n-1].offset {
			r.violate(Progress, "%v is committed at %d, short of its last message at %d", id, p.stored, p.log[n-1].offset)
		}
	}
	for _, l := range r.lanes {
		if r.rules.Fenced && l.lastWritten != nil && l.lastWritten != l.newest && !l.newest.erased {
			r.violate(LaneOrder, "a lane was left at offset %d, though it goes on to %d", l.lastWritten.offset, l.newest.offset)
		}
	}
}
