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

	// Of the generation, if there is one.
	src               source.Generation
	origin            Origin
	starts            []source.Start
	commits           context.Context
	cancelCommits     context.CancelFunc
	revoked, stopping bool
	released          *core.Released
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

// consume returns when the last generation is drained, and leaves it open.
func (l *loop) consume() error {
	for {
		if err := l.join(); err != nil {
			if l.stop.Err() != nil {
				return nil
			}
			return err
		}
		for l.step(nil); l.released == nil; {
			l.step(l.wait())
		}
		released := l.released
		for l.cancelCommits(); l.committing && l.work.Err() == nil; { // so that OnRevoked follows every OnCommit
			l.step(l.receive(<-l.events))
		}
		l.setState(stateJoining)
		l.announce(l.starts, func(h Hooks) func(AssignmentEvent) { return h.OnRevoked }, released.Lost)
		if l.work.Err() != nil {
			return nil // Stop reports its own deadline
		}
		if err := l.unclean(released); l.stop.Err() != nil {
			return err
		}
		l.src.Close()
		l.src = nil
	}
}

// join goes on serving the calls that were cut short.
func (l *loop) join() (err error) {
	var (
		src      source.Generation
		answered bool
	)
	l.spawn(func() event {
		joined, joinErr := l.member.Join(l.stop)
		return func(time.Time) { src, err, answered = joined, joinErr, true }
	})
	for !answered {
		l.step(l.receive(<-l.events))
	}
	if err != nil {
		return err
	}
	assignment := src.Assignment()
	l.src, l.starts, l.revoked, l.stopping, l.released = src, nil, false, false, nil
	l.origin = Origin{l.cfg.Name, l.cfg.Group, l.id, assignment.Generation}
	l.commits, l.cancelCommits = context.WithCancel(l.work)
	l.mu.Lock()
	l.state, l.generation, l.joins = stateConsuming, assignment.Generation, l.joins+1
	l.mu.Unlock()
	l.log.Info("joined the group", "generation", assignment.Generation, "partitions", len(assignment.Starts))
	l.open(assignment.Starts)
	return nil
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

// wait returns the generation's next event, or nil if it is one that step looks for itself.
func (l *loop) wait() event {
	if l.waits++; l.waits%4 > 0 && len(l.events) > 0 { // far cheaper than the select
		return l.receive(<-l.events)
	}
	late, stopped, revoked := l.src.Late(), l.stop.Done(), l.src.Revoked()
	if l.stopping {
		stopped, late = nil, nil
	}
	if l.revoked {
		revoked, late = nil, nil
	}
	select {
	case b := <-l.src.Blocks():
		return func(now time.Time) { l.core.Fetched(now, b) }
	case e := <-l.events:
		return l.receive(e)
	case starts := <-late:
		l.open(starts)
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
	ready := l.core.Advance(now)
	if at, ok := l.core.Deadline(); ok && (l.timerAt.IsZero() || at.Before(l.timerAt)) {
		l.timerAt = at
		l.timer.Reset(at.Sub(now))
	}
	l.startTasks(ready)
	l.mu.Unlock()

	for _, n := range ready.Notices {
		l.report(n)
	}
	if len(ready.Demands) > 0 {
		l.src.Demand(ready.Demands)
	}
	if ready.Commit != nil {
		l.commit(ready.Commit, now)
	}
	if ready.Released != nil {
		l.released = ready.Released
	}
}

// steerCore passes on the ends of the generation, of the consumer and of its work.
func (l *loop) steerCore(now time.Time) {
	switch {
	case l.released != nil || l.src == nil:
		return
	case l.work.Err() != nil, closed(l.src.Lost()):
		l.core.Lose()
		return
	case !l.revoked && closed(l.src.Revoked()):
		l.revoked, l.state = true, stateDraining
		partitions := make([]record.Partition, len(l.starts))
		for i, start := range l.starts {
			partitions[i] = start.Partition
		}
		l.core.Revoke(now, partitions)
	}
	if l.stop.Err() != nil {
		l.stopping, l.state = true, stateDraining
		l.core.Stop(now, l.cutoff, l.deadline)
	}
}

func (l *loop) commit(positions []source.Position, now time.Time) {
	src, ctx, origin := l.src, l.commits, l.origin
	l.committing = true
	l.spawn(func() event {
		results := src.Commit(ctx, positions)
		if ctx.Err() == nil {
			var err error
			if i := slices.IndexFunc(results, func(r source.CommitResult) bool { return r.Err != nil }); i >= 0 {
				err = results[i].Err
				l.log.Retrying("commit failed", err, "generation", origin.Generation, "topic", positions[i].Partition.Topic, "partition", positions[i].Partition.ID)
			}
			l.reportCommit(origin, positions, time.Since(now), err)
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
