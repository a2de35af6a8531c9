package worker

import (
	"context"
	"sync"
)

// A gate holds new batches back while the consumer is paused.
type gate struct {
	changed chan struct{} // wakes the worker's loop

	mu      sync.Mutex
	resumed chan struct{} // nil unless paused
}

func (g *gate) set(paused bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case paused && g.resumed == nil:
		g.resumed = make(chan struct{})
	case !paused && g.resumed != nil:
		close(g.resumed)
		g.resumed = nil
	}
	select {
	case g.changed <- struct{}{}:
	default:
	}
}

func (g *gate) current() chan struct{} {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.resumed
}

func (g *gate) paused() bool { return g.current() != nil }

// pass waits until the gate is open. It reports false if ctx ends first.
func (g *gate) pass(ctx context.Context) bool {
	for resumed := g.current(); resumed != nil; resumed = g.current() {
		select {
		case <-resumed:
		case <-ctx.Done():
			return false
		}
	}
	return true
}
