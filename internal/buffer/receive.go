package buffer

import (
	"time"

	"github.com/kqbatch/kqbatch/internal/alarm"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
	"github.com/kqbatch/kqbatch/internal/spans"
)

// A block is a record.Block that the buffer holds.
type block struct {
	*record.Block
	partition *Partition
	emptyFrom int64     // there is no message from here to the block
	since     time.Time // if it is set, its messages count as waiting from then, and not from their admission
	admitted  int       // records before this index have left the inbox
	unsettled int       // the block's memory is held until this is 0
}

// Expects reports whether a block is of the partition's present stream.
func (p *Partition) Expects(fetched *record.Block) bool { return p.number == fetched.Stream }

// Discard frees a block that is not wanted.
func (b *Buffer) Discard(fetched *record.Block) { b.effects.Freed = append(b.effects.Freed, fetched) }

// Add takes the next block of a partition. It reports whether any of that is below stopAt, and how
// many offsets it shows retention to have deleted.
func (b *Buffer) Add(now time.Time, p *Partition, fetched *record.Block) (kept bool, expired int64) {
	b.markChanged(p)
	if fetched.Span.To > p.stopAt {
		p.overran = true
		if p.Exhausted() {
			b.Discard(fetched)
			return false, 0
		}
		fetched.Clip(p.stopAt)
	}
	if fetched.Reset {
		expired = max(fetched.Span.To-max(fetched.Span.From, p.expiredTo), 0)
		p.expiredTo = fetched.Span.To
	}
	wasLagging := p.lagging
	held := &block{Block: fetched, partition: p, emptyFrom: p.noteGap(fetched), unsettled: fetched.Len()}
	p.epochs.Add(fetched.Span.From, fetched.LeaderEpoch)
	p.next = fetched.Span.To
	p.lagging = p.next < min(fetched.Readable, p.stopAt)
	if b.cfg.PerPartition {
		b.measure(p, held)
	}
	if b.mergeGap(p, fetched) {
		return true, expired
	}
	if fetched.Len() > 0 {
		held.since = p.since
		p.since = time.Time{}
		p.large = fetched.Large()
		p.lastBlock = fetched.Span.From
		p.lastTime = fetched.Time(fetched.Len() - 1)
		b.sawLarge = b.sawLarge || p.large
	}
	b.chargeBlock(held, fetched.Size())

	p.inbox = append(p.inbox, held)
	p.inboxed += fetched.Len()
	if len(p.inbox) == 1 {
		b.inboxes++
		trickle := !wasLagging && !p.lagging && fetched.Len() < b.cfg.ChunkSize
		if trickle { // which does not queue behind backlogs
			held.since = alarm.Earliest(held.since, now)
		}
		b.joinLine(p, trickle)
	}
	return true, expired
}

// mergeGap joins a block with no message to one before it. Such blocks count as no bytes, so they must not pile up.
func (b *Buffer) mergeGap(p *Partition, fetched *record.Block) bool {
	if fetched.Len() > 0 || len(p.inbox) == 0 {
		return false
	}
	last := p.inbox[len(p.inbox)-1]
	if last.Len() > 0 {
		return false
	}
	last.Span.To = fetched.Span.To
	last.Reset = last.Reset || fetched.Reset
	b.Discard(fetched)
	return true
}

// noteGap follows the blocks that have no message. It returns where those just before this one began.
// What retention has deleted is no such gap: it did hold messages.
func (p *Partition) noteGap(fetched *record.Block) (emptyFrom int64) {
	emptyFrom = fetched.Span.From
	if p.gap.To == fetched.Span.From {
		emptyFrom = p.gap.From
	}
	if fetched.Len() == 0 && !fetched.Reset {
		p.gap = spans.Span{From: emptyFrom, To: fetched.Span.To}
	}
	return emptyFrom
}

// CloseStream drops a partition's inbox, and has nothing more fetched for it.
func (b *Buffer) CloseStream(p *Partition) {
	b.dropInbox(p)
	if p.number != 0 {
		p.number = 0
		b.effects.Credits = append(b.effects.Credits, source.FetchCredit{Partition: p.id})
	}
}

func (b *Buffer) dropInbox(p *Partition) {
	if len(p.inbox) == 0 {
		return
	}
	first := p.inbox[0]
	p.next = first.Cover(first.admitted, first.Len()).From
	for _, held := range p.inbox {
		b.freeRecords(held, held.Len()-held.admitted)
	}
	p.inbox = nil
	p.inboxed = 0
	b.inboxEmptied(p)
}

// DropWaiting discards a partition's admitted messages from an offset on. No run has a message that
// has been cut inside it, so each lies wholly on one side of CutEnd.
func (b *Buffer) DropWaiting(p *Partition, from int64) {
	if p.closed { // its lanes may be its successor's by now
		return
	}
	p.lanes.DeleteFunc(func(r Run) bool {
		if r.First() < from {
			return false
		}
		p.next = min(p.next, r.Cover().From)
		b.free(r)
		return true
	})
	b.recount(p)
}

// DropUncut discards all of a partition that has not been cut. Its stream must be closed, now or next.
func (b *Buffer) DropUncut(p *Partition) {
	b.dropInbox(p)
	b.DropWaiting(p, 0)
}

// Rewind gives back what a partition has received above all that has been cut. If that is anything,
// it is fetched again, and Rewind says from where.
func (b *Buffer) Rewind(p *Partition) (from int64, again bool) {
	received := p.next
	b.dropInbox(p)
	b.DropWaiting(p, p.cutEnd)
	if p.next == received || p.number == 0 {
		return 0, false
	}
	b.streams++
	p.number = b.streams
	p.lagging = true
	return p.next, true
}
