package fetch

import (
	"cmp"
	"context"
	"slices"
	"time"
)

// peekPeriod is the longest time between two looks at the partitions that have no
// backlog, while another's backlog is waiting for room.
const peekPeriod = 100 * time.Millisecond

// A request costs the broker for each partition in it, even in a session. So if there are more than
// manyQuiet with no backlog, they join the requests for a backlog only once in each peekPeriod, and after an
// empty answer they are polled for idleWait, or until the first byte.
const (
	manyQuiet = 256
	idleWait  = 1500 * time.Millisecond
)

// starved reports whether the worker is waiting for p's next block to be fetched.
func (p *partition) starved() bool {
	return (p.hasRoom() || p.pastTheEnd()) && len(p.queue) == 0 && !p.resting()
}

// A planner chooses the requests of one link.
type planner struct {
	*Fetcher
	*link
	led, chosen []*partition
	behind      int // of led, those that have a backlog, or may
	alarm       *time.Timer
}

// next waits until there is something to ask of the broker. It returns nil when ctx has ended.
func (pl *planner) next(ctx context.Context) *query {
	pl.mu.Lock()
	defer pl.mu.Unlock()
	for ; ctx.Err() == nil; pl.canFetch.Wait() {
		connection := pl.freeConnection()
		if connection < 0 {
			continue
		}
		q := pl.plan(connection)
		if q == nil {
			continue
		}
		q.connection = connection
		pl.busy[connection] = true
		pl.reserved[connection] = q.maxBytes
		for i := range q.asked {
			p := q.asked[i].partition
			p.inFlight = q
			p.borrowed = pl.depth > 1 || p.borrowed && p.bytes > 0
		}
		return q
	}
	return nil
}

// survey lists the broker's partitions, and returns those whose position must be validated first.
func (pl *planner) survey() (unconfirmed []*partition) {
	pl.led = pl.led[:0]
	pl.behind = 0
	for _, p := range pl.partitions {
		if p.broker != pl.broker || p.stream == 0 || p.replaced {
			continue
		}
		if p.inFlight == nil && !p.backingOff && p.unconfirmed() {
			unconfirmed = append(unconfirmed, p)
		}
		if p.resting() && p.bytes == 0 {
			continue
		}
		pl.led = append(pl.led, p)
		if !p.resting() && (p.lagging || p.end < 0) {
			pl.behind++
		}
	}
	return unconfirmed
}

// plan returns the next request for a connection, or nil if that must wait.
//
// The broker's part of the prefetch is two responses, one being decoded and one in flight, and what
// it borrows. The partitions with a backlog share that equally, and one that has its share
// queued is left out, so that it cannot take the room of the others.
func (pl *planner) plan(connection int) *query {
	if unconfirmed := pl.survey(); unconfirmed != nil {
		q := newQuery(unconfirmed)
		q.validates = true
		return q
	}
	size := pl.requestSize()
	pl.repay(pl.link, pl.led, size)
	borrowed := pl.borrow(pl.link, size)
	share := min(max((size+borrowed)/max(pl.behind, 1), min(pl.cfg.MinShare, size/8)), size)
	queued := makeRoom(pl.led, pl.inFlightBytes()-borrowed, size, share)
	polls := connection == 0
	if !polls && queued > size { // a further connection is for whole requests only
		return nil
	}

	var urgent, waiting bool // a backlog is asked for; one is left out that may soon need more
	pl.chosen = pl.chosen[:0]
	for _, p := range pl.led {
		switch {
		case p.backingOff, p.resting():
		case p.inFlight == nil && (polls || p.lagging) && p.mayFetch(queued, size, share):
			pl.chosen = append(pl.chosen, p)
			urgent = urgent || p.lagging
		case !p.degraded || p.wanted:
			waiting = true
		}
	}
	// A long poll would keep a backlog that is left out waiting for its end.
	peeks := waiting && !urgent
	if len(pl.chosen) == 0 || peeks && !pl.mayPeek() {
		return nil
	}
	many := len(pl.led)-pl.behind > manyQuiet
	if many && urgent && time.Since(pl.peeked) < peekPeriod {
		pl.chosen = slices.DeleteFunc(pl.chosen, func(p *partition) bool { return !p.lagging })
	} else if polls {
		pl.peeked = time.Now()
	}
	q := pl.divide(pl.chosen, min(size, max(2*size-queued, size/8, 1)), share)
	switch {
	case peeks:
		q.wait = 0
	case q.timedOut && q.backlog: // the broker may need longer to read it from disk
		q.minBytes = 1
		q.wait = pl.client.Timeout()
	case many && pl.idle && !urgent && len(pl.chosen) == len(pl.led):
		q.minBytes = 1
		q.wait = idleWait
	}
	q.zeroCopy = q.sent.Sub(pl.last) < zeroCopyTime
	pl.last = q.sent
	return q
}

// mayPeek reports whether it is time for a look that does not wait. If it is not, the planner is woken then.
func (pl *planner) mayPeek() bool {
	pause := min(pl.cfg.MaxWait, peekPeriod) - time.Since(pl.last)
	switch {
	case pause <= 0:
		return true
	case pl.alarm == nil:
		pl.alarm = time.AfterFunc(pause, pl.wake)
	default:
		pl.alarm.Reset(pause)
	}
	return false
}

// divide asks for share bytes of each partition, and size in all. A broker fills
// a response in the order of the request, so the partitions with no backlog go
// first, and then the hungriest.
func (f *Fetcher) divide(partitions []*partition, size, share int) *query {
	quiet := 0
	for i, p := range partitions {
		if !p.lagging {
			partitions[i] = partitions[quiet]
			partitions[quiet] = p
			quiet++
		}
	}
	hungriest := func(a, b *partition) int {
		return cmp.Or(cmp.Compare(a.bytes, b.bytes), cmp.Compare(a.served, b.served))
	}
	// In a session the order is the broker's, so it is only for requests that should not fill their response.
	unseen := func(p *partition) bool { return p.end < 0 }
	inSession := quiet == len(partitions) && quiet >= leastInSession && !slices.ContainsFunc(partitions, unseen)
	if !inSession {
		slices.SortStableFunc(partitions[:quiet], hungriest)
		slices.SortStableFunc(partitions[quiet:], hungriest)
	}

	taken := quiet
	for room := size; taken < len(partitions) && room > 0; taken++ { // the rest would cost the broker a look-up each, and get nothing
		room -= partitions[taken].portion(share)
	}
	q := newQuery(partitions[:taken])
	q.maxBytes = size
	q.minBytes = min(f.cfg.MinBytes, size)
	q.wait = f.cfg.MaxWait
	q.inSession = inSession
	if time.Now().After(f.leadersUntil) {
		q.rack = f.cfg.Rack
	}
	for i, p := range partitions[:taken] {
		portion := p.portion(share)
		q.asked[i].maxBytes = int32(portion)
		switch {
		case p.lean:
			q.minBytes = 1
		case p.lagging: // a broker counts no more than this towards MinBytes, and a backlog must not wait
			q.minBytes = min(q.minBytes, portion)
		}
	}
	return q
}

// portion returns the bytes to ask for. A broker cuts a batch off at the limit, and that part is
// useless. So it is whole batches, and one at least.
func (p *partition) portion(share int) int {
	most := max(share-share%max(p.largest, 1), p.largest)
	if p.lean {
		return min(most, p.bytesUntilBound())
	}
	return most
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

// makeRoom returns the bytes that are queued for a broker's partitions, on top of some that are taken. If they
// keep a starved partition from being fetched, it first drops what others have
// beyond their share, and all that degraded ones have. That is fetched again later.
func makeRoom(led []*partition, taken, size, share int) (queued int) {
	queued = taken + queuedBytes(led)
	keptWaiting := func(p *partition) bool {
		return p.starved() && p.inFlight == nil && !p.backingOff && (p.lagging || queued > 2*size)
	}
	if queued <= size || !slices.ContainsFunc(led, keptWaiting) {
		return queued
	}
	for _, p := range led {
		switch {
		case p.degraded && !p.wanted:
			p.trim(0, 0)
		case p.bytes > 2*share:
			p.trim(share, 1)
		}
	}
	return taken + queuedBytes(led)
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
