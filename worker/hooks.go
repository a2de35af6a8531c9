package worker

import (
	"context"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/source"
)

// An Observer hears what a worker does. Each of its functions is user code, and may be nil.
type Observer struct {
	BatchStarted      func(context.Context, Origin, []buffer.Run) context.Context
	BatchEnded        func(context.Context, Origin, core.End)
	Committed         func(at Origin, positions []source.Position, took time.Duration, err error)
	Assigned, Revoked func(at Origin, starts []source.Position, lost bool)
}

// An Origin says where an event happened.
type Origin struct {
	Worker     int
	Generation int32
}

func (w *Worker) announceAssigned(at Origin, starts []source.Position) {
	for _, o := range w.cfg.Observers {
		if o.Assigned != nil {
			w.shieldAs(Caller{InOnAssigned: true, Assigned: starts}, "an assignment hook", func() { o.Assigned(at, starts, false) })
		}
	}
}

func (w *Worker) announceRevoked(at Origin, starts []source.Position, lost bool) {
	for _, o := range w.cfg.Observers {
		if o.Revoked != nil {
			w.shield("an assignment hook", func() { o.Revoked(at, starts, lost) })
		}
	}
}

func (w *Worker) announceCommit(at Origin, positions []source.Position, took time.Duration, err error) {
	for _, o := range w.cfg.Observers {
		if o.Committed != nil {
			w.shield("OnCommit", func() { o.Committed(at, positions, took, err) })
		}
	}
}

// withValues has our cancellation and a hook's values.
type withValues struct {
	context.Context
	values context.Context
}

func (c withValues) Value(key any) any {
	if value := c.values.Value(key); value != nil {
		return value
	}
	return c.Context.Value(key)
}

func (t *task) announceStart(runs []buffer.Run) {
	for _, o := range t.cfg.Observers {
		if o.BatchStarted != nil {
			t.shield("OnBatchStart", func() {
				if ctx := o.BatchStarted(t.ctx, t.origin, runs); ctx != nil {
					t.ctx = withValues{t.ctx, context.WithoutCancel(ctx)}
				}
			})
		}
		t.hookCtx = append(t.hookCtx, t.ctx)
	}
}

func (t *task) announceEnd(end core.End) {
	for i, o := range slices.Backward(t.cfg.Observers) {
		if o.BatchEnded != nil && t.started {
			t.shield("OnBatchEnd", func() { o.BatchEnded(t.hookCtx[i], t.origin, end) })
		}
	}
}
