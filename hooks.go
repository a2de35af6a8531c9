package kqbatch

import (
	"context"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/source"
	"github.com/kqbatch/kqbatch/worker"
)

// Hooks observe a consumer. Every field is optional. Hooks are called from many
// goroutines at once, and what they report on waits for them, so keep them
// short. A hook that panics is logged and changes nothing else. Hooks may call
// any method of the Consumer: see Seek and Stop.
type Hooks struct {
	// OnBatchStart is called before a batch's first attempt. The values of the
	// context that it returns reach the processor, the handlers and OnBatchEnd;
	// that context's deadline and cancellation do not.
	OnBatchStart func(context.Context, BatchStart) context.Context
	// OnBatchEnd is called once for each batch, when it is settled or cut short.
	OnBatchEnd func(context.Context, BatchEnd)
	// OnCommit is called after each attempt to commit progress.
	OnCommit func(CommitEvent)
	// OnAssigned is called before a generation's first batch, and again for any
	// partitions whose start position comes later. Under Cooperative and ServerSide
	// it comes after each join, and then lists only the partitions that arrive. Nothing
	// of those is delivered until it returns, so it may Seek them. The worker's
	// OnCommit and OnRevoked wait for it too.
	OnAssigned func(AssignmentEvent)
	// OnRevoked is called after the last commit of the partitions that it lists:
	// all of them under Eager or at a stop, and otherwise those that move.
	OnRevoked func(AssignmentEvent)
}

// An Origin says where an event happened.
type Origin struct {
	Name, Group string // as in the Config
	Worker      int
	Generation  int32
}

// BatchStart describes a batch that is about to run.
type BatchStart struct {
	Origin
	// Messages is the hook's own slice. It shares its bytes with the processor,
	// so read them only until the hook returns, and do not change them.
	Messages []kafka.Message
}

// BatchEnd describes a batch that is over.
type BatchEnd struct {
	Origin
	Offsets  []OffsetRange
	Messages int
	Failed   int           // messages given up on
	Attempts int           // calls of ProcessBatch
	Duration time.Duration // since the dispatch, with retries and handlers
	CutShort bool          // not settled: it will be delivered again
	Err      error         // the last failure, even if a later attempt succeeded
}

// CommitEvent describes one commit request.
type CommitEvent struct {
	Origin
	Offsets  []PartitionOffset
	Duration time.Duration
	Err      error // the first, if any partition failed
}

// AssignmentEvent lists partitions, at the offsets where the worker began them.
type AssignmentEvent struct {
	Origin
	Partitions []PartitionOffset
	Lost       bool // in OnRevoked: there was no chance to drain
}

// A PartitionOffset is the next offset to read in a partition.
type PartitionOffset struct {
	Topic     string
	Partition int
	Offset    int64
}

// observer turns a worker's events into those of h. Each call gets slices of its own.
func (h Hooks) observer(cfg Config) worker.Observer {
	origin := func(at worker.Origin) Origin { return Origin{cfg.Name, cfg.Group, at.Worker, at.Generation} }
	assignment := func(hook func(AssignmentEvent)) func(worker.Origin, []source.Position, bool) {
		if hook == nil {
			return nil
		}
		return func(at worker.Origin, starts []source.Position, lost bool) {
			hook(AssignmentEvent{origin(at), offsetsOf(starts), lost})
		}
	}
	o := worker.Observer{Assigned: assignment(h.OnAssigned), Revoked: assignment(h.OnRevoked)}
	if h.OnBatchStart != nil {
		o.BatchStarted = func(ctx context.Context, at worker.Origin, runs []buffer.Run) context.Context {
			return h.OnBatchStart(ctx, BatchStart{origin(at), buffer.Messages(runs)})
		}
	}
	if h.OnBatchEnd != nil {
		o.BatchEnded = func(ctx context.Context, at worker.Origin, end core.End) {
			h.OnBatchEnd(ctx, BatchEnd{
				Origin: origin(at), Offsets: rangesOf(end.Batch.Extents), Messages: end.Batch.Size, Failed: end.Failed,
				Attempts: end.Attempts, Duration: time.Since(end.Batch.Started), CutShort: end.CutShort, Err: end.Err,
			})
		}
	}
	if h.OnCommit != nil {
		o.Committed = func(at worker.Origin, positions []source.Position, took time.Duration, err error) {
			h.OnCommit(CommitEvent{origin(at), offsetsOf(positions), took, err})
		}
	}
	return o
}

func offsetsOf(positions []source.Position) []PartitionOffset {
	offsets := make([]PartitionOffset, len(positions))
	for i, pos := range positions {
		offsets[i] = PartitionOffset{pos.Partition.Topic, int(pos.Partition.ID), pos.Offset}
	}
	return offsets
}
