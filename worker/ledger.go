package worker

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/source"
	"github.com/kqbatch/kqbatch/ordered"
)

// The ledger decides what is committed, and when. It is plain data.
//
// Why no commit passes an unsettled message:
//
//  1. An offset is below a partition's frontier only if its message is in a
//     dispatched batch, or there is no message to deliver (partition.cover).
//  2. A batch's checkpoint is the frontier at its dispatch (dispatch).
//  3. The queue releases a checkpoint only when that batch and all earlier ones
//     have finished, and only a settled batch finishes (finish).
//  4. A commit holds nothing but released checkpoints (next).
//
// One commit is in flight at a time, so commits do not overtake each other.
type ledger struct {
	cfg        *Config
	partitions []*partition // none void
	queue      *ordered.Queue[*partition]

	window [][]extent // batches whose messages the committed offsets have not all passed
	waived bool       // the queue may be holding back a waived checkpoint
	dirty  []*partition

	inFlight  []commitEntry
	lastSent  time.Time
	notBefore time.Time // after a failure
	// Until unsureUntil, a commit whose outcome is unknown may land and set an
	// offset back, so all offsets are sent again from time to time.
	unsureUntil, reassertAt time.Time
}

const (
	tick           = time.Second // between commits in default mode
	commitRetry    = 200 * time.Millisecond
	reassertPeriod = time.Second
	unsurePeriod   = time.Minute
)

type position = ordered.Position[*partition]

type commitEntry struct {
	partition *partition
	offset    int64
	pins      bool
}

// dispatch enters a batch into the queue and the window.
func (l *ledger) dispatch(runs []run) (*ordered.Ticket[*partition], []extent) {
	for _, r := range runs {
		p := r.block.partition
		p.cover(r.cover())
		p.waiting -= r.len()
		p.top = max(p.top, r.last()+1)
	}
	extents := extentsOf(runs)
	checkpoint := make([]position, len(extents))
	for i, e := range extents {
		checkpoint[i] = position{Partition: e.partition, Offset: e.partition.frontier}
	}
	l.window = append(l.window, extents)
	return l.queue.Dispatch(checkpoint...), extents
}

// skip enters a stretch of the log that has nothing to deliver.
func (l *ledger) skip(r run) {
	p := r.block.partition
	if p.finished != nil && !r.block.Reset {
		p.finished.settled.Add(r.cover())
	}
	before := p.frontier
	if p.cover(r.cover()); p.frontier > before {
		l.queue.Skip(position{Partition: p, Offset: p.frontier})
	}
}

// finish enters a settled batch.
func (l *ledger) finish(b *batch) {
	if l.cfg.SkipFinished {
		for _, r := range b.Items {
			r.block.partition.finished.settled.Add(r.cover())
			if b.outcome != waived {
				l.touch(r.block.partition)
			}
		}
	}
	if b.outcome == waived {
		l.queue.Waive(b.ticket)
		l.waived = true
	} else {
		l.queue.Finish(b.ticket)
	}
}

// touch lists p for the next commit.
func (l *ledger) touch(p *partition) {
	if !p.dirty {
		p.dirty = true
		l.dirty = append(l.dirty, p)
	}
}

// pin has p committed before any more of it is admitted.
func (l *ledger) pin(p *partition) {
	p.pinning = true
	l.touch(p)
}

// replace voids old in favour of its successor.
func (l *ledger) replace(old, successor *partition) {
	old.void = true
	l.partitions[slices.Index(l.partitions, old)] = successor
	l.pin(successor)
	l.freeSlots()
}

func (l *ledger) windowFull() bool { return len(l.window) >= l.cfg.Window }

func (l *ledger) pending() bool { return len(l.dirty) > 0 || l.queue.Ready() }

// idle reports whether all that can be committed has been.
func (l *ledger) idle() bool { return l.inFlight == nil && !l.pending() }

// doubt starts the period in which a commit may land late.
func (l *ledger) doubt(now time.Time) {
	l.unsureUntil, l.reassertAt = now.Add(unsurePeriod), now.Add(reassertPeriod)
}

// reassert lists every partition, if a commit is in doubt.
func (l *ledger) reassert(now time.Time) {
	if l.reassertAt = (time.Time{}); now.Before(l.unsureUntil) {
		l.reassertAt = now.Add(reassertPeriod)
		for _, p := range l.partitions {
			l.touch(p)
		}
	}
}

// nextReassert counts from the last answer, so that slow commits still leave
// the ledger idle in between, and a drain can end.
func (l *ledger) nextReassert() (time.Time, bool) {
	return l.reassertAt, !l.reassertAt.IsZero() && l.inFlight == nil
}

// advance does what time and a full window call for.
func (l *ledger) advance(now time.Time) {
	if at, ok := l.nextReassert(); ok && !now.Before(at) {
		l.reassert(now)
	}
	if l.waived && l.windowFull() { // or a window of waived batches would never drain
		l.queue.Skip()
		l.waived = false
	}
}

// dueAt returns when the next commit should be sent, if there is one to send.
func (l *ledger) dueAt(draining bool) (time.Time, bool) {
	if l.inFlight != nil || !l.pending() {
		return time.Time{}, false
	}
	urgent := l.cfg.Eager || draining || 2*len(l.window) >= l.cfg.Window ||
		slices.ContainsFunc(l.dirty, func(p *partition) bool { return p.pinning })
	if urgent {
		return l.notBefore, true
	}
	return l.lastSent.Add(tick), true
}

// next returns the positions to commit, in order, or none if nothing has changed.
// Each offset and its metadata are one snapshot.
func (l *ledger) next(now time.Time) []source.Position {
	for p, offset := range l.queue.Take() {
		if offset > p.due {
			p.due = offset
			l.touch(p)
		}
	}
	slices.SortFunc(l.dirty, func(a, b *partition) int { return a.id.Compare(b.id) })
	positions := make([]source.Position, 0, len(l.dirty))
	for _, p := range l.dirty {
		if p.dirty = false; !p.void {
			l.inFlight = append(l.inFlight, commitEntry{p, p.due, p.pinning})
			positions = append(positions, source.Position{Partition: p.id, Offset: p.due, Metadata: p.finished.encode(p.id, p.due)})
		}
	}
	l.dirty, l.lastSent = l.dirty[:0], now
	return positions
}

// answer applies the result of the commit in flight.
func (l *ledger) answer(now time.Time, err error) {
	for _, e := range l.inFlight {
		if err != nil {
			l.touch(e.partition)
			continue
		}
		e.partition.committed = e.offset
		e.partition.pinning = e.partition.pinning && !e.pins
	}
	if l.inFlight = nil; err != nil {
		l.notBefore = now.Add(commitRetry)
		l.doubt(now)
	} else if !l.reassertAt.IsZero() {
		l.reassertAt = now.Add(reassertPeriod)
	}
	l.freeSlots()
}

func (l *ledger) freeSlots() {
	l.window = slices.DeleteFunc(l.window, func(extents []extent) bool {
		return !slices.ContainsFunc(extents, func(e extent) bool { return e.partition.committed <= e.last && !e.partition.void })
	})
}
