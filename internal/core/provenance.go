package core

import (
	"sort"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/spans"
)

// A provenance is the log from which a batch has one of its Extents.
type provenance struct {
	topicID   record.TopicID
	committed int64 // at the dispatch

	epoch  int32         // of its first message
	later  record.Epochs // seldom any
	gapped []spans.Span  // the Covers that have more than their message, in order
}

// A Location is where a batch has a message from.
type Location struct {
	TopicID   record.TopicID
	Committed int64 // at the dispatch
	Epoch     int32 // of the leader that wrote it
	// Cover is its offset, and those beside it that were read and had nothing to deliver.
	Cover spans.Span
}

func provenanceOf(l *lease, runs []Run) provenance {
	p := provenance{topicID: l.topicID, committed: l.committed, epoch: runs[0].block.LeaderEpoch}
	for i, r := range runs {
		if i > 0 && r.block.LeaderEpoch != runs[i-1].block.LeaderEpoch {
			p.later.Add(r.first(), r.block.LeaderEpoch)
		}
		if !r.hasGaps() {
			continue
		}
		for m := range r.singles {
			if m.hasGaps() {
				p.gapped = append(p.gapped, m.wideCover())
			}
		}
	}
	return p
}

// wideCover is cover with the empty blocks that came just before.
func (r Run) wideCover() spans.Span {
	cover := r.cover()
	if r.from == 0 {
		cover.From = r.block.emptyFrom
	}
	return cover
}

func (r Run) hasGaps() bool {
	cover := r.wideCover()
	return cover.To-cover.From > int64(r.Len())
}

// noteGap follows the blocks that have no message. It returns where those just before b began.
// What retention has deleted is no such gap: it did hold messages.
func (l *lease) noteGap(b *record.Block) (emptyFrom int64) {
	emptyFrom = b.Span.From
	if l.gap.To == b.Span.From {
		emptyFrom = l.gap.From
	}
	if b.Len() == 0 && !b.Reset {
		l.gap = spans.Span{From: emptyFrom, To: b.Span.To}
	}
	return emptyFrom
}

// Locate reports false for a message outside b's Extents. Any goroutine may call it.
func (b *Batch) Locate(id record.Partition, offset int64) (Location, bool) {
	for i, e := range b.Extents {
		if e.Partition == id && e.First <= offset && offset <= e.Last {
			return b.provenance[i].locate(offset), true
		}
	}
	return Location{}, false
}

func (p *provenance) locate(offset int64) Location {
	at := Location{TopicID: p.topicID, Committed: p.committed, Epoch: p.epoch, Cover: spans.Span{From: offset, To: offset + 1}}
	if len(p.later) > 0 && offset >= p.later[0].Offset {
		at.Epoch, _ = p.later.At(offset)
	}
	i := sort.Search(len(p.gapped), func(i int) bool { return p.gapped[i].To > offset })
	if i < len(p.gapped) && p.gapped[i].From <= offset {
		at.Cover = p.gapped[i]
	}
	return at
}
