package worker

import (
	"time"

	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/source"
)

// A State is what a worker is doing. Its values are public.
type State string

const (
	joining   State = "joining"
	consuming State = "consuming"
	paused    State = "paused"
	draining  State = "draining"
	stopped   State = "stopped"
)

// Status is what the loop knows beside the core.
type Status struct {
	State       State
	Generation  int32 // the latest that it joined
	Joins       int64
	RateLimiter source.Fault
	// AssigningSince is when OnAssigned began, or the join just before it. It is zero once that has returned.
	AssigningSince time.Time
}

// A Snapshot is a worker at one moment.
type Snapshot struct {
	core.View
	Status
	Broker              source.Status
	Panics, DeadLetters int64
}

// A probe must not wait for the loop's work. So if the loop is busy for snapshotPatience, Snapshot
// has the one that the loop has kept, which is from at most keepPeriod before that work began.
const (
	snapshotPatience = 100 * time.Millisecond
	keepPeriod       = time.Second
)

// Snapshot may be called at any time, from any goroutine.
func (w *Worker) Snapshot() Snapshot {
	refreshed := make(chan struct{})
	go func() {
		defer close(refreshed)
		w.mu.Lock()
		defer w.mu.Unlock()
		w.keepSnapshot(time.Now())
	}()
	select {
	case <-refreshed:
	case <-time.After(snapshotPatience):
	}
	s := *w.kept.Load()
	s.Broker = w.member.Status()
	s.Panics = w.panics.Load()
	s.DeadLetters = w.deadLetters.Load()
	return s
}

// keepSnapshot is called with w.mu held.
func (w *Worker) keepSnapshot(now time.Time) {
	s := &Snapshot{View: w.core.View(now), Status: w.status}
	if s.Paused && s.State == consuming {
		s.State = paused
	}
	w.kept.Store(s)
}

func (w *Worker) setState(state State) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.status.State = state
}
