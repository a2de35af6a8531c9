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
	keptAt     time.Time // of the last snapshot that it kept

	session
}

// A session is the loop's part of a source.Session.
type session struct {
	src               source.Session // nil between two sessions
	origin            Origin
	starts            []source.Position // of the partitions that it has
	commits           context.Context
	cancelCommits     context.CancelFunc
	revoked, stopping bool
	over              *core.Released // once it has no partition left, and will get none
	committing        bool
	spare             int  // as src last heard
	assigning         bool // OnAssigned is running
	// afterAssigned has what calls other hooks, and so waits for OnAssigned. A program may hold one
	// lock in all of them.
	afterAssigned []func()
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
		l.step(nil)
		for l.over == nil {
			l.step(l.wait())
		}
		l.cancelCommits()
		for l.committing && l.work.Err() == nil { // so that OnRevoked follows every OnCommit
			l.step(l.receive(<-l.events))
		}
		l.setState(joining)
		l.announceRevoked(l.origin, l.starts, l.over.Lost)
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
	l.session = session{src: src}
	l.commits, l.cancelCommits = context.WithCancel(l.work)
	l.setState(consuming)
	l.steer(func() { l.status.AssigningSince = time.Now() }) // before it shows as joined
	l.enter(first.Generation)
	l.log.Info("joined the group", "generation", first.Generation, "partitions", len(first.Starts))
	l.open(first.Starts)
	return nil
}

func (l *loop) enter(generation int32) {
	l.origin = Origin{l.id, generation}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.status.Generation = generation
	l.status.Joins++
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
		if l.over == nil && !closed(l.src.Lost()) {
			l.core.Revoke(now, c.Revoked)
		}
	}
}

// release gives up partitions while the session goes on.
func (l *loop) release(r *core.Released) {
	var gone []source.Position
	l.starts = slices.DeleteFunc(l.starts, func(start source.Position) bool {
		_, released := slices.BinarySearchFunc(r.Partitions, start.Partition, record.Partition.Compare)
		if released {
			gone = append(gone, start)
		}
		return released
	})
	_ = l.unclean(r) // which logs it; only a stop has a result
	l.announceRevoked(l.origin, gone, false)
	l.src.Release(r.Partitions)
}

func (l *loop) open(starts []source.Start) {
	positions := make([]source.Position, len(starts))
	l.mu.Lock()
	l.status.AssigningSince = time.Now()
	for i, start := range starts {
		l.core.Open(time.Now(), start)
		positions[i] = start.Position
	}
	l.mu.Unlock()
	l.starts = append(l.starts, positions...)
	if slices.ContainsFunc(l.cfg.Observers, func(o Observer) bool { return o.Assigned != nil }) {
		l.awaitAssigned(positions)
	}
	l.steer(func() { l.status.AssigningSince = time.Time{} })
}

// awaitAssigned runs the hooks beside the loop, so that they can seek. It takes no block until
// they have returned, so nothing of the new partitions is delivered.
func (l *loop) awaitAssigned(positions []source.Position) {
	origin := l.origin
	l.assigning = true
	l.spawn(func() event {
		l.announceAssigned(origin, positions)
		return func(time.Time) { l.assigning = false }
	})
	for l.assigning {
		l.step(l.wait())
	}
}

// wait returns the session's next event, or nil if it is one that step looks for itself.
func (l *loop) wait() event {
	l.waits++
	if l.waits%4 > 0 && len(l.events) > 0 { // far cheaper than the select
		return l.receive(<-l.events)
	}
	if l.over != nil { // and it waits only for OnAssigned
		return l.receive(<-l.events)
	}
	blocks := l.src.Blocks()
	changes := l.src.Changes()
	if l.assigning {
		blocks = nil
		changes = nil
	}
	stop := l.stop.Done()
	revoked := l.src.Revoked()
	if l.stopping {
		stop = nil
	}
	if l.revoked {
		revoked = nil
	}
	select {
	case b := <-blocks:
		return func(now time.Time) { l.core.Fetched(now, b) }
	case ends := <-l.src.Ends():
		return func(time.Time) { l.core.LogEnds(ends) }
	case e := <-l.events:
		return l.receive(e)
	case c := <-changes:
		return l.change(c)
	case <-l.timer.C:
		l.timerAt = time.Time{}
	case <-l.changed:
	case <-stop:
	case <-revoked:
	case <-l.src.Lost():
	case <-l.work.Done():
	}
	return nil
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
