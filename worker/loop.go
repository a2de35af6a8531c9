package worker

import (
	"context"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// The loop feeds the core and performs its effects. It decides nothing, and never
// calls the processor or the broker: goroutines do, and each reports one event.
type loop struct {
	*Worker
	stop, work context.Context
	values     context.Context // work, without its end
	pending    int             // goroutines that have not reported
	idle       chan job        // to the goroutines that have made a call and wait for another
	timer      *time.Timer
	timerAt    time.Time
	waits      uint8

	// Of the session, if there is one.
	src               source.Session
	origin            Origin
	starts            []source.Start // of the partitions that it has
	commits           context.Context
	cancelCommits     context.CancelFunc
	revoked, stopping bool
	over              *core.Released // once it has no partition left, and will get none
	committing        bool
}

// spawn runs f beside the loop.
func (l *loop) spawn(f func() event) {
	l.pending++
	go func() { l.events <- f() }()
}

func (l *loop) receive(e event) event {
	l.pending--
	return e
}

// consume returns when the last session is drained, and leaves it open.
func (l *loop) consume() error {
	for {
		if err := l.join(); err != nil {
			if l.stop.Err() != nil {
				return nil
			}
			return err
		}
		for l.step(nil); l.over == nil; {
			l.step(l.wait())
		}
		for l.cancelCommits(); l.committing && l.work.Err() == nil; { // so that OnRevoked follows every OnCommit
			l.step(l.receive(<-l.events))
		}
		l.setState(stateJoining)
		l.announce(l.starts, func(h Hooks) func(AssignmentEvent) { return h.OnRevoked }, l.over.Lost)
		if l.work.Err() != nil {
			return nil // Stop reports its own deadline
		}
		if err := l.unclean(l.over); l.stop.Err() != nil {
			return err
		}
		l.src.Close()
		l.src = nil
	}
}

// join goes on serving the calls that were cut short.
func (l *loop) join() (err error) {
	var (
		src      source.Session
		answered bool
	)
	l.spawn(func() event {
		joined, joinErr := l.member.Join(l.stop)
		return func(time.Time) {
			src = joined
			err = joinErr
			answered = true
		}
	})
	for !answered {
		l.step(l.receive(<-l.events))
	}
	if err != nil {
		return err
	}
	first := src.First()
	l.src = src
	l.starts = nil
	l.revoked = false
	l.stopping = false
	l.over = nil
	l.commits, l.cancelCommits = context.WithCancel(l.work)
	l.setState(stateConsuming)
	l.enter(first.Generation)
	l.log.Info("joined the group", "generation", first.Generation, "partitions", len(first.Starts))
	l.open(first.Starts)
	return nil
}

func (l *loop) enter(generation int32) {
	l.origin = Origin{l.cfg.Name, l.cfg.Group, l.id, generation}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.generation = generation
	l.joins++
}

// change applies a change within a session. One that is ending starts nothing.
func (l *loop) change(c source.Change) event {
	if c.Generation != l.origin.Generation {
		l.enter(c.Generation)
	}
	if len(c.Starts) > 0 && !l.revoked && !l.stopping {
		l.log.Info("starting partitions", "generation", c.Generation, "partitions", len(c.Starts))
		l.open(c.Starts)
	}
	if len(c.Revoked) == 0 {
		return nil
	}
	l.log.Info("draining partitions that move", "generation", c.Generation, "partitions", len(c.Revoked))
	return func(now time.Time) {
		if !closed(l.src.Lost()) {
			l.core.Revoke(now, c.Revoked)
		}
	}
}

// release gives up partitions while the session goes on.
func (l *loop) release(r *core.Released) {
	var gone []source.Start
	l.starts = slices.DeleteFunc(l.starts, func(start source.Start) bool {
		_, released := slices.BinarySearchFunc(r.Partitions, start.Partition, record.Partition.Compare)
		if released {
			gone = append(gone, start)
		}
		return released
	})
	_ = l.unclean(r) // which logs it; only a stop has a result
	l.announce(gone, func(h Hooks) func(AssignmentEvent) { return h.OnRevoked }, false)
	l.src.Release(r.Partitions)
}

func (l *loop) open(starts []source.Start) {
	l.starts = append(l.starts, starts...)
	l.mu.Lock()
	for _, start := range starts {
		l.core.Open(time.Now(), start)
	}
	l.mu.Unlock()
	l.announce(starts, func(h Hooks) func(AssignmentEvent) { return h.OnAssigned }, false)
}

// wait returns the session's next event, or nil if it is one that step looks for itself.
func (l *loop) wait() event {
	l.waits++
	if l.waits%4 > 0 && len(l.events) > 0 { // far cheaper than the select
		return l.receive(<-l.events)
	}
	stopped := l.stop.Done()
	revoked := l.src.Revoked()
	if l.stopping {
		stopped = nil
	}
	if l.revoked {
		revoked = nil
	}
	select {
	case b := <-l.src.Blocks():
		return func(now time.Time) { l.core.Fetched(now, b) }
	case e := <-l.events:
		return l.receive(e)
	case c := <-l.src.Changes():
		return l.change(c)
	case <-l.timer.C:
		l.timerAt = time.Time{}
	case <-l.changed:
	case <-stopped:
	case <-revoked:
	case <-l.src.Lost():
	case <-l.work.Done():
	}
	return nil
}

// step gives the core e, if it is not nil, and performs the effects.
func (l *loop) step(e event) {
	l.mu.Lock()
	now := time.Now()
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
		b.Release(l.cfg.Spoil)
	}
	for _, n := range ready.Notices {
		l.report(n)
	}
	if len(ready.Credits) > 0 {
		l.src.SetCredit(ready.Credits)
	}
	if ready.Commit != nil {
		l.commit(ready.Commit, ready.CommitHasNews, now)
	}
	switch r := ready.Released; {
	case r == nil:
	case r.Lost || l.revoked || l.stopping:
		l.over = r
	default:
		l.release(r)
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
		l.state = stateDraining
		partitions := make([]record.Partition, len(l.starts))
		for i, start := range l.starts {
			partitions[i] = start.Partition
		}
		l.core.Revoke(now, partitions)
	}
	if l.stop.Err() != nil {
		l.stopping = true
		l.state = stateDraining
		l.core.Stop(now, l.cutoff, l.deadline)
	}
}

func (l *loop) commit(positions []source.Position, news bool, now time.Time) {
	src := l.src
	ctx := l.commits
	origin := l.origin
	l.committing = true
	l.spawn(func() event {
		results := src.Commit(ctx, positions)
		if ctx.Err() == nil {
			var err error
			if i := slices.IndexFunc(results, func(r source.CommitResult) bool { return r.Err != nil && !r.TooLarge }); i >= 0 {
				err = results[i].Err
				l.log.Retrying("commit failed", err, "generation", origin.Generation, "topic", positions[i].Partition.Topic, "partition", positions[i].Partition.ID)
			}
			resent := slices.ContainsFunc(results, func(r source.CommitResult) bool { return r.TooLarge })
			if err != nil || news && !resent {
				l.reportCommit(origin, positions, time.Since(now), err)
			}
		}
		return func(now time.Time) {
			l.committing = false
			l.core.Committed(now, results)
		}
	})
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
