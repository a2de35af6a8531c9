package worker

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

const (
	stateJoining   = "joining"
	stateConsuming = "consuming"
	statePaused    = "paused"
	stateDraining  = "draining"
	stateStopped   = "stopped"
)

// The monitor is the part of a worker's state that other goroutines may read.
type monitor struct {
	totals struct{ messages, batches, failed, retries, panics, deadLetters atomic.Int64 }

	mu         sync.Mutex
	state      string
	generation int32
	// running has the batches of every generation, oldest first. Only the loop
	// writes it, so the loop reads it without the lock.
	running        []*batch
	window, bytes  int
	positions      []source.Position // as committed, in order
	commit         source.Fault
	commits, joins int64
}

func (m *monitor) setState(state string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.state = state
}

func (m *monitor) begin(a source.Assignment) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.state, m.generation, m.positions = stateConsuming, a.Generation, slices.Clone(a.Positions)
	m.joins++
}

func (m *monitor) end() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.state, m.positions, m.window, m.bytes, m.commit = stateJoining, nil, 0, 0, source.Fault{}
}

func (m *monitor) publish(window, bytes int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.window, m.bytes = window, bytes
}

func (m *monitor) add(b *batch) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.running = append(m.running, b)
}

func (m *monitor) remove(b *batch) {
	m.mu.Lock()
	defer m.mu.Unlock()
	i := slices.Index(m.running, b)
	m.running = slices.Delete(m.running, i, i+1)
}

// unfinished returns the batches that are still at work. The caller holds m.mu.
func (m *monitor) unfinished() []*batch {
	return slices.DeleteFunc(slices.Clone(m.running), func(b *batch) bool { return b.ended.Load() })
}

func (m *monitor) committed(positions []source.Position, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.commit.Observe(err); err != nil {
		return
	}
	m.commits++
	for _, pos := range positions {
		i, _ := slices.BinarySearchFunc(m.positions, pos.Partition, func(p source.Position, id record.Partition) int { return p.Partition.Compare(id) })
		m.positions[i].Offset = pos.Offset
	}
}
