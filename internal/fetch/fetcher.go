// Package fetch reads one session's partitions ahead of the worker.
//
// A goroutine for each leader keeps a request in flight, or several (link.go), which queue the raw
// chunks by partition. Decoders take the partitions that the worker has room for
// in turn, a block at a time. So the worker's credit paces the decoding of each
// partition, and its share of the queued chunks paces its fetching.
package fetch

import (
	"cmp"
	"context"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/logs"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

const (
	maxDecoders  = 4
	trickleBytes = 256 << 10
)

// Config is the same for every session.
type Config struct {
	MinBytes, MaxBytes int
	MaxWait            time.Duration
	Prefetch           int            // bytes in flight or not yet decoded
	MinShare           int            // the least to ask for from a partition, however many have a backlog
	BatchLimit         int            // see record.NewDecoder
	Memory             *record.Memory // the same for every member of a consumer
	ReadCommitted      bool
	Rack               string
	// Halt, if set, stops the consumer rather than have it choose a position: it is Offset "none".
	Halt func(error)
}

// A Fetcher serves one session.
type Fetcher struct {
	cfg     Config
	client  *cluster.Client
	pool    Pool
	log     *logs.Logger
	blocks  chan *record.Block
	reroute chan struct{}
	ends    endPoller
	lifetime

	mu         sync.Mutex
	canFetch   sync.Cond
	canDecode  sync.Cond
	partitions []*partition
	byID       map[record.Partition]*partition
	turns      []*partition // for a decoder; one may have ceased to be decodable
	brokers
	spare       int    // of the buffer, in bytes
	mostSpare   int    // as when it is empty
	sequence    uint64 // numbers the responses and the turns, to tell who has waited longest
	afterUnlock []func()
}

// brokers is what the fetcher knows of them: see route.go.
type brokers struct {
	metadata     cluster.Metadata // nil until it is known
	started      map[int32]bool   // those that have a goroutine
	leaders      int              // how many serve any of the partitions
	leadersUntil time.Time        // no follower is asked for until then
}

// A lifetime is that of the fetcher's goroutines.
type lifetime struct {
	ctx     context.Context
	running sync.WaitGroup
}

// A partition's fields are guarded by Fetcher.mu.
type partition struct {
	id record.Partition
	routing
	identity
	prefetch
	bound

	// These are as in the last source.FetchCredit.
	stream                    uint64
	wanted, trickle, degraded bool

	inFlight *query // the request to its present broker that has it, if any
	timedOut bool   // its last request had no answer
	lagging  bool   // its last answer left records at the broker
	largest  int    // the size of the largest record batch seen lately
	served   uint64 // the last response that had records for it
	end      int64  // the high-water mark, or -1 before it is known
	endAt    time.Time

	backingOff              bool // after an error
	backoff                 cluster.Backoff
	fetchFault, decodeFault source.Fault
}

// routing is where a partition is fetched from: see route.go.
type routing struct {
	leader      cluster.Leader
	broker      int32 // the leader, or until followUntil a follower
	followUntil time.Time
}

// identity is the log that a partition's position belongs to: see identity.go.
type identity struct {
	topicID   record.TopicID
	epochs    record.Epochs // of the stream, up to fetchAt
	confirmed int32         // the epoch of the last leader that has confirmed the position
	replaced  bool          // the stream has ended with a reset backwards
}

// prefetch is what has been fetched of a partition, and not yet given to the worker.
type prefetch struct {
	fetchAt  int64 // the end of what is queued
	decodeAt int64 // the end of what the worker has been given
	queue    []queued
	bytes    int // in queue

	unreadSince time.Time // see source.PartitionStatus

	lastTurn         uint64 // the number of its last turn with a decoder
	inTurn, decoding bool
	trimmed          bool // some of it was dropped; it is not fetched again until it is starved, or that would never end
	borrowed         bool // some of it may be in the buffer's spare memory
	zeroCopy         bool // its last chunk was decoded within zeroCopyTime
}

// A queued item is a chunk to decode, or a reset to pass on. It stays at the
// head of its queue while a decoder has it.
type queued struct {
	chunk   *record.Chunk
	from    int64 // where the chunk begins
	arrived time.Time
	reset   *record.Block
}

// Start returns a fetcher that works until ctx ends.
func Start(ctx context.Context, cfg Config, client *cluster.Client, pool Pool, log *logs.Logger) *Fetcher {
	f := &Fetcher{
		cfg: cfg, client: client, pool: pool, log: log, lifetime: lifetime{ctx: ctx}, blocks: make(chan *record.Block), reroute: make(chan struct{}, 1),
		byID: map[record.Partition]*partition{}, brokers: brokers{started: map[int32]bool{}},
	}
	f.ends.reports = make(chan []source.End)
	f.canFetch.L = &f.mu
	f.canDecode.L = &f.mu
	f.spawn(func() { f.route(ctx) })
	f.spawn(func() { f.watchEnds(ctx) })
	for range min(runtime.GOMAXPROCS(0), maxDecoders) {
		f.spawn(func() { f.decode(ctx) })
	}
	f.spawn(func() {
		<-ctx.Done()
		f.mu.Lock()
		defer f.mu.Unlock()
		for _, p := range f.partitions {
			p.queue = nil
			p.bytes = 0
		}
		f.canFetch.Broadcast()
		f.canDecode.Broadcast()
	})
	return f
}

func (f *Fetcher) spawn(run func()) {
	f.running.Add(1)
	go func() {
		defer f.running.Done()
		run()
	}()
}

// Blocks gives each partition's blocks in order.
func (f *Fetcher) Blocks() <-chan *record.Block { return f.blocks }

// SetCredit implements source.Session.
func (f *Fetcher) SetCredit(credits []source.FetchCredit) {
	f.mu.Lock()
	defer f.unlockAndLog()
	added := false
	turns := len(f.turns)
	for _, d := range credits {
		p := f.byID[d.Partition]
		if p == nil {
			p = &partition{id: d.Partition, routing: routing{leader: cluster.Leader{Broker: cluster.NoLeader}, broker: cluster.NoLeader}, end: -1}
			added = true
			f.partitions = append(f.partitions, p)
			f.byID[p.id] = p
		}
		if d.Stream != p.stream {
			p.stream = d.Stream
			p.fetchAt = d.From
			p.decodeAt = d.From
			p.unreadSince = time.Now()
			p.queue = nil
			p.bytes = 0
			p.lagging = d.From < p.end
			p.topicID = d.TopicID
			p.epochs = record.EpochsBefore(d.Epoch)
			p.confirmed = record.NoEpoch
			p.replaced = false
			f.setBroker(p, p.leader.Broker)
		}
		p.wanted = d.Wanted
		p.trickle = d.Trickle
		p.degraded = d.Degraded
		f.setBound(p, d)
		f.scheduleDecode(p)
		if p.starved() || p.degraded {
			f.canFetch.Broadcast()
		}
	}
	if len(f.turns) > turns+1 { // the room that has come may not last for all, so the longest-waiting go first
		slices.SortStableFunc(f.turns, func(a, b *partition) int { return cmp.Compare(a.lastTurn, b.lastTurn) })
	}
	if !added {
		return
	}
	f.metadata = f.client.Known()
	if f.assignLeaders() != nil { // no older than the one that the start was resolved by
		f.askForLeaders()
	}
}

// Forget drops partitions whose streams have been stopped.
func (f *Fetcher) Forget(partitions []record.Partition) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, id := range partitions {
		delete(f.byID, id)
	}
	f.partitions = slices.DeleteFunc(f.partitions, func(p *partition) bool { return f.byID[p.id] == nil })
}

// Wait returns when the goroutines have, after the end of the context.
func (f *Fetcher) Wait() { f.running.Wait() }

// Report fills in the fetcher's part of status.
func (f *Fetcher) Report(status *source.Status) {
	f.mu.Lock()
	defer f.mu.Unlock()
	status.Partitions = make(map[record.Partition]source.PartitionStatus, len(f.partitions))
	for _, p := range f.partitions {
		fault := p.decodeFault
		if fault.Err == nil {
			fault = p.fetchFault
		}
		status.Prefetched += p.bytes
		status.Partitions[p.id] = source.PartitionStatus{End: p.end, Fetch: fault, UnreadSince: p.unreadSince}
	}
}

// setEnd takes a high-water mark.
func (p *partition) setEnd(end int64, now time.Time) {
	if p.end <= p.decodeAt {
		p.unreadSince = now
	}
	p.end = end
}

// push queues an item. The caller holds f.mu.
func (f *Fetcher) push(p *partition, item queued) {
	p.queue = append(p.queue, item)
	f.scheduleDecode(p)
}

// hasRoom reports whether the worker would take p's next block.
func (p *partition) hasRoom() bool {
	trickles := p.trickle && !p.lagging && p.bytes <= trickleBytes
	return p.wanted || p.replaced || trickles
}

func (p *partition) decodable() bool { return p.hasRoom() && len(p.queue) > 0 && !p.decoding }

// scheduleDecode gives p a turn with a decoder, if it can use one. The caller holds f.mu.
func (f *Fetcher) scheduleDecode(p *partition) {
	if p.decodable() && !p.inTurn {
		p.inTurn = true
		f.turns = append(f.turns, p)
		f.canDecode.Signal()
	}
}

// backOff keeps p out of requests for a moment. The caller holds f.mu.
func (f *Fetcher) backOff(p *partition, pause time.Duration) {
	if p.backingOff {
		return
	}
	p.backingOff = true
	time.AfterFunc(pause, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		p.backingOff = false
		f.canFetch.Broadcast()
	})
}
