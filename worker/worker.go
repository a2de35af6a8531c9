package worker

import (
	"context"
	"hash/maphash"
	"sync"

	"github.com/kqbatch/kqbatch/accumulator"
	"github.com/kqbatch/kqbatch/internal/logs"
	"github.com/kqbatch/kqbatch/internal/source"
)

// A Worker consumes one member's partitions, generation after generation.
type Worker struct {
	id     int
	cfg    Config
	log    *logs.Logger
	member source.Member
	seed   maphash.Seed

	// These outlast a generation, because a call that was cut short keeps its
	// processor and its lanes until it returns.
	waiting *accumulator.Accumulator[run]
	done    chan *batch // has room for every running batch
	calls   sync.WaitGroup

	gate       gate
	monitor    monitor
	warnedOnce bool // about a buffer bound that cuts batches short
}

// New returns a worker that has not started.
func New(id int, cfg Config, member source.Member) *Worker {
	w := &Worker{id: id, cfg: cfg, log: cfg.Log, member: member, seed: maphash.MakeSeed(), done: make(chan *batch, cfg.Processors)}
	w.gate.changed = make(chan struct{}, 1)
	w.monitor.state = stateJoining
	limits := accumulator.Config[run]{
		Count: cfg.ChunkSize, Wait: cfg.FlushInterval, Bytes: cfg.ChunkBytes, Size: run.bytes,
		WholeLanes: cfg.Ordering == ByPartition, Weight: run.len, Split: run.split,
	}
	if cfg.Ordering != Unordered && cfg.Processors > 1 { // one batch at a time is in order already
		limits.Lane = w.lane
	}
	w.waiting = accumulator.New(limits)
	return w
}

// Run consumes until stop ends, and then drains. The end of work cuts
// everything short; work also supplies the values of the processor's context.
//
// Run calls drained exactly once, with the error that ended it if any. The
// worker keeps its partitions until drained returns.
func (w *Worker) Run(stop, work context.Context, drained func(error)) {
	defer w.monitor.setState(stateStopped)
	for {
		src, err := w.member.Join(stop)
		if err != nil {
			if stop.Err() != nil {
				err = nil
			}
			drained(err)
			return
		}
		err = w.consume(stop, work, src)
		if stop.Err() != nil {
			drained(err)
			src.Close()
			return
		}
		src.Close()
	}
}

// Wait returns when the calls that were cut short have. Call it after Run.
func (w *Worker) Wait() { w.calls.Wait() }

// SetPaused stops or resumes the start of new batches.
func (w *Worker) SetPaused(paused bool) { w.gate.set(paused) }

// lane returns the lane of m under the configured Ordering, or 0 for none. Under
// ByKey, m is one record. Two lanes that collide only wait for each other.
func (w *Worker) lane(m run) uint64 {
	switch w.cfg.Ordering {
	case ByPartition:
		return m.block.partition.lane | 1
	case ByKey:
		if key := m.block.Key(m.from); key != nil {
			return (m.block.partition.lane + maphash.Bytes(w.seed, key)) | 1
		}
	case Unordered:
	}
	return 0
}
