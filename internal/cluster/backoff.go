package cluster

import (
	"context"
	"time"
)

// A Backoff spaces the attempts at a request: 25 ms, doubling up to 500 ms. The
// zero value is ready.
type Backoff struct{ last time.Duration }

// Next returns the pause before the next attempt.
func (b *Backoff) Next() time.Duration {
	b.last = min(max(2*b.last, 25*time.Millisecond), 500*time.Millisecond)
	return b.last
}

// Sleep waits for d and reports whether ctx is still live.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
