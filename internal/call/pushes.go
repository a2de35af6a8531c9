package call

import (
	"cmp"
	"context"
	"sync"
)

// Pushes counts what a call has pushed to producers, so that it is not settled before that is stored.
// The zero value is ready. It is safe for concurrent use.
type Pushes struct {
	mu      sync.Mutex
	current *round
}

// A round is the pushes between two calls of Wait or Forget.
type round struct {
	pending int
	err     error         // the first
	idle    chan struct{} // nil until Wait needs it
}

// Add counts a push. Call done once, with why it was not stored, or nil.
func (p *Pushes) Add() (done func(error)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.current == nil {
		p.current = &round{}
	}
	r := p.current
	r.pending++
	return func(err error) {
		p.mu.Lock()
		defer p.mu.Unlock()
		r.err = cmp.Or(r.err, err)
		r.pending--
		if r.pending == 0 && r.idle != nil {
			close(r.idle)
		}
	}
}

// Wait returns nil once all that has been pushed so far is stored.
func (p *Pushes) Wait(ctx context.Context) error {
	p.mu.Lock()
	r := p.current
	p.current = nil
	waiting := r != nil && r.pending > 0
	if waiting {
		r.idle = make(chan struct{})
	}
	p.mu.Unlock()
	if r == nil {
		return nil
	}
	if waiting {
		select {
		case <-r.idle:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return r.err
}

// Forget has the next Wait ignore what has been pushed so far.
func (p *Pushes) Forget() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.current = nil
}
