package fetch

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/cluster"
)

// A broker answers one request of a connection at a time, and a partition's next offset is known only
// from the last answer. So one connection moves MaxBytes in each round trip. Where that keeps the worker
// waiting, further connections fetch the backlogs of other partitions, into memory that the buffer is not using.

// maxDepth is the most requests that are in flight to one broker.
const maxDepth = 6

// A link is the requests to one broker. Its fields are guarded by Fetcher.mu, apart from session.
type link struct {
	broker  int32
	session session // only the request that polls uses it

	depth    int            // how many requests may be in flight
	busy     [maxDepth]bool // by connection. The first has the request that polls the quiet partitions
	reserved [maxDepth]int  // the bytes that each has asked for, until its response is queued

	last, peeked time.Time // the last request, and the last that had the quiet partitions
	idle         bool      // the last answer had no records
	hadBacklog   bool      // it had some of a backlog
}

// freeConnection returns the first that may take a request, or -1.
func (l *link) freeConnection() int { return slices.Index(l.busy[:l.depth], false) }

func (l *link) inFlightBytes() (sum int) {
	for _, bytes := range l.reserved {
		sum += bytes
	}
	return sum
}

// pace moves the depth by one when a response has come, given the bytes that were still queued then,
// and whether the worker's buffer had run low too.
func (l *link) pace(backlog, bufferLow bool, queued, size int) {
	switch {
	case !backlog || queued > size:
		l.depth = max(l.depth-1, 1)
	case l.hadBacklog && bufferLow && queued < size/8:
		l.depth = min(l.depth+1, maxDepth)
	}
	l.hadBacklog = backlog
}

// A Pool is the connections for one member's fetches. Each is dialled when it is first used.
type Pool [maxDepth]*cluster.ConnPool

// NewPool returns one that has no connection yet.
func NewPool(cfg Config, client *cluster.Client) (pool Pool) {
	for i := range pool {
		// A broker may pass MaxBytes to return one whole batch.
		pool[i] = client.NewBulkPool(min(cfg.MaxBytes, cfg.Prefetch)+cfg.BatchLimit, cfg.Memory)
	}
	return pool
}

// SetSpare implements source.Session.
func (f *Fetcher) SetSpare(bytes int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.spare = bytes
	f.mostSpare = max(f.mostSpare, bytes)
	f.canFetch.Broadcast()
}

// requestSize returns the most that one request asks for. The caller holds f.mu.
func (f *Fetcher) requestSize() int {
	return max(1, min(f.cfg.MaxBytes, f.cfg.Prefetch/2/max(f.leaders, 1)))
}

// borrow returns how much of the buffer's spare memory a link may fill. The caller holds f.mu.
func (f *Fetcher) borrow(l *link, size int) int {
	return min((l.depth-1)*size, f.spare/max(f.leaders, 1))
}

// repay drops what a link has borrowed beyond the memory that is still spare. That is fetched again later.
// The caller holds f.mu.
func (f *Fetcher) repay(l *link, led []*partition, size int) {
	excess := l.inFlightBytes() + queuedBytes(led) - 2*size - f.spare/max(f.leaders, 1)
	for _, p := range led {
		if excess <= 0 {
			return
		}
		if !p.borrowed {
			continue
		}
		keep := 0
		if p.hasRoom() { // its next chunk may be larger than all that a link may hold
			keep = 1
		}
		before := p.bytes
		p.trim(max(before-excess, 0), keep)
		excess -= before - p.bytes
	}
}

func queuedBytes(partitions []*partition) (bytes int) {
	for _, p := range partitions {
		bytes += p.bytes
	}
	return bytes
}
