package buffer

import (
	"sort"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/spans"
)

// A Provenance is the log from which a Part has its messages. It outlasts their bytes and never
// changes, so any goroutine may read it.
type Provenance struct {
	topicID record.TopicID
	epoch   int32         // of its first message
	later   record.Epochs // seldom any
	gapped  []spans.Span  // the Covers that have more than their message, in order
}

// A Location is where one message is from.
type Location struct {
	TopicID record.TopicID
	Epoch   int32 // of the leader that wrote it
	// Cover is its offset, and those beside it that were read and had nothing to deliver.
	Cover spans.Span
}

func provenanceOf(p *Partition, runs []Run) Provenance {
	from := Provenance{topicID: p.topicID, epoch: runs[0].block.LeaderEpoch}
	for i, r := range runs {
		if i > 0 && r.block.LeaderEpoch != runs[i-1].block.LeaderEpoch {
			from.later.Add(r.First(), r.block.LeaderEpoch)
		}
		if !r.hasGaps() {
			continue
		}
		for m := range r.Singles {
			if m.hasGaps() {
				from.gapped = append(from.gapped, m.wideCover())
			}
		}
	}
	return from
}

// wideCover is Cover with the empty blocks that came just before.
func (r Run) wideCover() spans.Span {
	cover := r.Cover()
	if r.from == 0 {
		cover.From = r.block.emptyFrom
	}
	return cover
}

func (r Run) hasGaps() bool {
	cover := r.wideCover()
	return cover.To-cover.From > int64(r.Len())
}

// Locate returns where the part's message at an offset is from.
func (p *Provenance) Locate(offset int64) Location {
	at := Location{TopicID: p.topicID, Epoch: p.epoch, Cover: spans.Span{From: offset, To: offset + 1}}
	if len(p.later) > 0 && offset >= p.later[0].Offset {
		at.Epoch, _ = p.later.At(offset)
	}
	i := sort.Search(len(p.gapped), func(i int) bool { return p.gapped[i].To > offset })
	if i < len(p.gapped) && p.gapped[i].From <= offset {
		at.Cover = p.gapped[i]
	}
	return at
}
