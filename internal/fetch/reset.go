package fetch

import (
	"context"
	"fmt"
	"maps"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/spans"
)

// reset moves the partitions whose position is outside their log.
func (f *Fetcher) reset(ctx context.Context, partitions []*partition, q *query) (failure error) {
	ids := make([]record.Partition, len(partitions))
	for i, p := range partitions {
		ids[i] = p.id
	}
	starts, failures := f.client.ListOffsets(ctx, ids, cluster.LogStart, false)
	ends, failed := f.client.ListOffsets(ctx, ids, cluster.LogEnd, false)
	maps.Copy(failures, failed)
	rewinds := starts
	if !f.cfg.FromFirst {
		rewinds, failed = f.client.ListOffsets(ctx, ids, cluster.LogEnd, f.cfg.ReadCommitted)
		maps.Copy(failures, failed)
	}
	for _, p := range partitions {
		if err := failures[p.id]; err != nil {
			failure = fmt.Errorf("topic %q, partition %d: %w", p.id.Topic, p.id.ID, err)
			continue
		}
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
		if f.move(ctx, p, q, span) {
			f.log.Error("the position is outside the log", "topic", p.id.Topic, "partition", p.id.ID,
				"offset", offset, "log_start", start, "log_end", end, "resume_at", span.To)
		}
	}
	return failure
}

func (f *Fetcher) move(ctx context.Context, p *partition, q *query, span spans.Span) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if p.fetchAt != q.offsets[p.id] || p.stream != q.streams[p.id] || len(p.queue) > 0 || ctx.Err() != nil {
		return false
	}
	p.fetchAt = span.To
	f.push(p, queued{reset: &record.Block{Partition: p.id, Span: span, Reset: true}})
	return true
}
