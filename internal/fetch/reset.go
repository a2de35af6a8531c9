package fetch

import (
	"context"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/spans"
)

// reset moves the partitions whose position is outside their log.
func (f *Fetcher) reset(ctx context.Context, partitions []*partition, q *query) error {
	ids := make([]record.Partition, len(partitions))
	for i, p := range partitions {
		ids[i] = p.id
	}
	starts, err := f.client.ListOffsets(ctx, ids, cluster.LogStart, false)
	if err != nil {
		return err
	}
	ends, err := f.client.ListOffsets(ctx, ids, cluster.LogEnd, false)
	if err != nil {
		return err
	}
	rewinds := starts
	if !f.cfg.FromFirst {
		if rewinds, err = f.client.ListOffsets(ctx, ids, cluster.LogEnd, f.cfg.ReadCommitted); err != nil {
			return err
		}
	}
	for _, p := range partitions {
		offset, start, end := q.offsets[p.id], starts[p.id], ends[p.id]
		var span spans.Span
		switch rewind := min(rewinds[p.id], end); {
		case offset < start:
			span = spans.Span{From: offset, To: start}
		case offset > end:
			span = spans.Span{From: rewind, To: rewind}
		default:
			f.log.Retrying("a position that was outside the log is inside it again; either a broker was behind, or the log was truncated and has regrown",
				kafka.OffsetOutOfRange, "topic", p.id.Topic, "partition", p.id.ID, "offset", offset)
			continue
		}
		if f.move(ctx, p, offset, span) {
			f.log.Error("the position is outside the log", "topic", p.id.Topic, "partition", p.id.ID,
				"offset", offset, "log_start", start, "log_end", end, "resume_at", span.To)
		}
	}
	return nil
}

func (f *Fetcher) move(ctx context.Context, p *partition, from int64, span spans.Span) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if p.fetchAt != from || len(p.queue) > 0 || ctx.Err() != nil {
		return false
	}
	p.fetchAt = span.To
	f.push(p, queued{reset: &record.Block{Partition: p.id, Span: span, Reset: true}})
	return true
}
