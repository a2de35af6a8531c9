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

func (a *asked) hasEpoch() bool { return min(a.epoch, a.leader.Epoch) != record.NoEpoch }

// reset moves the partitions whose position is outside their log. One that has an
// epoch goes to where the log was cut; the others go to its beginning.
func (f *Fetcher) reset(ctx context.Context, broker int32, outside []asked, q *query) (failure error) {
	var ids []record.Partition
	dated := &query{connection: q.connection}
	for _, a := range outside {
		ids = append(ids, a.partition.id)
		if a.hasEpoch() {
			dated.asked = append(dated.asked, a)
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
	for _, a := range outside {
		p := a.partition
		hasEpoch := a.hasEpoch()
		start := starts[p.id].At
		end := ends[p.id].At
		logOutside := func(resumeAt int64) {
			f.logLater(p, "the position is outside the log", "log_start", start, "log_end", end, "resume_at", resumeAt)
		}
		switch {
		case !f.unchanged(&a) || len(p.queue) > 0:
		case failures[p.id] != nil:
			failure = errors.Join(failure, p.failure(failures[p.id]))
		case f.cfg.Halt != nil && (p.fetchAt < start || p.fetchAt > end && !hasEpoch):
			err := fmt.Errorf(`topic %q, partition %d: the position %d is outside the log, which is %d to %d, and Offset is "none": %w`,
				p.id.Topic, p.id.ID, p.fetchAt, start, end, kafka.OffsetOutOfRange)
			f.afterUnlock = append(f.afterUnlock, func() { f.cfg.Halt(err) })
			failure = errors.Join(failure, p.failure(err))
		case p.fetchAt < start:
			logOutside(start)
			f.push(p, queued{reset: &record.Block{Partition: p.id, Span: spans.Span{From: p.fetchAt, To: start}, LeaderEpoch: record.NoEpoch, Reset: true}})
			p.epochs.Add(p.fetchAt, record.NoEpoch)
			p.fetchAt = start
		case hasEpoch && unvalidated:
		case p.fetchAt > end:
			logOutside(start)
			f.endWithReset(p, start, record.NoEpoch)
		default: // a broker was behind, or a log that has no epochs was truncated and has regrown
			failure = errors.Join(failure, p.failure(errors.Join(kafka.OffsetOutOfRange, errors.New("but it is inside the log again"))))
		}
	}
	return failure
}
