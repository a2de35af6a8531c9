package worker

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// faultGrace is how long fetching, committing or rejoining may fail before it is
// unhealthy. A leader election should not fail a probe.
const faultGrace = 3 * time.Second

// The errors that Healthy wraps.
var (
	ErrNotJoined = errors.New("has not joined the group")
	ErrStalled   = errors.New("is stalled")
)

// Healthy returns every reason why the worker cannot make progress, or nil.
func (w *Worker) Healthy() error {
	s := w.snapshot()
	if s.joins == 0 {
		if s.Join.Err != nil {
			return fmt.Errorf("worker %d %w: %w", w.id, ErrNotJoined, s.Join.Err)
		}
		return fmt.Errorf("worker %d %w yet", w.id, ErrNotJoined)
	}
	lasting := func(fault source.Fault, what string, p ...record.Partition) error {
		if fault.Err == nil || time.Since(fault.Since) < faultGrace {
			return nil
		}
		for _, p := range p {
			what += fmt.Sprintf(" %s/%d", p.Topic, p.ID)
		}
		return fmt.Errorf("worker %d cannot %s: %w", w.id, what, fault.Err)
	}
	var stalled, limiting, refusing, starting, committing error
	fetching := lasting(s.Topics, "fetch")
	for _, l := range s.View.Partitions {
		fetching = cmp.Or(fetching, lasting(s.Status.Partitions[l.Partition].Fetch, "fetch", l.Partition))
		committing = cmp.Or(committing, lasting(l.Commit, "commit", l.Partition))
	}
	if len(s.Unstarted) > 0 { // with no grace: what is written meanwhile may be skipped under "last"
		p := slices.MinFunc(slices.Collect(maps.Keys(s.Unstarted)), record.Partition.Compare)
		starting = fmt.Errorf("worker %d cannot start %s/%d: %w", w.id, p.Topic, p.ID, s.Unstarted[p].Err)
	}
	if b := s.Stalled; b != nil && !s.Paused {
		stalled = fmt.Errorf("worker %d %w: the batch of %s has been running for %v (attempts: %d, last error: %s)",
			w.id, ErrStalled, describe(b.Extents), age(b.Started), b.Attempts, cmp.Or(firstText(b.Err), "none"))
	}
	if b := s.OverLimit; b != nil {
		refusing = fmt.Errorf("worker %d has reached the dead-letter limit, which holds the batch of %s (last error: %s)", w.id, describe(b.Extents), firstText(b.Err))
	}
	if s.limiter.Err != nil {
		limiting = fmt.Errorf("worker %d gets an error from the limiter: %w", w.id, s.limiter.Err)
	}
	return errors.Join(stalled, limiting, refusing, starting, fetching, committing, lasting(s.Heartbeat, "reach the coordinator"), lasting(s.Join, "rejoin the group"))
}
