// Package cuts is the policy of Repeatable: it keeps the ranges into which a partition has been cut,
// so that every delivery of a range has the same bounds and the same id.
//
// The caller adds a cut, commits it as metadata, and calls its batch only once that commit is
// acknowledged. The next owner inherits the cuts, and delivers them before it makes any of its own.
// A cut is forgotten once the commit has passed it. Before that, it goes only if nobody has called
// it, or if its messages are no longer in the log or are wanted again.
//
// Each ownership makes its cuts under a new random number, which is part of their ids. So whatever
// is cut a second time has new ids, and is never taken for a repeat.
package cuts

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
)

// A Cut is a range, and what its present owner knows of it.
type Cut struct {
	resume.Cut
	Called bool // by this owner, or perhaps by an earlier one
	bytes  int  // in the metadata, after the cut before it
}

// ID returns the name that a sink knows the range by.
func (c Cut) ID() string { return fmt.Sprintf("%016x-%d-%d", c.Run, c.From, c.To) }

// A Partition is the open cuts of one ownership of a partition.
type Partition struct {
	id      record.Partition
	topicID record.TopicID
	run     uint64
	open    []Cut // each begins where the one before it ends
	bytes   int
}

// Open returns a partition that has no cut. run must be random.
func Open(id record.Partition, topicID record.TopicID, run uint64) *Partition {
	return &Partition{id: id, topicID: topicID, run: run}
}

// Inherit takes over the cuts that were stored with a committed offset, as far as they are of this
// log. logEnd is -1 if it is not known. It returns how many cuts it has left out.
func (p *Partition) Inherit(stored resume.Cuts, committed, logEnd int64) (void int) {
	known := stored.TopicID != record.TopicID{} && p.topicID != record.TopicID{}
	anotherTopic := known && stored.TopicID != p.topicID
	setBack := committed < stored.Base // by a tool that keeps the metadata
	for _, cut := range stored.List {
		switch {
		case anotherTopic, setBack, logEnd >= 0 && cut.To > logEnd:
			void++
		case cut.To > committed:
			p.push(Cut{Cut: cut, Called: true})
		}
	}
	return void
}

// TakeOver has p go on with the cuts of the ownership before it, which has ended at a seek or a
// truncation. It keeps those that end after from, and no later than upTo.
func (p *Partition) TakeOver(before *Partition, from, upTo int64) {
	for _, cut := range before.open {
		if from < cut.To && cut.To <= upTo && before.topicID == p.topicID {
			p.push(cut)
		}
	}
}

func (p *Partition) push(cut Cut) {
	if len(p.open) > 0 {
		cut.bytes = cut.BytesAfter(p.open[len(p.open)-1].Cut)
	}
	p.open = append(p.open, cut)
	p.bytes += cut.bytes
}

// Open returns the cuts that the commit has not passed. The caller must not keep or change them.
func (p *Partition) Open() []Cut { return p.open }

// HasRoom reports whether one more cut fits in metadata of a length. A first one is always made.
func (p *Partition) HasRoom(limit int) bool {
	return len(p.open) == 0 || p.bytes+resume.MaxCutBytes <= resume.CutsRoom(limit)
}

// Add makes a cut up to an offset. It begins where the last open one ends, or else at the watermark.
func (p *Partition) Add(now time.Time, watermark, to int64, epoch int32) Cut {
	from := watermark
	if len(p.open) > 0 {
		from = p.open[len(p.open)-1].To
	}
	cut := Cut{Cut: resume.Cut{From: from, To: to, Run: p.run, Millis: now.UnixMilli(), Epoch: epoch}}
	p.push(cut)
	return cut
}

// EndingAt returns the open cut that ends at an offset, or nil. The result is valid until p next changes.
func (p *Partition) EndingAt(to int64) *Cut {
	i, found := slices.BinarySearchFunc(p.open, to, func(c Cut, to int64) int { return cmp.Compare(c.To, to) })
	if !found {
		return nil
	}
	return &p.open[i]
}

// DropAfter drops the cuts that end after an offset.
func (p *Partition) DropAfter(offset int64) {
	for len(p.open) > 0 && p.open[len(p.open)-1].To > offset {
		p.bytes -= p.open[len(p.open)-1].bytes
		p.open = p.open[:len(p.open)-1]
	}
}

// CalledUpTo returns the end of the last cut that has been called, or 0. No sink knows the later ones.
func (p *Partition) CalledUpTo() int64 {
	for _, cut := range slices.Backward(p.open) {
		if cut.Called {
			return cut.To
		}
	}
	return 0
}

// HasUncalled reports whether there are cuts after CalledUpTo.
func (p *Partition) HasUncalled() bool { return len(p.open) > 0 && !p.open[len(p.open)-1].Called }

// EndsAfter reports whether any open cut does so.
func (p *Partition) EndsAfter(offset int64) bool {
	return len(p.open) > 0 && p.open[len(p.open)-1].To > offset
}

// Encode forgets the cuts that a commit of base passes, and returns the section with the others.
func (p *Partition) Encode(base int64) string {
	for len(p.open) > 0 && p.open[0].To <= base {
		p.bytes -= p.open[0].bytes
		p.open = p.open[1:]
	}
	stored := resume.Cuts{TopicID: p.topicID, Base: base, List: make([]resume.Cut, len(p.open))}
	for i, cut := range p.open {
		stored.List[i] = cut.Cut
	}
	return stored.Encode(p.id.Topic, p.id.ID)
}
