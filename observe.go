package kqbatch

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/worker"
)

type (
	// Stats is a snapshot of a consumer: its Workers, Partitions, Held partitions, Totals
	// and Limit. It marshals to JSON. See [worker.Stats].
	Stats = worker.Stats
	// WorkerStats describes one group member: its State, Running batches, WindowUsed of its
	// Window, BufferedBytes and Oldest batch. See [worker.WorkerStats].
	WorkerStats = worker.WorkerStats
	// BatchStats describes the batch that holds a worker's commit back: its Offsets,
	// AgeSeconds, Attempts and LastError. See [worker.BatchStats].
	BatchStats = worker.BatchStats
	// PartitionStats describes an assigned partition: its Topic, Partition, Committed offset,
	// LogEnd and Lag, and whether it is Paused. See [worker.PartitionStats].
	PartitionStats = worker.PartitionStats
	// A HeldPartition says which Topic and Partition cannot commit, at what Offset, Since when
	// and for what Reason. See [worker.HeldPartition].
	HeldPartition = worker.HeldPartition
	// Totals count from Start: Messages, Batches, Failed, Retries, Panics, DeadLetters, Commits,
	// Rebalances and Expired. See [worker.Totals].
	Totals = worker.Totals
	// An OffsetRange is the First and Last offset that a batch has of a Topic and Partition.
	// See [worker.OffsetRange].
	OffsetRange = worker.OffsetRange

	// Hooks are optional functions that observe a consumer: OnBatchStart, OnBatchEnd, OnCommit,
	// OnAssigned and OnRevoked. See [worker.Hooks].
	Hooks = worker.Hooks
	// An Origin says where an event happened: Name, Group, Worker and Generation. See [worker.Origin].
	Origin = worker.Origin
	// BatchStart has the Origin and the Messages of a batch that is about to run. See [worker.BatchStart].
	BatchStart = worker.BatchStart
	// BatchEnd describes a batch that is settled or CutShort: its Offsets, Messages, Failed,
	// Attempts, Duration and Err. See [worker.BatchEnd].
	BatchEnd = worker.BatchEnd
	// CommitEvent describes one commit request: its Offsets, Duration and Err. See [worker.CommitEvent].
	CommitEvent = worker.CommitEvent
	// AssignmentEvent lists the Partitions that arrive or leave, and whether they were Lost.
	// See [worker.AssignmentEvent].
	AssignmentEvent = worker.AssignmentEvent
	// A PartitionOffset is the next Offset to read in a Topic and Partition. See [worker.PartitionOffset].
	PartitionOffset = worker.PartitionOffset
)

var (
	// ErrNotJoined says that a worker has never joined the group, or that the
	// consumer is not running. It suits a readiness probe.
	ErrNotJoined = worker.ErrNotJoined
	// ErrStalled says that a batch has been running for StallTimeout. It suits a
	// liveness probe.
	ErrStalled = worker.ErrStalled
)

// Stats returns a snapshot. It does no I/O, and is safe at any time.
func (c *Consumer) Stats() Stats {
	s := Stats{Name: c.cfg.Name, Group: c.cfg.Group, Workers: []WorkerStats{}, Partitions: []PartitionStats{}}
	for _, w := range c.workers {
		w.AddStats(&s)
	}
	if c.gate != nil {
		gate := c.gate.State(time.Now())
		s.ThrottledSeconds = gate.Held.Seconds()
		if c.cfg.Adaptive {
			s.Limit = gate.Limit
		}
	}
	slices.SortFunc(s.Partitions, func(a, b PartitionStats) int {
		return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Partition, b.Partition))
	})
	slices.SortFunc(s.Held, func(a, b HeldPartition) int {
		return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Partition, b.Partition))
	})
	return s
}

// Healthy returns nil, or an error that names every cause: a worker has never
// joined (ErrNotJoined), has had one batch running for StallTimeout
// (ErrStalled), has a partition with no start position, gets an error from the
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
	if fault := c.endsFault.Load(); fault != nil {
		return fmt.Errorf("kqbatch: the consumer %w, because StopAtEnd cannot find the ends: %w", ErrNotJoined, *fault)
	}
	var causes []error
	for _, w := range c.workers {
		causes = append(causes, w.Healthy())
	}
	if err := errors.Join(causes...); err != nil {
		return fmt.Errorf("kqbatch: %w", err)
	}
	return nil
}
