package buffer

import (
	"math"
	"time"

	"github.com/kqbatch/kqbatch/accumulator"
)

// A Part is what one batch has of one partition. Its lanes stay busy, and its memory stays charged,
// until its messages are released.
type Part struct {
	Runs       []Run // in offset order; they never change
	Provenance Provenance

	partition *Partition
	taken     accumulator.Batch[Run]
	left      int            // messages that are not released
	perLane   map[uint64]int // the same, once some keys have been released before others
}

// Left returns the number of messages that are not released.
func (part *Part) Left() int { return part.left }

// Room is what a batch can still take.
type Room struct {
	count, bytes int
	Full         bool
}

// Cut takes a whole batch, of one lane if the oldest message's has enough. The partition must offer one.
func (b *Buffer) Cut(now time.Time, p *Partition) Part {
	taken, _ := p.lanes.Cut(now)
	return b.part(p, taken)
}

// Flush takes the oldest messages that a partition offers, up to a batch. It returns the room that is left.
func (b *Buffer) Flush(p *Partition) (Part, Room) {
	offer := p.lanes.Peek()
	room := Room{count: b.cfg.ChunkSize - offer.Count, bytes: math.MaxInt, Full: offer.Full}
	if b.cfg.ChunkBytes > 0 {
		room.bytes = b.cfg.ChunkBytes - offer.Bytes
	}
	taken, _ := p.lanes.Flush()
	return b.part(p, taken), room
}

// TopUp takes as many of the oldest messages that a partition offers as fit in room. It reports false if that is none.
func (b *Buffer) TopUp(p *Partition, room *Room) (Part, bool) {
	taken, load := p.lanes.Take(room.count, room.bytes)
	room.count -= load.Count
	room.bytes -= load.Bytes
	room.Full = load.Full
	if load.Count == 0 {
		return Part{}, false
	}
	return b.part(p, taken), true
}

func (b *Buffer) part(p *Partition, taken accumulator.Batch[Run]) Part {
	runs := Join(taken.Items)
	p.cutEnd = max(p.cutEnd, runs[len(runs)-1].Last()+1)
	p.lanes.parts++
	b.recount(p)
	if b.cfg.PerPartition {
		b.joinLine(p, false)
		b.noteCut(p)
	}
	return Part{Runs: runs, Provenance: provenanceOf(p, runs), partition: p, taken: taken, left: Count(runs)}
}

// Release takes back messages of a part, which are settled or dropped. Each must be released once.
// A lane is free as soon as its last message has been.
func (b *Buffer) Release(part *Part, runs []Run) {
	p := part.partition
	part.left -= Count(runs)
	switch {
	case part.left == 0 && part.perLane == nil:
		p.lanes.Release(part.taken)
	case b.cfg.KeyHash != nil:
		b.freeKeys(part, runs)
	}
	for _, r := range runs {
		b.free(r)
	}
	if part.left == 0 {
		p.lanes.parts--
		b.forgetLanes(p)
	}
}

func (b *Buffer) freeKeys(part *Part, runs []Run) {
	if part.perLane == nil {
		part.perLane = map[uint64]int{}
		for m := range Singles(part.Runs) {
			part.perLane[b.Lane(m)]++
		}
	}
	for m := range Singles(runs) {
		lane := b.Lane(m)
		part.perLane[lane]--
		if part.perLane[lane] == 0 {
			part.partition.lanes.Free(lane)
		}
	}
}
