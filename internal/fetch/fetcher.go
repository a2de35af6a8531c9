// Package fetch reads one generation's partitions ahead of the worker.
//
// A goroutine for each leader keeps one request in flight and queues the raw
// chunks by partition. Decoders take the partitions in turn, a block at a time,
// and wait for the worker to accept it. So the worker's appetite paces decoding,
// and the bound on queued chunks paces fetching.
package fetch

import (
	"context"
	"runtime"
	"sync"
	"time"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/logs"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

const maxDecoders = 4

// Config is the same for every generation.
type Config struct {
	MinBytes, MaxBytes int
	MaxWait            time.Duration
	Prefetch           int // bytes in flight or not yet decoded
	MinShare           int // the least to ask for from a partition, however many have a backlog
	BatchLimit         int // see record.NewDecoder
	ReadCommitted      bool
	FromFirst          bool // where a position past the log end goes
}

// A Fetcher serves one generation.
type Fetcher struct {
	cfg     Config
	client  *cluster.Client
	log     *logs.Logger
	blocks  chan *record.Block
	reroute chan struct{}
	stop    context.CancelFunc
	running sync.WaitGroup

	mu         sync.Mutex
	canFetch   sync.Cond
	canDecode  sync.Cond
	partitions []*partition
	turns      []*partition // those with something queued and no decoder
	leaders    int          // brokers that lead any of the partitions
	responses  uint64
}

// A partition's fields are guarded by Fetcher.mu.
type partition struct {
	id     record.Partition
	leader int32

	fetchAt  int64 // the end of what is queued
	decodeAt int64 // the end of what the worker has been given
	queue    []queued
	bytes    int // in queue

	backlog bool   // its last answer had records, and left some
	largest int    // record batch seen lately
	served  uint64 // the last response that had records for it
	end     int64
	endAt   time.Time

	resting                 bool // after an error
	backoff                 cluster.Backoff
	fetchFault, decodeFault source.Fault
}

// A queued item is a chunk to decode, or a reset to pass on. It stays at the
// head of its queue while a decoder has it.
type queued struct {
	chunk *record.Chunk
	reset *record.Block
}

// Start begins to fetch from positions, until ctx ends or Stop is called.
func Start(ctx context.Context, cfg Config, client *cluster.Client, log *logs.Logger, positions []source.Position) *Fetcher {
	ctx, stop := context.WithCancel(ctx)
	f := &Fetcher{cfg: cfg, client: client, log: log, stop: stop, blocks: make(chan *record.Block), reroute: make(chan struct{}, 1)}
	f.canFetch.L, f.canDecode.L = &f.mu, &f.mu
	for _, pos := range positions {
		f.partitions = append(f.partitions, &partition{id: pos.Partition, leader: cluster.NoLeader, fetchAt: pos.Offset, decodeAt: pos.Offset, end: -1})
	}
	if len(positions) == 0 {
		return f
	}
	f.spawn(func() { f.route(ctx) })
	f.spawn(func() { f.watchEnds(ctx) })
	for range min(len(positions), runtime.GOMAXPROCS(0), maxDecoders) {
		f.spawn(func() { f.decode(ctx) })
	}
	f.spawn(func() {
		<-ctx.Done()
		f.mu.Lock()
		defer f.mu.Unlock()
		for _, p := range f.partitions {
			p.queue, p.bytes = nil, 0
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

// Stop ends fetching and drops the prefetch.
func (f *Fetcher) Stop() { f.stop() }

// Wait returns when a stopped fetcher's goroutines have.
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
		status.Partitions[p.id] = source.PartitionStatus{End: p.end, Fetch: fault}
	}
}

// push queues an item. The caller holds f.mu.
func (f *Fetcher) push(p *partition, item queued) {
	if p.queue = append(p.queue, item); len(p.queue) == 1 {
		f.turns = append(f.turns, p)
		f.canDecode.Signal()
	}
}

// rest keeps p out of requests for a moment. The caller holds f.mu.
func (f *Fetcher) rest(p *partition, pause time.Duration) {
	if p.resting {
		return
	}
	p.resting = true
	time.AfterFunc(pause, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		p.resting = false
		f.canFetch.Broadcast()
	})
}
