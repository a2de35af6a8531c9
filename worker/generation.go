package worker

import (
	"context"
	"hash/maphash"
	"strconv"
	"time"

	"github.com/kqbatch/kqbatch/accumulator"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/source"
	"github.com/kqbatch/kqbatch/ordered"
)

// A generation is the worker's loop between two rebalances. Its buffer, batches
// and queue end with it.
type generation struct {
	*Worker
	src        source.Generation
	number     int32
	partitions map[record.Partition]*partition
	intake     intake
	ledger     ledger
	drain      drain

	// Batches watch these two. Whether one was cut short is decided from them,
	// never from the error that its call returned.
	work       context.Context // the processor's context
	cancelWork context.CancelFunc
	steady     context.Context // ends when a drain begins
	unsettle   context.CancelFunc

	running int // of this generation's batches
	answers chan error
}

// consume runs one generation. It returns an error if the end was not clean.
func (w *Worker) consume(stop, work context.Context, src source.Generation) error {
	g := &generation{Worker: w, src: src, partitions: map[record.Partition]*partition{}, answers: make(chan error, 1)}
	g.ledger = ledger{cfg: &w.cfg, queue: ordered.New[*partition](), lastSent: time.Now()}
	g.intake = intake{cfg: &w.cfg, waiting: w.waiting, ledger: &g.ledger}
	g.work, g.cancelWork = context.WithCancel(work)
	g.steady, g.unsettle = context.WithCancel(g.work)
	assignment := src.Assignment()
	g.adopt(assignment)
	w.monitor.begin(assignment)
	w.log.Info("joined the group", "generation", g.number, "partitions", len(g.partitions))
	g.announce(assignment, func(h Hooks) func(AssignmentEvent) { return h.OnAssigned }, false)

	commits, cancelCommits := context.WithCancel(work)
	err := g.loop(stop, commits)
	g.cancelWork()
	cancelCommits()
	if g.ledger.inFlight != nil {
		g.answer(<-g.answers)
	}
	g.intake.dropWaiting(every)
	w.monitor.end()
	g.announce(assignment, func(h Hooks) func(AssignmentEvent) { return h.OnRevoked }, closed(src.Lost()))
	return err
}

func (g *generation) adopt(assignment source.Assignment) {
	g.number = assignment.Generation
	for _, pos := range assignment.Positions {
		p := g.newPartition(pos.Partition, pos.Offset)
		g.ledger.partitions = append(g.ledger.partitions, p)
		if p.finished != nil && pos.Metadata != "" {
			err := p.finished.inherit(pos, assignment.LogEnds)
			if err == nil {
				continue
			}
			g.ignoreMetadata(p, err)
		}
		// Spans that this member will replay must be erased first. If it crashed
		// half way, the next owner would skip the newer message of a key whose
		// older one was the last to be written.
		if resume.Ours(pos.Metadata) {
			g.ledger.pin(p)
		}
	}
	if assignment.Unsure {
		g.ledger.doubt(time.Now())
	}
}

func (g *generation) newPartition(id record.Partition, offset int64) *partition {
	p := &partition{id: id, frontier: offset, due: offset, committed: offset}
	p.lane = maphash.String(g.seed, id.Topic+"/"+strconv.Itoa(int(id.ID)))
	if g.cfg.SkipFinished {
		p.finished = newFinished(g.cfg.Ordering)
	}
	g.partitions[id] = p
	return p
}

func (g *generation) ignoreMetadata(p *partition, why error) {
	g.log.Warn("ignoring commit metadata; messages above the committed offset will be delivered",
		"topic", p.id.Topic, "partition", p.id.ID, "offset", p.committed, "reason", why)
}

// loop makes every decision that the state allows, then waits for one event.
// commits is cancelled by Stop's deadline, but not by the end of a drain's time.
func (g *generation) loop(stop, commits context.Context) error {
	alarm := newAlarm()
	defer alarm.timer.Stop()
	for {
		now := time.Now()
		if commits.Err() != nil {
			return nil // Stop reports its own deadline
		}
		if closed(g.src.Lost()) {
			return g.lost()
		}
		g.steer(stop, now, alarm)
		g.ledger.advance(now)
		g.dispatch(now, alarm)
		g.commit(commits, now, alarm)
		g.watchHead(now, alarm)
		g.monitor.publish(len(g.ledger.window), g.intake.bytes)
		if over, err := g.drained(now); over {
			return err
		}

		blocks, stopped, revoked := g.src.Blocks(), stop.Done(), g.src.Revoked()
		if g.drain.begun || g.intake.full() {
			blocks = nil
		}
		if g.drain.stopping {
			stopped = nil
		}
		if g.drain.revoked {
			revoked = nil
		}
		select {
		case b := <-blocks:
			g.receive(b)
		case b := <-g.done:
			g.finish(b)
		case err := <-g.answers:
			g.answer(err)
		case <-alarm.timer.C:
			alarm.at = time.Time{}
		case <-g.gate.changed:
		case <-stopped:
		case <-revoked:
		case <-g.src.Lost():
		case <-commits.Done():
		}
		for len(g.done) > 0 {
			g.finish(<-g.done)
		}
	}
}

func (g *generation) receive(b *record.Block) {
	p := g.partitions[b.Partition]
	if b.Reset && b.Span.From == b.Span.To {
		g.intake.dropInboxes(func(q *partition) bool { return q == p })
		g.intake.dropWaiting(func(r run) bool { return r.block.partition == p })
		g.ledger.replace(p, g.newPartition(p.id, b.Span.To))
		return
	}
	if p.finished != nil {
		if err := p.finished.see(b); err != nil {
			g.ignoreMetadata(p, err)
			g.ledger.pin(p)
		}
	}
	g.intake.receive(p, b)
}

// dispatch starts batches while there is a processor and a window slot for them.
func (g *generation) dispatch(now time.Time, alarm *alarm) {
	for g.intake.admit(now); g.waiting.Len() > 0 && g.canStart(); g.intake.admit(now) {
		cut, ok := g.cut(now)
		if !ok {
			if deadline, ok := g.waiting.Deadline(); ok {
				alarm.set(now, deadline)
			}
			return
		}
		cut.Items = joined(cut.Items)
		b := &batch{Batch: cut, g: g, started: now}
		b.ticket, b.extents = g.ledger.dispatch(cut.Items)
		g.running++
		g.monitor.add(b)
		g.calls.Add(1)
		go b.run()
	}
}

func (g *generation) canStart() bool {
	busy := len(g.monitor.running)
	if busy >= g.cfg.Processors || g.gate.paused() {
		return false
	}
	if !g.ledger.windowFull() {
		return true
	}
	// With nothing running and nothing to commit, only a waiting message can be
	// holding the window, and only running it will free a slot. A call that was cut
	// short may have that message's lane, so beside one there is a single try.
	return g.running == 0 && g.ledger.idle() && (busy == 0 || len(g.ledger.window) == g.cfg.Window)
}

func (g *generation) cut(now time.Time) (accumulator.Batch[run], bool) {
	if g.drain.begun || g.ledger.windowFull() { // only the oldest messages can free a slot
		return g.waiting.Flush()
	}
	cut, ok := g.waiting.Cut(now)
	if ok || !g.intake.blocked() {
		return cut, ok
	}
	if cut, ok = g.waiting.Flush(); ok && !g.warnedOnce {
		g.warnedOnce = true
		g.log.Warn("the buffer is full while a processor is idle, so batches go before they are full; raise BufferLen or BufferBytes for larger ones",
			"batch", count(cut.Items), "chunk_size", g.cfg.ChunkSize, "buffer_len", g.cfg.BufferLen, "buffered_bytes", g.intake.bytes)
	}
	return cut, ok
}

func (g *generation) finish(b *batch) {
	g.monitor.remove(b)
	g.waiting.Release(b.Batch)
	if b.stalled {
		g.log.Info("the stalled batch has ended", "offsets", describe(b.extents))
	}
	if b.g != g {
		return // its partitions have been through a rebalance; the next owner repeats it
	}
	g.running--
	for _, r := range b.Items {
		g.intake.release(r)
	}
	if b.outcome == cutShort {
		// No commit can pass it, so later work would only be repeated, and its
		// lanes must not run on without it.
		g.intake.dropInboxes(every)
		g.intake.dropWaiting(every)
		return
	}
	g.ledger.finish(b)
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// An alarm rings at the earliest time that it was set to since it last rang.
type alarm struct {
	timer *time.Timer
	at    time.Time
}

func newAlarm() *alarm {
	a := &alarm{timer: time.NewTimer(time.Hour)}
	a.timer.Stop()
	return a
}

func (a *alarm) set(now, at time.Time) {
	if a.at.IsZero() || at.Before(a.at) {
		a.at = at
		a.timer.Reset(at.Sub(now))
	}
}
