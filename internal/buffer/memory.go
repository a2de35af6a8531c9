package buffer

import (
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// memory is the account of BufferBytes.
type memory struct {
	bytes int
	// trickle is the part of bytes that came on FetchCredit.Trickle. It has an eighth of
	// BufferBytes to itself, so that backlogs do not keep a quiet partition waiting.
	trickle   int
	tier      tier // as the fetcher last heard
	trickling bool // the same
	sawLarge  bool // a large block has come, at some time
	stuckOnes []*Partition

	turnedSparse int // bytes of blocks: see compact.go
}

// A tier is how full the buffer is. A partition gets blocks only below its own ceiling, so each
// need leaves room for the more urgent ones.
type tier int

const (
	unknownTier tier = iota
	lowTier
	aheadTier   // from a half: no reading ahead
	stuckTier   // from three quarters: nothing for a stuck partition
	backlogTier // from seven eighths: only a trickle, unless the partition is the only one
	fullTier
)

// readAhead is the most that an inbox is filled to, as a multiple of BufferLen.
const readAhead = 4

// Bytes returns the memory that the open partitions hold.
func (b *Buffer) Bytes() int { return b.bytes }

// spareBytes returns the free memory in whole quarters, so that it seldom changes. Lean mode has promised its own.
func (b *Buffer) spareBytes() int {
	if b.lean.on {
		return 0
	}
	quarter := max(b.cfg.BufferBytes/4, 1)
	return max(b.cfg.BufferBytes-b.bytes-1, 0) / quarter * quarter
}

func (b *Buffer) currentTier() tier {
	free := b.cfg.BufferBytes - b.bytes
	eighth := b.cfg.BufferBytes / 8
	switch {
	case free <= 0:
		return fullTier
	case free <= eighth:
		return backlogTier
	case free <= 2*eighth:
		return stuckTier
	case free <= 4*eighth:
		return aheadTier
	}
	return lowTier
}

// ceiling returns the tier at which a partition gets no more blocks.
func (b *Buffer) ceiling(stuck, ahead bool) tier {
	switch {
	case len(b.partitions) == 1:
		return fullTier
	case ahead:
		return aheadTier
	case stuck:
		return stuckTier
	}
	return backlogTier
}

// Full reports whether a partial batch has no room to grow: that of a healthy partition, and that
// of a stuck one.
func (b *Buffer) Full() (healthy, stuck bool) {
	if b.hasLargeBatches() { // which wait in Kafka instead
		return false, false
	}
	tier := b.currentTier()
	healthy = b.roomIn(&b.healthy) <= 0 || tier >= b.ceiling(false, false)
	stuck = b.roomIn(&b.stuck) <= 0 || tier >= b.ceiling(true, false)
	return healthy, stuck
}

// reviewCredits tells the fetcher what has changed.
func (b *Buffer) reviewCredits() {
	tier := b.currentTier()
	trickling := tier >= backlogTier && len(b.partitions) > 1 && b.trickle < b.cfg.BufferBytes/8
	if tier != b.tier || trickling != b.trickling {
		b.tier = tier
		b.trickling = trickling
		for _, p := range b.partitions {
			b.reviewCredit(p)
		}
	}
	for _, p := range b.changed {
		p.changed = false
		b.reviewCredit(p)
	}
	clear(b.changed)
	b.changed = b.changed[:0]
}

func (b *Buffer) reviewCredit(p *Partition) {
	if p.number == 0 {
		return
	}
	credit := p.credit
	if credit.Stream != p.number {
		credit = source.FetchCredit{Partition: p.id, Stream: p.number, From: p.next, TopicID: p.topicID, Epoch: p.epochs.Before(p.next)}
	}
	credit = source.FetchCredit{Partition: p.id, Stream: credit.Stream, From: credit.From, TopicID: credit.TopicID, Epoch: credit.Epoch}
	if b.lean.on {
		b.leanCredit(p, &credit)
	} else {
		// A partition is fetched until it has overrun its end, which shows a position that the log does not have.
		finished := p.Exhausted() && p.overran
		credit.Degraded = p.status.Stuck || finished
		credit.Wanted = !finished && b.hasRoomFor(p)
		credit.Trickle = b.trickling && len(p.inbox) == 0 && !credit.Degraded
	}
	if credit != p.credit {
		p.credit = credit
		b.effects.Credits = append(b.effects.Credits, credit)
	}
}

func (b *Buffer) hasRoomFor(p *Partition) bool {
	switch {
	case p.status.Stopped, p.inboxed/readAhead >= b.cfg.BufferLen:
		return false
	case p.status.Stuck && (p.inboxed > 0 || p.large):
		return false
	}
	return b.tier < b.ceiling(p.status.Stuck, len(p.inbox) > 0 || p.shed)
}

// ToShed returns the partitions that should Rewind now, because others run short of memory. Outside
// lean mode, those are stuck ones. The room for large blocks is always short, and all the workers share it.
func (b *Buffer) ToShed() (partitions []*Partition) {
	if b.lean.on {
		return b.toEvict()
	}
	short := b.currentTier() >= backlogTier && len(b.partitions) > 1
	if !short && !b.sawLarge {
		return nil
	}
	for _, p := range b.stuckOnes {
		hasUncutLargeBlock := p.large && p.cutEnd <= p.lastBlock && p.lastBlock < p.next
		switch {
		case p.number == 0:
		case short && !p.shed && p.bytes > b.cfg.BufferBytes/len(b.partitions):
			p.shed = true
			partitions = append(partitions, p)
		case hasUncutLargeBlock:
			partitions = append(partitions, p)
		}
	}
	return partitions
}

func (b *Buffer) charge(p *Partition, bytes int) {
	if !p.closed {
		p.bytes += bytes
		b.bytes += bytes
	}
}

func (b *Buffer) chargeBlock(held *block, bytes int) {
	b.charge(held.partition, bytes)
	if held.Trickle {
		b.trickle += bytes
	}
}

// free gives up the memory of admitted messages.
func (b *Buffer) free(r Run) {
	b.charge(r.block.partition, -r.Len()*record.MessageSize)
	b.freeRecords(r.block, r.Len())
}

func (b *Buffer) freeRecords(held *block, n int) {
	wasSparse := held.sparse()
	held.unsettled -= n
	if held.sparse() && !wasSparse && b.cfg.KeyHash != nil {
		b.turnedSparse += held.Size()
	}
	if held.unsettled == 0 {
		b.chargeBlock(held, -held.Size())
		b.Discard(held.Block)
	}
}
