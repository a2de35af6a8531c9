package group

import (
	"context"
	"errors"
	"maps"
	"sort"
	"time"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
)

// clockSkew is how far a producer's clock may be ahead before its messages count as dated in the future.
const clockSkew = 5 * time.Second

var errNoCommit = errors.New(`the group has no commit there, and Offset is "none"; store one with kafka-consumer-groups.sh --reset-offsets, or set Offset to "first"`)

// An Origin is where a topic begins that is new to the group. It is kqbatch.Config.Offset.
type Origin struct {
	Rule Rule
	Age  time.Duration // for FromAge
	Time time.Time     // for FromTime
}

// A Rule is a kind of Origin.
type Rule int

// The rules. Nowhere refuses every position that the group has not committed.
const (
	FromFirst Rule = iota
	FromLast
	FromAge
	FromTime
	Nowhere
)

// cutoff returns the timestamp of the oldest message to read, in Unix milliseconds.
func (o Origin) cutoff(started time.Time) int64 {
	at := started.Add(-o.Age)
	if o.Rule == FromTime {
		at = o.Time
	}
	return max(at.UnixMilli(), 0) // ListOffsets gives negative ones other meanings
}

// origins returns where partitions begin that are new to the group: at the first message from
// the cutoff on, but never past the end that the consumer first saw. The end alone would skip what
// was written before we could ask, and the time alone what producers have dated in the past.
func (m *Member) origins(ctx context.Context, partitions []record.Partition) (map[record.Partition]cluster.Offset, cluster.Failures) {
	ends, failures := m.firstEnds(ctx, partitions)
	cutoff := m.history.origin.cutoff(m.history.started)
	dated, failed := m.client.ListOffsets(ctx, partitions, cutoff, m.cfg.Fetch.ReadCommitted)
	maps.Copy(failures, failed)

	origins := map[record.Partition]cluster.Offset{}
	for _, p := range partitions {
		first, found := dated[p]
		switch {
		case failures[p] != nil:
		case !found || first.At >= ends[p].At:
			origins[p] = ends[p]
		case m.history.origin.Rule != FromLast || !inFuture(first.Time):
			origins[p] = first
		default:
			origin, err := m.recentTail(ctx, p, first, ends[p], cutoff)
			if err != nil {
				failures[p] = err
				continue
			}
			origins[p] = origin
		}
	}
	return origins, failures
}

func inFuture(millis int64) bool { return time.Until(time.UnixMilli(millis)) > clockSkew }

// recentTail returns where the messages begin that were written from the cutoff on. A lookup by
// time cannot, if it stops at an old message that is dated in the future.
func (m *Member) recentTail(ctx context.Context, p record.Partition, misdated, end cluster.Offset, cutoff int64) (cluster.Offset, error) {
	var failure error
	old := func(back int) bool {
		if failure != nil {
			return true
		}
		var millis int64
		millis, failure = m.client.BatchTime(ctx, p, end.At-1-int64(back))
		return millis < cutoff
	}
	if old(0) {
		return end, failure
	}
	recent := sort.Search(int(end.At-misdated.At), old)
	return cluster.Offset{At: end.At - int64(recent), Epoch: record.NoEpoch}, failure
}

// firstEnds returns the ends of partitions, as they were when the consumer first asked.
func (m *Member) firstEnds(ctx context.Context, partitions []record.Partition) (map[record.Partition]cluster.Offset, cluster.Failures) {
	_, unknown := m.history.endsOf(partitions)
	listed, failures := m.client.ListOffsets(ctx, unknown, cluster.LogEnd, m.cfg.Fetch.ReadCommitted)
	m.history.keepEnds(listed)
	ends, _ := m.history.endsOf(partitions)
	return ends, failures
}
