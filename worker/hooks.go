package worker

import (
	"context"
	"slices"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/source"
)

// Hooks observe a consumer. Every field is optional. Hooks are called from many
// goroutines at once, and what they report on waits for them, so keep them
// short. A hook that panics is logged and changes nothing else. Hooks may call
// Stats, Healthy, Pause and Resume, but must not wait for Stop.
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
	// it comes after each join, and then lists only the partitions that arrive.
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

func offsetOf(pos source.Position) PartitionOffset {
	return PartitionOffset{pos.Partition.Topic, int(pos.Partition.ID), pos.Offset}
}

func (l *loop) announce(starts []source.Start, choose func(Hooks) func(AssignmentEvent), lost bool) {
	for _, h := range l.cfg.Hooks {
		if hook := choose(h); hook != nil {
			offsets := make([]PartitionOffset, len(starts))
			for i, start := range starts {
				offsets[i] = offsetOf(start.Position)
			}
			l.shield("an assignment hook", func() { hook(AssignmentEvent{l.origin, offsets, lost}) })
		}
	}
}

func (w *Worker) reportCommit(origin Origin, positions []source.Position, took time.Duration, err error) {
	for _, h := range w.cfg.Hooks {
		if h.OnCommit != nil {
			offsets := make([]PartitionOffset, len(positions))
			for i, pos := range positions {
				offsets[i] = offsetOf(pos)
			}
			w.shield("OnCommit", func() { h.OnCommit(CommitEvent{origin, offsets, took, err}) })
		}
	}
}

// withValues has our cancellation and a hook's values.
type withValues struct {
	context.Context
	values context.Context
}

func (c withValues) Value(key any) any {
	if value := c.values.Value(key); value != nil {
		return value
	}
	return c.Context.Value(key)
}

func (t *task) startHooks(runs []buffer.Run) {
	for _, h := range t.cfg.Hooks {
		if h.OnBatchStart != nil {
			t.shield("OnBatchStart", func() {
				if ctx := h.OnBatchStart(t.ctx, BatchStart{t.origin, buffer.Messages(runs)}); ctx != nil {
					t.ctx = withValues{t.ctx, context.WithoutCancel(ctx)}
				}
			})
		}
		t.hookCtx = append(t.hookCtx, t.ctx)
	}
}

func (t *task) endHooks(end core.End) {
	for i, h := range slices.Backward(t.cfg.Hooks) {
		if h.OnBatchEnd != nil && t.started {
			t.shield("OnBatchEnd", func() {
				h.OnBatchEnd(t.hookCtx[i], BatchEnd{
					Origin: t.origin, Offsets: rangesOf(t.batch.Extents), Messages: t.batch.Size, Failed: end.Failed,
					Attempts: end.Attempts, Duration: time.Since(t.batch.Started), CutShort: end.CutShort, Err: end.Err,
				})
			})
		}
	}
}
