package buffer

import (
	"math"

	"github.com/kqbatch/kqbatch/internal/record"
)

// A sample sums up the latest blocks of a partition, or of all. It tells what unread messages are likely to take.
type sample struct {
	messages, offsets float64
	memory            float64
	payload           float64 // what ChunkBytes counts; 0 if that is not set
}

// sampleLen is about how many messages a sample covers.
const sampleLen = 10_000

func (s *sample) add(other sample) {
	kept := sampleLen / (sampleLen + other.messages)
	s.messages = kept*s.messages + other.messages
	s.offsets = kept*s.offsets + other.offsets
	s.memory = kept*s.memory + other.memory
	s.payload = kept*s.payload + other.payload
}

// measure learns from a block that has just been received.
func (b *Buffer) measure(p *Partition, held *block) {
	p.fill.end = max(held.Readable, held.Span.To)
	if held.Len() == 0 {
		return
	}
	seen := sample{
		messages: float64(held.Len()),
		offsets:  float64(held.Span.To - held.Span.From),
		memory:   float64(held.Size() + held.Len()*record.MessageSize),
	}
	if b.cfg.ChunkBytes > 0 {
		seen.payload = float64(Run{held, 0, held.Len()}.bytes())
	}
	p.fill.sample.add(seen)
	b.lean.sample.add(seen)
}

// An estimate is what one message is likely to take, and how many make a batch.
type estimate struct {
	offsets, memory, payload float64
	batchLen                 float64
}

func (e estimate) batchMemory() float64 { return e.batchLen * e.memory }

func (b *Buffer) estimateOf(s sample) estimate {
	if s.messages == 0 {
		return estimate{offsets: 1, memory: record.MessageSize, batchLen: float64(b.cfg.ChunkSize)}
	}
	e := estimate{s.offsets / s.messages, s.memory / s.messages, s.payload / s.messages, float64(b.cfg.ChunkSize)}
	if e.payload > 0 {
		e.batchLen = min(e.batchLen, math.Ceil(float64(b.cfg.ChunkBytes)/e.payload))
	}
	return e
}

// estimate judges a partition that has had no message by the others.
func (b *Buffer) estimate(p *Partition) estimate {
	if p.fill.sample.messages == 0 {
		return b.estimateOf(b.lean.sample)
	}
	return b.estimateOf(p.fill.sample)
}

// missing returns how many more offsets p is likely to need for so many whole batches.
func (b *Buffer) missing(p *Partition, batches int) int64 {
	if p.Replaying() {
		return p.ranges[0].To - p.next
	}
	e := b.estimate(p)
	have := p.lanes.Total()
	messages := float64(batches*b.cfg.ChunkSize - have.Count)
	if e.payload > 0 {
		messages = min(messages, math.Ceil((float64(batches)*float64(b.cfg.ChunkBytes)-float64(have.Bytes))/e.payload))
	}
	return int64(math.Ceil((messages - float64(p.inboxed)) * e.offsets))
}

// memoryFor returns what so many of p's offsets are likely to take.
func (b *Buffer) memoryFor(p *Partition, offsets int64) int {
	e := b.estimate(p)
	return int(min(float64(max(offsets, 0))/e.offsets*e.memory, math.MaxInt64/(4*maxFills)))
}
