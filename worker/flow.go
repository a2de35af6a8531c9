package worker

import (
	"errors"
	"time"

	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/retry"
)

// permit asks the limiter until it agrees, or the batch is cancelled. It does not wait
// for a limiter that ignores its context.
func (t *task) permit(messages int) event {
	ctx := t.ctx
	for attempt := 1; ctx.Err() == nil; attempt++ {
		outcomes := make(chan outcome, 1)
		go protect(func() error { return probed(t.cfg.Limiter(ctx, messages)) }, func(out outcome) { outcomes <- out })
		var out outcome
		select {
		case out = <-outcomes:
		case <-ctx.Done():
		}
		if out.err == nil || ctx.Err() != nil {
			break
		}
		t.logPanic("the limiter", out)
		t.log.Retrying("the limiter failed; no call starts until it agrees", out.err, "messages", messages)
		t.steer(func() { t.limiter.Observe(time.Now(), out.err) })
		select {
		case <-time.After(t.pause(attempt, out.err)):
		case <-ctx.Done():
		}
	}
	return func(now time.Time) {
		t.limiter.Observe(now, nil)
		t.core.RateWaited(now, t.batch)
	}
}

// throttle begins the longest hold that a failed call asks for, if any.
func (t *task) throttle(res *core.Result, attempt int) {
	var cause error
	usual := false
	for _, f := range append([]retry.Fault{res.Fault}, res.Each...) {
		if asked, ok := errors.AsType[*throttled](f.Err); ok && f.Throttled {
			cause = f.Err
			res.Hold = max(res.Hold, asked.hold)
			usual = usual || asked.hold <= 0
		}
	}
	if cause == nil {
		return
	}
	res.Throttled = true
	switch {
	case t.cfg.NoHolds:
		res.Hold = t.pause(attempt, cause)
	case usual:
		res.Hold = max(res.Hold, t.pause(attempt, cause))
	}
	t.cfg.Gate.Hold(time.Now(), res.Hold)
	t.log.Seldom("the sink is throttling; every call waits", "pause", res.Hold, "error", cause)
}
