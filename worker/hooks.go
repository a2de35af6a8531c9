package worker

import (
	"context"
	"slices"
	"time"

	"github.com/segmentio/kafka-go"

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
	// OnAssigned is called before a generation's first batch.
	OnAssigned func(AssignmentEvent)
	// OnRevoked is called after a generation's last commit.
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
	Err      error
}

// AssignmentEvent lists a generation's partitions, at the offsets where it began.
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

func (g *generation) origin() Origin { return Origin{g.cfg.Name, g.cfg.Group, g.id, g.number} }

func offsetsOf(positions []source.Position) []PartitionOffset {
	offsets := make([]PartitionOffset, len(positions))
	for i, pos := range positions {
		offsets[i] = PartitionOffset{pos.Partition.Topic, int(pos.Partition.ID), pos.Offset}
	}
	return offsets
}

func (g *generation) announce(a source.Assignment, choose func(Hooks) func(AssignmentEvent), lost bool) {
	for _, h := range g.cfg.Hooks {
		if hook := choose(h); hook != nil {
			g.shield("an assignment hook", func() { hook(AssignmentEvent{g.origin(), offsetsOf(a.Positions), lost}) })
		}
	}
}

func (g *generation) reportCommit(positions []source.Position, took time.Duration, err error) {
	for _, h := range g.cfg.Hooks {
		if h.OnCommit != nil {
			g.shield("OnCommit", func() { h.OnCommit(CommitEvent{g.origin(), offsetsOf(positions), took, err}) })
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

func (b *batch) startHooks() {
	for _, h := range b.g.cfg.Hooks {
		if h.OnBatchStart != nil {
			b.g.shield("OnBatchStart", func() {
				if ctx := h.OnBatchStart(b.ctx, BatchStart{b.g.origin(), materialize(b.Items)}); ctx != nil {
					b.ctx = withValues{b.ctx, context.WithoutCancel(ctx)}
				}
			})
		}
		b.hookCtx = append(b.hookCtx, b.ctx)
	}
}

func (b *batch) endHooks() {
	for i, h := range slices.Backward(b.g.cfg.Hooks) {
		if h.OnBatchEnd != nil {
			b.g.shield("OnBatchEnd", func() {
				h.OnBatchEnd(b.hookCtx[i], BatchEnd{
					Origin: b.g.origin(), Offsets: rangesOf(b.extents), Messages: count(b.Items), Failed: b.givenUp,
					Attempts: int(b.attempts.Load()), Duration: time.Since(b.started), CutShort: b.outcome == cutShort, Err: b.err(),
				})
			})
		}
	}
}
