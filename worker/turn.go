package worker

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// step gives the core e, if it is not nil, and performs the effects.
func (l *loop) step(e event) {
	l.mu.Lock()
	now := time.Now()
	if now.Sub(l.keptAt) >= keepPeriod {
		l.keptAt = now
		l.keepSnapshot(now)
	}
	l.steerCore(now) // first, so that nothing that a cancellation caused is taken for a failure
	if e != nil {
		e(now)
	}
	ready := l.turn(now)
	if at, ok := l.core.Deadline(); ok && (l.timerAt.IsZero() || at.Before(l.timerAt)) {
		l.timerAt = at
		l.timer.Reset(at.Sub(now))
	}
	l.startTasks(ready)
	l.answerSeeks(ready.Sought)
	l.mu.Unlock()

	for _, b := range ready.Freed {
		b.Release(l.cfg.Reuse && l.cfg.CheckBytes)
	}
	for _, n := range ready.Notices {
		l.report(n)
	}
	if len(ready.Credits) > 0 {
		l.src.SetCredit(ready.Credits)
	}
	if l.src != nil && ready.Spare != l.spare {
		l.spare = ready.Spare
		l.src.SetSpare(l.spare)
	}
	if ready.Commit != nil {
		l.commit(ready.Commit, ready.CommitHasNews, now)
	}
	switch r := ready.Released; {
	case r == nil:
	case r.Lost || l.revoked || l.stopping:
		l.over = r
	default:
		l.afterAssigned = append(l.afterAssigned, func() { l.release(r) })
	}
	for !l.assigning && len(l.afterAssigned) > 0 {
		next := l.afterAssigned[0]
		l.afterAssigned = l.afterAssigned[1:]
		next()
	}
}

// turn has the core make every decision that it can, and answers for the shared limiter. The caller holds l.mu.
func (w *Worker) turn(now time.Time) *core.Ready {
	c := w.core
	w.permits.Apply(now, c.Reports())
	c.Begin(now, w.permits.State(now))
	for request, ok := c.NextRequest(now); ok; request, ok = c.NextRequest(now) {
		w.permits.Apply(now, c.Reports())
		if request.GiveUps > 0 {
			c.AllowGiveUps(now, w.permits.GiveUp(now, request.GiveUps))
		} else if permit, granted := w.permits.Acquire(now, request.Call); granted {
			c.StartCall(now, permit)
		} else {
			c.Denied()
		}
	}
	ready := c.Finish(now)
	w.permits.Apply(now, c.Reports())
	return ready
}

// steerCore passes on the ends of the session, of the consumer and of its work.
func (l *loop) steerCore(now time.Time) {
	switch {
	case l.over != nil || l.src == nil:
		return
	case l.work.Err() != nil, closed(l.src.Lost()):
		l.core.Lose()
		return
	case !l.revoked && closed(l.src.Revoked()):
		l.revoked = true
		l.status.State = draining
		partitions := make([]record.Partition, len(l.starts))
		for i, start := range l.starts {
			partitions[i] = start.Partition
		}
		l.core.Revoke(now, partitions)
	}
	if l.stop.Err() != nil {
		l.stopping = true
		l.status.State = draining
		l.core.Stop(now, l.cutoff, l.deadline)
	}
}

func (l *loop) commit(positions []source.Position, news bool, now time.Time) {
	src := l.src
	ctx := l.commits
	origin := l.origin
	later := l.assigning
	l.committing = true
	l.spawn(func() event {
		results := src.Commit(ctx, positions)
		took := time.Since(now)
		report := func() { l.reportCommit(origin, positions, results, news, took) }
		wanted := ctx.Err() == nil
		if wanted && !later {
			report()
		}
		return func(now time.Time) {
			if wanted && later {
				l.afterAssigned = append(l.afterAssigned, report)
			}
			l.committing = false
			l.core.Committed(now, results)
		}
	})
}

// reportCommit says nothing of a renewal that succeeds, or of a commit that is sent again at once with less metadata.
func (w *Worker) reportCommit(at Origin, positions []source.Position, results []source.CommitResult, news bool, took time.Duration) {
	var err error
	if i := slices.IndexFunc(results, func(r source.CommitResult) bool { return r.Err != nil && !r.TooLarge }); i >= 0 {
		p := positions[i].Partition
		err = results[i].Err
		w.log.Retrying("commit failed", err, "generation", at.Generation, "topic", p.Topic, "partition", p.ID)
	}
	resent := slices.ContainsFunc(results, func(r source.CommitResult) bool { return r.TooLarge })
	if err != nil || news && !resent {
		w.announceCommit(at, positions, took, err)
	}
}
