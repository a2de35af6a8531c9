package fetch

import (
	"context"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// peekPeriod is the longest time between two looks at the partitions that have no
// backlog, while another's backlog is waiting for room.
const peekPeriod = 100 * time.Millisecond

// A request costs both sides for each partition in it. So if there are more than manyQuiet with no
// backlog, they join the requests for a backlog only once in each peekPeriod, and after an
// empty answer they are polled for idleWait, or until the first byte.
const (
	manyQuiet = 256
	idleWait  = 1500 * time.Millisecond
)

// A requestHistory is what one broker's goroutine remembers of its requests.
type requestHistory struct {
	last, peeked time.Time // the last request, and the last that had the quiet partitions
	idle         bool      // its answer had no records
}

// starved reports whether the worker is waiting for p's next block to be fetched.
func (p *partition) starved() bool {
	return (p.hasRoom() || p.pastTheEnd()) && len(p.queue) == 0 && !p.resting()
}

// plan waits until there is something to ask of a broker, and returns the request.
// With no request, the query is of positions to validate, or nil when ctx has ended.
//
// The broker's part of the prefetch is two responses: one being decoded and one in
// flight. The partitions with a backlog share it equally, and one that has its share
// queued is left out, so that it cannot take the room of the others.
func (f *Fetcher) plan(ctx context.Context, broker int32, c *requestHistory) (*kmsg.FetchRequest, *query) {
	f.mu.Lock()
	defer f.mu.Unlock()
	var (
		led, asked []*partition
		alarm      *time.Timer
	)
	for ; ctx.Err() == nil; f.canFetch.Wait() {
		size := max(1, min(f.cfg.MaxBytes, f.cfg.Prefetch/2/max(f.leaders, 1)))
		led = led[:0]
		behind := 0
		var unconfirmed []*partition
		for _, p := range f.partitions {
			if p.broker == broker && p.stream != 0 && !p.replaced {
				if p.unconfirmed() && !p.backingOff {
					unconfirmed = append(unconfirmed, p)
				}
				if p.resting() && p.bytes == 0 {
					continue
				}
				led = append(led, p)
				if !p.resting() && (p.lagging || p.end < 0) {
					behind++
				}
			}
		}
		if unconfirmed != nil {
			return nil, newQuery(unconfirmed)
		}
		share := max(size/max(behind, 1), min(f.cfg.MinShare, size/8))
		queued := makeRoom(led, size, share)

		var urgent, waiting bool // a backlog is asked for; one is left out that may soon need more
		asked = asked[:0]
		for _, p := range led {
			switch {
			case p.backingOff, p.resting():
			case p.mayFetch(queued, size, share):
				asked = append(asked, p)
				urgent = urgent || p.lagging
			case !p.degraded || p.wanted:
				waiting = true
			}
		}
		// A long poll would keep a backlog that is left out waiting for its end.
		wait := f.cfg.MaxWait
		pause := time.Duration(0)
		if waiting && !urgent {
			wait = 0
			pause = min(f.cfg.MaxWait, peekPeriod) - time.Since(c.last)
		}
		switch {
		case len(asked) == 0:
		case pause <= 0:
			many := len(led)-behind > manyQuiet
			if many && urgent && time.Since(c.peeked) < peekPeriod {
				asked = slices.DeleteFunc(asked, func(p *partition) bool { return !p.lagging })
			} else {
				c.peeked = time.Now()
			}
			request, q := f.request(asked, min(size, max(2*size-queued, size/8, 1)), share, wait)
			if many && c.idle && !urgent && len(asked) == len(led) {
				request.MinBytes = 1
				request.MaxWaitMillis = int32(idleWait.Milliseconds())
			}
			return request, q
		case alarm == nil:
			alarm = time.AfterFunc(pause, f.wake)
			defer alarm.Stop()
		}
	}
	return nil, nil
}

// mayFetch reports whether p goes into a request of size bytes, given what its broker's partitions
// have queued. It reads ahead while there is room for a whole response. Once it is starved, it may
// also take the room that is kept for the response in flight.
func (p *partition) mayFetch(queued, size, share int) bool {
	withinShare := queued <= size && p.bytes <= share
	if !p.starved() {
		return withinShare && !p.degraded && !p.trimmed
	}
	room := 2*size - queued
	return withinShare || room >= share || room >= 0 && !p.lagging
}

// makeRoom returns the bytes that are queued for a broker's partitions. If they
// keep a starved partition from being fetched, it first drops what others have
// beyond their share, and all that degraded ones have. That is fetched again later.
func makeRoom(led []*partition, size, share int) (queued int) {
	for _, p := range led {
		queued += p.bytes
	}
	keptWaiting := func(p *partition) bool { return p.starved() && !p.backingOff && (p.lagging || queued > 2*size) }
	if queued <= size || !slices.ContainsFunc(led, keptWaiting) {
		return queued
	}
	for _, p := range led {
		queued -= p.bytes
		switch {
		case p.degraded && !p.wanted:
			p.trim(0, 0)
		case p.bytes > 2*share:
			p.trim(share, 1)
		}
		queued += p.bytes
	}
	return queued
}

// trim drops chunks from the end of p's queue, down to bytes or to a number of items.
func (p *partition) trim(bytes, items int) {
	if p.decoding {
		items = 1
	}
	for n := len(p.queue); n > items && p.bytes > bytes && p.queue[n-1].chunk != nil; n-- {
		p.bytes = p.bytes - p.queue[n-1].chunk.Size()
		p.fetchAt = max(p.queue[n-1].from, p.decodeAt)
		p.lagging = true
		p.queue = slices.Delete(p.queue, n-1, n)
		p.trimmed = true
	}
}

func (f *Fetcher) wake() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.canFetch.Broadcast()
}
