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
}

// A Snapshot is a worker at one moment.
type Snapshot struct {
	core.View
	Status
	Broker              source.Status
	Panics, DeadLetters int64
}

// Snapshot may be called at any time, from any goroutine.
func (w *Worker) Snapshot() Snapshot {
	w.mu.Lock()
	defer w.mu.Unlock()
	s := Snapshot{View: w.core.View(time.Now()), Status: w.status, Broker: w.member.Status(), Panics: w.panics.Load(), DeadLetters: w.deadLetters.Load()}
	if s.Paused && s.State == consuming {
		s.State = paused
	}
	return s
}

func (w *Worker) setState(state State) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.status.State = state
}
