// Package buffer holds a worker's messages from their arrival until they are settled or dropped, and
// keeps their memory within BufferBytes.
//
//	fetched block → inbox → admitted to the partition's lanes → cut into a Part → released
//
// It knows nothing of commits. A message that it drops has not been cut, so no commit can pass it,
// and it is fetched again. memory.go says who may fetch, and admit.go who is admitted next. lean.go
// replaces the first of those while large batches of one partition make memory short.
package buffer

import (
	"container/list"
	"math"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/accumulator"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
	"github.com/kqbatch/kqbatch/internal/spans"
)

// Config is validated.
type Config struct {
	ChunkSize, ChunkBytes  int
	BufferLen, BufferBytes int
	FlushInterval          time.Duration

	// ByPartition puts each partition into one lane. KeyHash, if it is set, gives each key one.
	// Two keys that collide only wait for each other.
	ByPartition bool
	KeyHash     func(key []byte) uint64
	// Serial says that only one batch of a partition is out at a time, so that no lane need wait.
	Serial bool
	// PerPartition says that no batch mixes partitions. Each may then have a whole batch admitted,
	// whatever BufferLen is.
	PerPartition bool
}

// A Buffer is not safe for concurrent use.
type Buffer struct {
	cfg        Config
	partitions []*Partition // that are open
	lanes      map[record.Partition]*lanes
	streams    uint64 // the last number given to a stream

	healthy, stuck class
	inboxes        int // partitions that have one

	memory
	lean    lean
	changed []*Partition // whose credit is to be reviewed
	effects Effects
	spare   Effects
}

// Effects is what the caller must pass on.
type Effects struct {
	Credits []source.FetchCredit
	Freed   []*record.Block // nothing refers to their records any more
	Spare   int             // bytes that the fetcher may borrow: see source.Session
}

// New returns an empty buffer.
func New(cfg Config) *Buffer { return &Buffer{cfg: cfg, lanes: map[record.Partition]*lanes{}} }

// A Status is what the buffer must know of a partition.
type Status struct {
	Stuck   bool // it may keep what it is given for a long time
	Stopped bool // no call may start, so nothing is fetched
	Blocked bool // nothing may be admitted yet
}

// A Partition is the messages of one ownership of a partition.
type Partition struct {
	id      record.Partition
	status  Status
	closed  bool
	changed bool
	stream

	since   time.Time     // if it is set, the first messages count as waiting from then
	inbox   []*block      // received, and not wholly admitted
	inboxed int           // messages in it
	turn    *list.Element // among those that wait for admission
	settled spans.Set     // what an earlier owner has done, which is not admitted
	lanes   *lanes
	counted int   // its part of class.admitted
	cutEnd  int64 // the end of the highest message that has been cut

	ranges    []Range // that it has yet to cut or skip
	rangesEnd int64   // of those that it began with

	bytes int
	shed  bool // since it became stuck
	fill  fill
}

// A stream is how far a partition has been fetched.
type stream struct {
	number  uint64             // blocks of any other are stale; 0 once it is closed
	credit  source.FetchCredit // as the fetcher last heard
	topicID record.TopicID
	epochs  record.Epochs // from the last commit on

	next      int64      // the end of what has been received
	gap       spans.Span // the latest blocks in a row that had no message
	lagging   bool       // the log had more than that
	stopAt    int64      // nothing from here on is delivered
	overran   bool       // the log has been seen to go on past stopAt
	expiredTo int64      // what retention has deleted below this is counted, even if it is fetched again
	large     bool       // its last block with messages was a large one,
	lastBlock int64      // and began here,
	lastTime  time.Time  // and ended with this timestamp
}

// lanes has a partition's admitted messages, and knows which of its lanes are busy. It outlasts a
// Partition while a call that was cut short is still running, so the next one keeps the order.
type lanes struct {
	*accumulator.Accumulator[Run]
	parts int  // that were cut from it, and are not wholly released
	open  bool // a Partition has it
}

// NoEnd is the stopAt of a partition that is read for ever.
const NoEnd = math.MaxInt64

// Open starts to fetch a partition from a position, up to stopAt.
func (b *Buffer) Open(pos source.Position, stopAt int64) *Partition {
	b.streams++
	p := &Partition{id: pos.Partition, lanes: b.openLanes(pos.Partition)}
	p.fill.lean = b.lean.on
	p.stream = stream{number: b.streams, topicID: pos.TopicID, epochs: record.EpochsBefore(pos.Epoch), next: pos.Offset, stopAt: stopAt}
	b.partitions = append(b.partitions, p)
	b.tier = unknownTier // a lone partition has other limits
	b.markChanged(p)
	return p
}

func (b *Buffer) openLanes(id record.Partition) *lanes {
	if b.lanes[id] == nil {
		limits := accumulator.Config[Run]{
			Count: b.cfg.ChunkSize, Wait: b.cfg.FlushInterval, Bytes: b.cfg.ChunkBytes,
			Size: Run.bytes, Weight: Run.Len, Split: Run.split,
		}
		if ordered := b.cfg.ByPartition || b.cfg.KeyHash != nil; ordered && !b.cfg.Serial {
			limits.Lane = b.Lane
		}
		b.lanes[id] = &lanes{Accumulator: accumulator.New(limits)}
	}
	b.lanes[id].open = true
	return b.lanes[id]
}

func (b *Buffer) forgetLanes(p *Partition) {
	if p.lanes.parts == 0 && !p.lanes.open {
		delete(b.lanes, p.id)
	}
}

// Lane returns the lane of a single message within its partition, or 0 for none.
func (b *Buffer) Lane(m Run) uint64 {
	if b.cfg.ByPartition {
		return 1
	}
	if b.cfg.KeyHash == nil {
		return 0
	}
	key := m.block.Key(m.from)
	if key == nil {
		return 0
	}
	return b.cfg.KeyHash(key) | 1
}

// Close drops all that partitions have not had cut. Their Parts must still be released, but no
// longer count against BufferBytes.
func (b *Buffer) Close(partitions ...*Partition) {
	for _, p := range partitions {
		b.DropUncut(p)
		b.CloseStream(p)
		b.SetStatus(p, Status{})
		b.setFill(p, parked)
		b.bytes -= p.bytes
		p.closed = true
		p.lanes.open = false
		b.forgetLanes(p)
	}
	b.partitions = slices.DeleteFunc(b.partitions, func(p *Partition) bool { return p.closed })
	b.tier = unknownTier
}

// SetStatus takes a partition's new status.
func (b *Buffer) SetStatus(p *Partition, status Status) {
	if status == p.status || p.closed {
		return
	}
	if status.Stuck != p.status.Stuck {
		b.changeClass(p)
	}
	p.status = status
	if status.Blocked {
		b.leaveLine(p)
	} else {
		b.joinLine(p, false)
	}
	b.markChanged(p)
}

func (b *Buffer) markChanged(p *Partition) {
	if !p.changed {
		p.changed = true
		b.changed = append(b.changed, p)
	}
}

// Effects returns what has come about since the last call. The result is valid until the next.
func (b *Buffer) Effects() Effects {
	b.grantFills()
	b.reviewCredits()
	effects := b.effects
	effects.Spare = b.spareBytes()
	clear(b.spare.Freed)
	b.effects = Effects{Credits: b.spare.Credits[:0], Freed: b.spare.Freed[:0]}
	b.spare = effects
	return effects
}

// ID returns the partition's name.
func (p *Partition) ID() record.Partition { return p.id }

// Offer measures the admitted messages whose lane is free, and says when they are due to be flushed.
func (p *Partition) Offer() (accumulator.Load, time.Time) {
	offer := p.lanes.Peek()
	flushAt, _ := p.lanes.Deadline()
	switch {
	case p.Replaying():
		offer.Full = offer.Count > 0 && p.hasBatch()
		if offer.Full {
			return offer, flushAt
		}
	case !p.fill.lean || p.number == 0:
		return offer, flushAt
	case offer.Full || p.fill.state == fetched:
		return offer, p.fill.dueAt
	}
	return accumulator.Load{}, time.Time{}
}

// Waiting returns the number of admitted messages that have not been cut.
func (p *Partition) Waiting() int { return p.lanes.Len() }

// NextTime returns the timestamp of the first message that has not been cut. If that is still at the
// broker, the one before it stands in while there is a backlog. Otherwise it is zero.
func (p *Partition) NextTime() time.Time {
	if r, ok := p.lanes.Oldest(); ok {
		return r.Time()
	}
	for _, held := range p.inbox {
		if held.admitted < held.Len() {
			return held.Time(held.admitted)
		}
	}
	if p.lagging {
		return p.lastTime
	}
	return time.Time{}
}

// HasInbox reports whether anything waits to be admitted.
func (p *Partition) HasInbox() bool { return len(p.inbox) > 0 }

// Lagging reports whether the broker had more at the last block.
func (p *Partition) Lagging() bool { return p.lagging }

// Exhausted reports whether all that is to be delivered has been received.
func (p *Partition) Exhausted() bool { return p.next >= p.stopAt }

// StopAt returns the offset from which nothing is delivered.
func (p *Partition) StopAt() int64 { return p.stopAt }

// CutEnd returns the end of the highest message that has been cut, or 0.
func (p *Partition) CutEnd() int64 { return p.cutEnd }

// PartsOut returns the number of Parts that are not wholly released, also of earlier ownerships.
func (p *Partition) PartsOut() int { return p.lanes.parts }

// Position returns an offset together with the log that it belongs to. It forgets the epochs below
// that, so offsets must not fall from one call to the next.
func (p *Partition) Position(offset int64) source.Position {
	p.epochs.Forget(offset)
	return source.Position{Partition: p.id, TopicID: p.topicID, Offset: offset, Epoch: p.epochs.Before(offset)}
}

// Epochs says which leader wrote what has been received. The caller must not keep or change it.
func (p *Partition) Epochs() record.Epochs { return p.epochs }

// WaitingSince has the first messages that arrive count as waiting for a batch from an earlier time.
func (p *Partition) WaitingSince(since time.Time) { p.since = since }

// SkipSettled says which offsets an earlier owner has settled. Admit passes over those.
func (p *Partition) SkipSettled(settled spans.Set) { p.settled = slices.Clone(settled) }
