package worker

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/kqbatch/kqbatch/internal/source"
)

const (
	// faultGrace is how long fetching, committing or rejoining may fail before it
	// is unhealthy. A leader election should not fail a probe.
	faultGrace = 3 * time.Second
	// fullWindowGrace is how old the batch at the head of a full window gets
	// before that is logged.
	fullWindowGrace = 5 * time.Second
)

// The errors that Healthy wraps.
var (
	ErrNotJoined = errors.New("has not joined the group")
	ErrStalled   = errors.New("is stalled")
)

// Healthy returns every reason why the worker cannot make progress, or nil.
func (w *Worker) Healthy() error {
	m := &w.monitor
	m.mu.Lock()
	defer m.mu.Unlock()
	status := w.member.Status()
	if m.joins == 0 {
		if status.Join.Err != nil {
			return fmt.Errorf("worker %d %w: %w", w.id, ErrNotJoined, status.Join.Err)
		}
		return fmt.Errorf("worker %d %w yet", w.id, ErrNotJoined)
	}
	lasting := func(what string, fault source.Fault) error {
		if fault.Err == nil || time.Since(fault.Since) < faultGrace {
			return nil
		}
		return fmt.Errorf("worker %d cannot %s: %w", w.id, what, fault.Err)
	}
	fetching := lasting("fetch", status.Topics)
	for _, pos := range m.positions {
		if fault := status.Partitions[pos.Partition].Fetch; fault.Err != nil {
			fetching = cmp.Or(fetching, lasting(fmt.Sprintf("fetch %s/%d", pos.Partition.Topic, pos.Partition.ID), fault))
		}
	}
	var stalled error
	if running := m.unfinished(); len(running) > 0 && !w.gate.paused() {
		if b := running[0]; time.Since(b.started) >= w.cfg.StallTimeout {
			stalled = fmt.Errorf("worker %d %w: the batch of %s has been running for %v (attempts: %d, last error: %s)",
				w.id, ErrStalled, describe(b.extents), time.Since(b.started).Round(time.Millisecond), b.attempts.Load(), cmp.Or(firstText(b.err()), "none"))
		}
	}
	return errors.Join(stalled, fetching, lasting("commit", m.commit), lasting("rejoin the group", status.Join))
}

// watchHead logs, once, the batch that has held the commit back for too long.
func (g *generation) watchHead(now time.Time, alarm *alarm) {
	if len(g.monitor.running) == 0 || g.monitor.running[0].stalled {
		return
	}
	b, patience := g.monitor.running[0], g.cfg.StallTimeout
	if g.ledger.windowFull() && g.cfg.Window > 1 {
		patience = min(patience, fullWindowGrace)
	}
	if at := b.started.Add(patience); now.Before(at) {
		alarm.set(now, at)
		return
	}
	b.stalled = true
	g.log.Warn("the commit window is stalled behind one batch", "offsets", describe(b.extents), "age", now.Sub(b.started).Round(time.Millisecond),
		"attempts", b.attempts.Load(), "last_error", firstText(b.err()), "window_used", len(g.ledger.window), "window", g.cfg.Window)
}
