package core

import (
	"github.com/kqbatch/kqbatch/internal/record"
)

// A Provenance is the log from which a batch has one of its Extents.
type Provenance struct {
	TopicID   record.TopicID
	Committed int64 // at the dispatch

	epoch int32         // of its first message
	later record.Epochs // seldom any
}

func provenanceOf(l *lease, runs []Run) Provenance {
	p := Provenance{TopicID: l.topicID, Committed: l.committed, epoch: runs[0].block.LeaderEpoch}
	for i, r := range runs[1:] {
		if r.block.LeaderEpoch != runs[i].block.LeaderEpoch {
			p.later.Add(r.first(), r.block.LeaderEpoch)
		}
	}
	return p
}

// Locate returns where b has a message from, and the epoch of the leader that wrote it. It reports
// false for one outside b's Extents. Any goroutine may call it.
func (b *Batch) Locate(id record.Partition, offset int64) (_ Provenance, epoch int32, ok bool) {
	for i, e := range b.Extents {
		if e.Partition != id || offset < e.First || offset > e.Last {
			continue
		}
		p := b.provenance[i]
		if epoch = p.epoch; len(p.later) > 0 && offset >= p.later[0].Offset {
			epoch, _ = p.later.At(offset)
		}
		return p, epoch, true
	}
	return Provenance{}, record.NoEpoch, false
}
