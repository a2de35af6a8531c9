package core

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/flow"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/retry"
	"github.com/kqbatch/kqbatch/internal/source"
	"github.com/kqbatch/kqbatch/internal/spans"
)

var (
	errSink    = errors.New("the sink is down")
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

// A plan fixes a run. Each character of a log is an offset: a key, '-' for a nil
// key, or ' ' for no message.
type plan struct {
	Config
	Flow    flow.Config
	Logs    []string
	Choices []uint32
	Renews  bool // each start position, as if it were an old commit
	// ShortOfEnds, unless it is negative, is how far before the end of each log fixEnds has the worker stop.
	ShortOfEnds int
}

// A tenure is the naive model of one ownership of a partition: one flag for each offset.
type tenure struct {
	id             record.Partition
	log            string
	settled, begun []bool
	live           bool
	credit         source.FetchCredit
	sent, next     int64
	committed      int64
}

type delivery struct {
	*tenure
	offset int64
}

type lane struct {
	id  record.Partition
	key byte
}

// A pending is an effect that has not been answered.
type pending struct {
	batch     *Batch
	kind      batchState
	messages  []delivery
	cancelled bool
}

// A world plays the broker, the sink and the edge, and learns only from effects.
type world struct {
	plan
	core      *Core
	limiter   *flow.Client
	blocks    map[*record.Block]*tenure // that are not freed
	now       time.Time
	stored    []source.Position
	tenures   []*tenure // the latest of each partition
	steps     []*pending
	owners    map[*Batch][]*tenure
	commit    []source.Position
	senders   []*tenure
	draining  bool
	heldUntil time.Time
	suspended uint32  // a bit for each partition
	seeks     []*Seek // that have yet to replace a tenure
	effects   uint32  // a checksum of them all
	decoder   *record.Decoder
	ends      map[record.Partition]int64

	halted     bool
	neighbour  *flow.Client  // of a second worker
	neighbours []flow.Permit // its calls
}

func (w *world) fixEnds() {
	if w.ShortOfEnds < 0 {
		return
	}
	w.ends = map[record.Partition]int64{}
	for i, log := range w.Logs {
		w.ends[w.stored[i].Partition] = int64(len(log) - w.ShortOfEnds)
	}
	w.core.SetEnds(w.ends)
}

func (w *world) end(id record.Partition) int64 {
	if w.ends != nil {
		return w.ends[id]
	}
	return int64(len(w.Logs[id.ID]))
}

// restart loses all but what the broker has stored.
func (w *world) restart() {
	next := newWorld(w.plan)
	next.stored, next.now, next.effects = w.stored, w.now, w.effects
	*w = *next
}

func newWorld(p plan) *world {
	p.Hash = func(key []byte) uint64 { return uint64(crc32.Checksum(key, castagnoli)) << 1 }
	p.TooManyBad = func(err error) error { return err }
	if p.Random == nil {
		p.Random = rand.New(rand.NewPCG(1, 1)).Uint64
	}
	p.Flow.Ceiling, p.ErrCrashed = p.Processors, errSink
	w := &world{plan: p, core: New(p.Config), limiter: flow.New(p.Flow).Client(func() {}), now: time.Unix(1e9, 0), decoder: record.NewDecoder(1 << 20)}
	w.neighbour = w.limiter.Client(func() {})
	w.owners, w.blocks = map[*Batch][]*tenure{}, map[*record.Block]*tenure{}
	for i := range p.Logs {
		w.stored = append(w.stored, source.Position{Partition: record.Partition{Topic: string(rune('a' + i/2)), ID: int32(i)}})
		w.tenures = append(w.tenures, &tenure{})
	}
	return w
}

func broken(guarantee, format string, args ...any) {
	panic(fmt.Sprintf("violated %q: %s", guarantee, fmt.Sprintf(format, args...)))
}

func (w *world) note(numbers ...int64) {
	for _, n := range numbers {
		w.effects = w.effects*16777619 ^ uint32(n)
	}
}

// begin starts a tenure from a position, whose ranges it may skip as an earlier one's work.
func (w *world) begin(pos source.Position) {
	i := pos.Partition.ID
	before := w.tenures[i]
	t := &tenure{id: pos.Partition, log: w.Logs[i], live: true, sent: pos.Offset, committed: pos.Offset}
	t.settled, t.begun = make([]bool, len(t.log)), make([]bool, len(t.log))
	payload := ranges(pos)
	for offset, key := range t.log {
		t.settled[offset] = key == ' ' || int64(offset) < pos.Offset || payload.Settled.Contains(int64(offset))
	}
	if p := w.core.byID[pos.Partition]; p != nil && p.cuts != nil { // what it has taken over
		for _, cut := range p.cuts.Open() {
			for offset := max(cut.From, pos.Offset); cut.Finished && offset < cut.To; offset++ {
				t.settled[offset] = before.settled[offset]
			}
		}
	}
	before.live, w.tenures[i] = false, t
}

func ranges(pos source.Position) resume.Payload {
	_, rest := resume.CutMarker(pos.Partition.Topic, pos.Partition.ID, pos.Metadata)
	payload, _ := resume.Decode(pos.Partition.Topic, pos.Partition.ID, rest)
	for _, cut := range cutsOf(pos) {
		if cut.Finished {
			payload.Settled.Add(spans.Span{From: cut.From, To: cut.To})
		}
	}
	return payload
}

func cutsOf(pos source.Position) []resume.Cut {
	stored, _ := resume.DecodeCuts(pos.Partition.Topic, pos.Partition.ID, pos.Metadata)
	return stored.List
}

func (w *world) suspend(partitions uint32) {
	w.suspended = partitions
	w.core.PausePartitions(func(p record.Partition) bool { return partitions>>p.ID&1 == 1 })
}

func (w *world) open(i int) {
	if !w.tenures[i].live && !w.draining {
		w.begin(w.stored[i])
		w.core.Open(w.now, source.Start{Position: w.stored[i], LogEnd: int64(len(w.Logs[i])), JustCommitted: !w.Renews})
	}
}

// reset says that partition i's log is another from an offset on.
func (w *world) reset(i int, offset int64) {
	t := w.tenures[i]
	if !t.live || t.credit.Stream == 0 || w.commit != nil {
		return
	}
	w.core.Fetched(w.now, &record.Block{Partition: t.id, Stream: t.credit.Stream, Reset: true, Span: spans.Span{From: offset, To: offset}})
	resumed := w.core.byID[t.id].offsets.Watermark()
	if resumed > offset || slices.Contains(t.settled[:resumed], false) {
		broken("no loss", "%v resumes at %d after a truncation to %d", t.id, resumed, offset)
	}
	w.stored[i] = source.Position{Partition: t.id, Offset: resumed}
	w.begin(w.stored[i])
}

// fetch sends up to n offsets of partition i, if the core wants them.
func (w *world) fetch(i, n int) bool {
	t := w.tenures[i]
	span := spans.Span{From: t.next, To: min(t.next+int64(n), int64(len(t.log)))}
	if t.live && t.credit.Lean {
		w.core.LogEnds([]source.End{{Partition: t.id, Offset: int64(len(t.log))}})
	}
	if !t.live || !t.credit.Wanted || span.From == span.To {
		return false
	}
	data, records := make([]byte, 61), 0
	for delta, key := range []byte(t.log[span.From:span.To]) {
		switch key {
		case ' ':
			continue
		case '-':
			data = append(data, 14, 0, 0, byte(2*delta), 1, 2, 'v', 0)
		default:
			data = append(data, 16, 0, 0, byte(2*delta), 2, key, 2, 'v', 0)
		}
		records++
	}
	data[16] = 2
	binary.BigEndian.PutUint64(data, uint64(span.From))
	binary.BigEndian.PutUint32(data[8:], uint32(len(data)-12))
	binary.BigEndian.PutUint32(data[23:], uint32(span.To-span.From-1))
	binary.BigEndian.PutUint32(data[57:], uint32(records))
	binary.BigEndian.PutUint32(data[17:], crc32.Checksum(data[21:], castagnoli))
	fetched := record.Fetched{Partition: t.id, Next: span.From, HighWaterMark: int64(len(t.log)), Readable: int64(len(t.log))}
	chunks, _ := fetched.Split(data, 1<<20, nil)
	block, err := w.decoder.Decode(chunks[0], span.From)
	if err != nil {
		panic(err)
	}
	block.Stream, t.next = t.credit.Stream, span.To
	w.blocks[block] = t
	w.core.Fetched(w.now, block)
	return true
}

func (m delivery) lane(order resume.Order) (l lane, ordered bool) {
	if key := m.log[m.offset]; order == resume.ByKey {
		return lane{m.id, key}, key != '-'
	}
	return lane{id: m.id}, order == resume.ByPartition
}

// answer ends step i. A call fails for the messages to which fault gives an error.
func (w *world) answer(i int, res Result, fault func(int, delivery) retry.Fault) {
	s := w.steps[i]
	w.steps = slices.Delete(w.steps, i, i+1)
	if s.kind == awaitingRate {
		w.core.RateWaited(w.now, s.batch)
		return
	}
	var done []int
	failedLanes := map[lane]bool{}
	writesNone := false
	for k, m := range s.messages {
		writesNone = writesNone || w.Repeatable && s.kind == calling && fault != nil && fault(k, m).Err != nil
	}
	for k, m := range s.messages {
		f := res.Fault
		if fault != nil {
			f = fault(k, m)
			if f.Err != nil {
				res.Outcome, res.Err = Failed, f.Err
			}
			res.Each = append(res.Each, f)
		}
		if l, ordered := m.lane(w.Order); f.Err != nil {
			failedLanes[l] = ordered
		} else if res.Outcome != NotCalled && res.Outcome != Fatal && !writesNone && (!failedLanes[l] || s.kind == givingUp) {
			done, m.settled[m.offset] = append(done, k), !s.cancelled
		}
	}
	if res.Err == nil {
		res.Each = nil
	}
	switch s.kind {
	case calling:
		if res.Throttled && !s.cancelled {
			w.heldUntil = w.now.Add(res.Hold)
		}
		w.core.Returned(w.now, s.batch, res)
	case givingUp:
		w.core.GaveUp(w.now, s.batch, done, res.Err)
	case awaitingBackoff:
		w.core.RetryAfter(w.now, s.batch, 300*time.Millisecond)
	default:
		w.core.Ended(s.batch)
	}
}

// acknowledge answers the commit in flight, and refuses the partitions in a bit set.
func (w *world) acknowledge(refuse uint32) bool {
	if w.commit == nil {
		return false
	}
	results := make([]source.CommitResult, len(w.commit))
	for k, pos := range w.commit {
		if t := w.senders[k]; refuse>>pos.Partition.ID&1 == 1 || !t.live {
			results[k] = source.CommitResult{Err: errSink, Refused: refuse>>8&1 == 1}
		} else {
			w.stored[pos.Partition.ID], t.committed = pos, pos.Offset
		}
	}
	w.commit, w.senders = nil, nil
	w.core.Committed(w.now, results)
	return true
}

// turn plays the edge between the core and the limiter.
func (w *world) turn(started func(*Batch)) *Ready {
	c := w.core
	w.limiter.Apply(w.now, c.Reports())
	c.Begin(w.now, w.limiter.State(w.now))
	for request, ok := c.NextRequest(w.now); ok; request, ok = c.NextRequest(w.now) {
		w.limiter.Apply(w.now, c.Reports())
		if request.GiveUps > 0 {
			c.AllowGiveUps(w.now, w.limiter.GiveUp(w.now, request.GiveUps))
		} else if permit, granted := w.limiter.Acquire(w.now, request.Call); granted {
			c.StartCall(w.now, permit)
			started(cmp.Or(c.calls.requested.batch, c.batches[len(c.batches)-1]))
		} else {
			c.Denied()
		}
	}
	ready := c.Finish(w.now)
	w.limiter.Apply(w.now, c.Reports())
	return ready
}

func count(yes bool) int {
	if yes {
		return 1
	}
	return 0
}

// advance takes the core's effects, and checks each as it comes.
func (w *world) advance() {
	ready := w.turn(w.checkStart)
	w.seeks = slices.DeleteFunc(w.seeks, func(s *Seek) bool {
		if s.moved {
			if skipped := slices.Index(w.tenures[s.partition.id.ID].settled[:s.Offset], false); s.direction == Backwards && skipped >= 0 {
				broken("no loss", "a seek backwards to %d passes offset %d", s.Offset, skipped)
			}
			w.begin(source.Position{Partition: s.partition.id, Offset: s.Offset})
		}
		return s.moved
	})
	for _, s := range ready.Sought {
		if s.Stored && w.stored[s.partition.id.ID].Offset != s.Offset {
			broken("no loss", "the seek to %d has returned with %v stored", s.Offset, w.stored)
		}
	}
	for _, s := range w.steps {
		s.cancelled = s.cancelled || slices.Contains(ready.Cancels, s.batch)
	}
	for _, d := range ready.Credits {
		t := w.tenures[d.Partition.ID]
		if d.Stream != t.credit.Stream && d.Stream != 0 {
			t.next = d.From
		}
		t.credit = d
		w.note(int64(d.Partition.ID), d.From, int64(count(d.Wanted)))
	}
	for _, permit := range ready.RateWaits {
		w.start(permit.Batch, awaitingRate, nil)
	}
	for _, call := range ready.Calls {
		w.checkCall(call, w.start(call.Batch, calling, call.Runs))
	}
	for _, giveUp := range ready.GiveUps {
		var runs []buffer.Run
		for _, m := range giveUp.Messages {
			runs = append(runs, m.Run)
		}
		if !w.CanGiveUp {
			broken("no loss", "messages are given up on, and nothing takes them")
		}
		w.start(giveUp.Batch, givingUp, runs)
	}
	for _, backoff := range ready.Backoffs {
		w.start(backoff.Batch, awaitingBackoff, nil)
	}
	for _, end := range ready.Ends {
		delete(w.owners, end.Batch)
		if w.AwaitEnd {
			w.start(end.Batch, ending, nil)
		}
	}
	if ready.Commit != nil {
		w.checkCommit(ready.Commit)
	}
	for _, b := range ready.Freed {
		delete(w.blocks, b)
		b.Release(true) // so that any later look at it panics
	}
	if r := ready.Released; r != nil {
		for _, id := range r.Partitions {
			w.tenures[id.ID].live = false
		}
		w.draining = false
	}
	w.checkState()
}

func (w *world) start(b *Batch, kind batchState, runs []buffer.Run) *pending {
	s := &pending{batch: b, kind: kind}
	if w.owners[b] == nil && kind != ending {
		w.owners[b] = slices.Clone(w.tenures)
	}
	for r := range buffer.Singles(runs) {
		id, offset := r.Partition(), r.First()
		m := delivery{w.owners[b][id.ID], offset}
		if !m.live || m.settled[offset] {
			broken("batches", "%v offset %d is settled, or its partition has ended", id, offset)
		}
		s.messages = append(s.messages, m)
		w.note(int64(kind), int64(id.ID), offset)
	}
	w.steps = append(w.steps, s)
	return s
}
