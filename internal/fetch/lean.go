package fetch

import (
	"context"
	"math"
	"time"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// A partition whose credit is Lean is not read ahead. The worker hears where its log ends, and
// then asks for a stretch of it.

// A bound is that part of the last credit, and what turns it into bytes.
type bound struct {
	lean, urgent   bool
	until          int64
	bytesPerOffset float64 // in the last response
}

// An endPoller starts with the first credit that is Lean.
type endPoller struct {
	reports chan []source.End
	started bool // guarded by Fetcher.mu
}

// Ends implements source.Session.
func (f *Fetcher) Ends() <-chan []source.End { return f.ends.reports }

// setBound applies a credit. The caller holds f.mu.
func (f *Fetcher) setBound(p *partition, credit source.FetchCredit) {
	p.lean = credit.Lean
	p.urgent = credit.Urgent
	p.until = credit.Until
	if !p.lean {
		return
	}
	if p.fetchAt < p.until { // the worker asks only for what is there
		p.lagging = true
		p.trimmed = false
		f.canFetch.Broadcast()
	}
	if !f.ends.started && f.ctx.Err() == nil {
		f.ends.started = true
		f.spawn(func() { f.pollEnds(f.ctx) })
	}
}

// resting reports whether a lean partition is to be left out of requests.
func (p *partition) resting() bool { return p.lean && p.fetchAt >= p.until && !p.pastTheEnd() }

// pastTheEnd reports whether the position of a lean partition may be outside its log, which only a fetch can settle.
func (p *partition) pastTheEnd() bool { return p.lean && p.end >= 0 && p.end < p.fetchAt }

// measure learns from the chunks that follow fetchAt.
func (p *partition) measure(chunks []*record.Chunk) {
	if len(chunks) == 0 {
		return
	}
	bytes := 0
	for _, chunk := range chunks {
		bytes += chunk.Size()
	}
	p.bytesPerOffset = float64(bytes) / float64(max(chunks[len(chunks)-1].Next()-p.fetchAt, 1))
}

// bytesUntilBound returns what a request must ask for, to get the record batch in which the bound lies.
func (p *partition) bytesUntilBound() int {
	if p.bytesPerOffset == 0 {
		return math.MaxInt32
	}
	return int(min(math.Ceil(float64(max(p.until-p.fetchAt, 0))*p.bytesPerOffset)+float64(p.largest), math.MaxInt32))
}

func (f *Fetcher) pollEnds(ctx context.Context) {
	for cluster.Sleep(ctx, f.cfg.MaxWait/2) {
		var lean []record.Partition
		f.mu.Lock()
		for _, p := range f.partitions {
			if p.lean && p.stream != 0 {
				lean = append(lean, p.id)
			}
		}
		f.mu.Unlock()
		if len(lean) == 0 {
			continue
		}
		ends, failures := f.client.ListOffsets(ctx, lean, cluster.LogEnd, f.cfg.ReadCommitted)
		select {
		case f.ends.reports <- f.applyEnds(lean, ends, failures):
		case <-ctx.Done():
		}
	}
}

func (f *Fetcher) applyEnds(lean []record.Partition, ends map[record.Partition]cluster.Offset, failures cluster.Failures) (report []source.End) {
	f.mu.Lock()
	defer f.mu.Unlock()
	now := time.Now()
	for _, id := range lean {
		p := f.byID[id]
		if p == nil {
			continue
		}
		end, known := ends[id]
		if !known {
			end.At = -1
		}
		p.setEnd(max(p.end, end.At), now) // the stable end may be below the high-water mark, which watchEnds keeps
		// No fetch says whether a resting partition can be read, unless its last one has failed.
		if p.resting() && p.backoff == (cluster.Backoff{}) {
			p.fetchFault.Observe(now, failures[id])
		}
		if p.pastTheEnd() {
			f.canFetch.Broadcast()
		}
		report = append(report, source.End{Partition: id, Offset: end.At, Failing: !known || p.backingOff})
	}
	return report
}
