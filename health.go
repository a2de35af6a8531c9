package kqbatch

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
	"github.com/kqbatch/kqbatch/worker"
)

// faultGrace is how long fetching, committing or rejoining may fail before it is
// unhealthy. A leader election should not fail a probe.
const faultGrace = 3 * time.Second

var (
	// ErrNotJoined says that a worker has never joined the group, or that the
	// consumer is not running. It suits a readiness probe.
	ErrNotJoined = errors.New("has not joined the group")
	// ErrStalled says that a batch, or OnAssigned, has been running for StallTimeout, retries included.
	ErrStalled = errors.New("is stalled")
	// ErrHung comes with ErrStalled if one call of user code has not returned in all that time.
	// It suits a liveness probe: a restart may end such a call, but does not mend a sink or a message.
	ErrHung = errors.New("is hung")
)

// Healthy returns nil, or an error that names every cause: a worker has never
// joined (ErrNotJoined), has had one batch running for StallTimeout
// (ErrStalled), has a partition that it cannot start, gets an error from the
// limiter, is past the dead-letter limit, or has failed to fetch, commit or rejoin for 3 s. Idle, paused and unassigned workers are healthy, and
// so is one with a partition that the sink has held for less than StallTimeout.
// It does no I/O.
func (c *Consumer) Healthy() error {
	if c.invalid != nil {
		return fmt.Errorf("kqbatch: the consumer %w: %w", ErrNotJoined, c.invalid)
	}
	select {
	case <-c.done:
		return errors.Join(fmt.Errorf("kqbatch: the consumer has stopped, so it %w", ErrNotJoined), c.err)
	default:
	}
	if fault := c.ends.fault.Load(); fault != nil {
		return fmt.Errorf("kqbatch: the consumer %w, because StopAtEnd cannot find the ends: %w", ErrNotJoined, *fault)
	}
	var causes []error
	for id, w := range c.workers {
		for _, cause := range c.troubles(new(w.Snapshot())) {
			causes = append(causes, fmt.Errorf("worker %d %w", id, cause))
		}
	}
	if err := errors.Join(causes...); err != nil {
		return fmt.Errorf("kqbatch: %w", err)
	}
	return nil
}

func lasting(fault source.Fault) bool {
	return fault.Err != nil && time.Since(fault.Since) >= faultGrace
}

// troubles returns every reason why a worker cannot make progress. Each text goes on from the worker's name.
func (c *Consumer) troubles(w *worker.Snapshot) []error {
	switch {
	case !w.AssigningSince.IsZero() && time.Since(w.AssigningSince) >= c.cfg.StallTimeout:
		return []error{fmt.Errorf("%w: OnAssigned %w, and has been running for %v", ErrStalled, ErrHung, time.Since(w.AssigningSince).Round(time.Second))}
	case w.Joins > 0:
		return append(sinkTroubles(w), brokerTroubles(w)...)
	case w.Broker.Join.Err != nil:
		return []error{fmt.Errorf("%w: %w", ErrNotJoined, w.Broker.Join.Err)}
	}
	return []error{fmt.Errorf("%w yet", ErrNotJoined)}
}

func sinkTroubles(w *worker.Snapshot) (causes []error) {
	if b := w.Stalled; b != nil && !w.Paused {
		causes = append(causes, fmt.Errorf("%w: the batch of %s has been running for %v (attempts: %d, last error: %s)",
			ErrStalled, b.Extents, time.Since(b.Started).Round(time.Millisecond), b.Attempts, cmp.Or(textOf(b.Err), "none")))
	}
	if b := w.Hung; b != nil && !w.Paused {
		causes = append(causes, fmt.Errorf("%w: a call with the batch of %s has not returned", ErrHung, b.Extents))
	}
	if err := w.RateLimiter.Err; err != nil {
		causes = append(causes, fmt.Errorf("gets an error from the limiter: %w", err))
	}
	if b := w.OverLimit; b != nil {
		causes = append(causes, fmt.Errorf("has reached the dead-letter limit, which holds the batch of %s (last error: %s)", b.Extents, textOf(b.Err)))
	}
	return causes
}

// brokerTroubles names only the first partition that has each kind.
func brokerTroubles(w *worker.Snapshot) []error {
	cannot := func(fault source.Fault, what string) error {
		if !lasting(fault) {
			return nil
		}
		return fmt.Errorf("cannot %s: %w", what, fault.Err)
	}
	broker := &w.Broker
	var starting, committing, reading error
	if len(broker.Unstarted) > 0 { // with no grace: what is written meanwhile may be skipped under "last"
		p := slices.MinFunc(slices.Collect(maps.Keys(broker.Unstarted)), record.Partition.Compare)
		starting = fmt.Errorf("cannot start %s/%d: %w", p.Topic, p.ID, broker.Unstarted[p].Err)
	}
	fetching := cannot(broker.Topics, "fetch")
	for _, p := range w.Partitions {
		if fault := broker.Partitions[p.Partition].Fetch; fetching == nil && lasting(fault) {
			fetching = cannot(fault, fmt.Sprintf("fetch %s/%d", p.Partition.Topic, p.Partition.ID))
		}
		if reading == nil && p.Held != nil && p.Held.Cause == core.Metadata {
			reading = fmt.Errorf("cannot start %s/%d: %w", p.Partition.Topic, p.Partition.ID, p.Held.Err)
		}
		if committing == nil && lasting(p.Commit) {
			committing = cannot(p.Commit, fmt.Sprintf("commit %s/%d", p.Partition.Topic, p.Partition.ID))
		}
	}
	causes := []error{starting, reading, fetching, committing, cannot(broker.Heartbeat, "reach the coordinator"), cannot(broker.Join, "rejoin the group")}
	return slices.DeleteFunc(causes, func(err error) bool { return err == nil })
}
