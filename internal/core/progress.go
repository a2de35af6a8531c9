package core

import (
	"time"

	"github.com/kqbatch/kqbatch/internal/alarm"
)

// Progress is how far a partition has come above its commit. It is for reports, and no commit rests on it.
type Progress struct {
	Dispatched int64        // the lowest offset that is neither dispatched nor skipped
	Settled    int64        // how many offsets are acknowledged or skipped
	FirstTime  time.Time    // of the first message that is not settled; zero if that is unknown
	Unfinished []Unfinished // the oldest batch first
}

// Unfinished is what a batch has yet to settle of one partition.
type Unfinished struct {
	First, Last int64
	Messages    int
	Started     time.Time
	Failed      bool

	offsets   int64 // with the gaps beside the messages
	firstTime time.Time
}

// progress counts all that is dispatched as settled, until add has had each batch.
func (p *partition) progress() Progress {
	next := p.offsets.NextToDispatch()
	return Progress{Dispatched: next, Settled: next - p.commit.Committed() + p.offsets.Ahead(), FirstTime: p.buffer.NextTime()}
}

func (p *Progress) add(u Unfinished) {
	p.Settled -= u.offsets
	p.FirstTime = alarm.Earliest(p.FirstTime, u.firstTime)
	p.Unfinished = append(p.Unfinished, u)
}

func (b *Batch) eachUnfinished(yield func(*partition, Unfinished)) {
	// The memory of a message that is settled may be gone, so only the others are looked at.
	times := make([]time.Time, len(b.parts))
	if b.retry != nil {
		for index := range b.retry.Left {
			m := b.messages[index]
			times[m.part] = alarm.Earliest(times[m.part], m.Time())
		}
	}
	for i := range b.parts {
		part := &b.parts[i]
		unacked := b.offsets.Unacked(i)
		if !part.live() || part.partition.state == ended || len(unacked) == 0 {
			continue
		}
		if b.retry == nil {
			times[i] = part.Runs[0].Time()
		}
		yield(part.partition, Unfinished{
			First: max(unacked[0].From, b.Extents[i].First), Last: min(unacked[len(unacked)-1].To-1, b.Extents[i].Last),
			Messages: part.Left(), Started: b.Started, Failed: b.err != nil, offsets: unacked.Len(), firstTime: times[i],
		})
	}
}
