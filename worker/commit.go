package worker

import (
	"context"
	"time"
)

// commit sends the next commit if one is due, off the processing path. Whatever
// finishes while it is in flight goes into the one after.
func (g *generation) commit(ctx context.Context, now time.Time, alarm *alarm) {
	if at, ok := g.ledger.nextReassert(); ok {
		alarm.set(now, at)
	}
	at, ok := g.ledger.dueAt(g.drain.begun)
	if !ok {
		return
	}
	if now.Before(at) {
		alarm.set(now, at)
		return
	}
	positions := g.ledger.next(now)
	if len(positions) == 0 {
		alarm.set(now, now) // the ledger has just gone idle, which may let a batch start
		return
	}
	go func() {
		err := g.src.Commit(ctx, positions)
		if ctx.Err() == nil {
			if err != nil {
				g.log.Retrying("commit failed", err, "generation", g.number)
			}
			g.monitor.committed(positions, err)
			g.reportCommit(positions, time.Since(now), err)
		}
		g.answers <- err
	}()
}

func (g *generation) answer(err error) {
	if err != nil {
		g.drain.commitErr = err
	}
	g.ledger.answer(time.Now(), err)
}
