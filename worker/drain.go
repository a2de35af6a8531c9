package worker

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// A drain is how a generation ends, short of being lost. A stop runs what is
// buffered and has no time limit of its own. A rebalance keeps the whole group
// waiting, so it runs as little as it can, within DrainTimeout. Both can happen
// to one generation.
type drain struct {
	begun, stopping, revoked bool

	deadline  time.Time // of a rebalance
	timedOut  bool      // the deadline has cancelled the work
	cancelled int       // batches that were running then
	commitErr error     // the latest
}

// steer starts a drain, or ends its time, when that is called for.
func (g *generation) steer(stop context.Context, now time.Time, alarm *alarm) {
	d := &g.drain
	if !d.revoked && closed(g.src.Revoked()) {
		d.revoked, d.deadline = true, now.Add(g.cfg.DrainTimeout)
		// A message that waits below a dispatched one still runs, or the commit
		// would stop at it and the next owner would repeat what has finished.
		// A run has no holes, so all of it is on one side of top.
		g.intake.dropWaiting(func(r run) bool { return r.first() >= r.block.partition.top })
	}
	d.stopping = d.stopping || closed(stop.Done())
	if !d.begun && (d.stopping || d.revoked) {
		d.begun = true
		g.src.StopFetching()
		g.unsettle()
		g.intake.dropInboxes(every)
		g.ledger.reassert(now)
		g.monitor.setState(stateDraining)
	}
	if d.begun && g.gate.paused() {
		g.intake.dropWaiting(every)
	}
	if !d.revoked {
		return
	}
	if !d.timedOut && !now.Before(d.deadline) {
		d.timedOut, d.cancelled = true, g.running
		g.cancelWork()
		g.intake.dropWaiting(every)
		if d.cancelled > 0 {
			g.log.Warn("DrainTimeout has passed; cancelling the running batches, which will be delivered again", "batches", d.cancelled, "drain_timeout", g.cfg.DrainTimeout)
		}
	}
	if d.timedOut {
		alarm.set(now, d.deadline.Add(g.cfg.CommitGrace))
	} else {
		alarm.set(now, d.deadline)
	}
}

// drained reports whether the drain is over, and if so what it left undone.
func (g *generation) drained(now time.Time) (bool, error) {
	d := &g.drain
	switch {
	case !d.begun, !d.timedOut && (g.running > 0 || g.waiting.Len() > 0):
		return false, nil
	case g.ledger.idle() && d.cancelled > 0:
		return true, fmt.Errorf("a rebalance cut %d batches short after DrainTimeout", d.cancelled)
	case g.ledger.idle():
		return true, nil
	case d.timedOut && !now.Before(d.deadline.Add(g.cfg.CommitGrace)):
		err := errors.Join(errors.New("the last commit before a rebalance was not acknowledged"), d.commitErr)
		g.log.Error("settled messages will be delivered again", "error", err)
		return true, err
	}
	return false, nil
}

// lost returns the error of a generation that has ended without a drain.
func (g *generation) lost() error {
	if len(g.ledger.window) == 0 {
		return nil
	}
	return errors.Join(fmt.Errorf("membership of the group was lost with %d batches not committed", len(g.ledger.window)), g.drain.commitErr)
}
