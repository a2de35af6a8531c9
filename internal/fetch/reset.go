package fetch

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/spans"
)

// reset moves the partitions whose position is outside their log. One that has an
// epoch goes to where the log was cut; the others go to its beginning.
func (f *Fetcher) reset(ctx context.Context, broker int32, partitions []*partition, q *query) (failure error) {
	var ids []record.Partition
	dated := &query{asked: map[record.Partition]asked{}}
	for _, p := range partitions {
		ids = append(ids, p.id)
		if min(q.asked[p.id].epoch, q.asked[p.id].leader.Epoch) != record.NoEpoch {
			dated.asked[p.id] = q.asked[p.id]
		}
	}
	if len(dated.asked) > 0 {
		failure = f.validate(ctx, broker, dated)
	}
	starts, failures := f.client.ListOffsets(ctx, ids, cluster.LogStart, false)
	ends, failed := f.client.ListOffsets(ctx, ids, cluster.LogEnd, false)
	maps.Copy(failures, failed)

	f.mu.Lock()
	defer f.unlockAndLog()
	unvalidated := failure != nil
	for _, p := range partitions {
		_, hasEpoch := dated.asked[p.id]
		start := starts[p.id].At
		end := ends[p.id].At
		outside := func(resumeAt int64) {
			f.logLater(p, "the position is outside the log", "log_start", start, "log_end", end, "resume_at", resumeAt)
		}
		switch {
		case !f.unchangedSince(p, q) || len(p.queue) > 0:
		case failures[p.id] != nil:
			failure = errors.Join(failure, p.failure(failures[p.id]))
		case f.cfg.Halt != nil && (p.fetchAt < start || p.fetchAt > end && !hasEpoch):
			err := fmt.Errorf(`topic %q, partition %d: the position %d is outside the log, which is %d to %d, and Offset is "none": %w`,
				p.id.Topic, p.id.ID, p.fetchAt, start, end, kafka.OffsetOutOfRange)
			f.afterUnlock = append(f.afterUnlock, func() { f.cfg.Halt(err) })
			failure = errors.Join(failure, p.failure(err))
		case p.fetchAt < start:
			outside(start)
			f.push(p, queued{reset: &record.Block{Partition: p.id, Span: spans.Span{From: p.fetchAt, To: start}, LeaderEpoch: record.NoEpoch, Reset: true}})
			p.epochs.Add(p.fetchAt, record.NoEpoch)
			p.fetchAt = start
		case hasEpoch && unvalidated:
		case p.fetchAt > end:
			outside(start)
			f.endWithReset(p, start, record.NoEpoch)
		default: // a broker was behind, or a log that has no epochs was truncated and has regrown
			failure = errors.Join(failure, p.failure(errors.Join(kafka.OffsetOutOfRange, errors.New("but it is inside the log again"))))
		}
	}
	return failure
}
