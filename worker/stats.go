package worker

import (
	"cmp"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// Stats is a snapshot of a consumer. Each worker's part is from one moment.
type Stats struct {
	Name       string           `json:"name,omitempty"` // as in the Config
	Group      string           `json:"group"`
	Paused     bool             `json:"paused"`
	Workers    []WorkerStats    `json:"workers"`
	Partitions []PartitionStats `json:"partitions"`     // those assigned now, by topic and number
	Held       []HeldPartition  `json:"held,omitempty"` // in the same order
	Totals     Totals           `json:"totals"`
	// Limit is the most calls at once that Adaptive allows now, or 0 without it.
	Limit int `json:"limit,omitempty"`
	// ThrottledSeconds is the time for which Throttled has held the calls, since Start.
	ThrottledSeconds float64 `json:"throttled_seconds,omitempty"`
}

// WorkerStats describes one group member.
type WorkerStats struct { //nolint:revive // programs know it as kqbatch.WorkerStats
	ID int `json:"id"`
	// State is "joining", "consuming", "paused", "draining" or "stopped".
	State      string `json:"state"`
	Generation int32  `json:"generation"` // the latest that it joined
	Running    int    `json:"running"`    // batches, with those waiting to retry
	// WindowUsed of the Window's batches are dispatched and not committed.
	WindowUsed    int `json:"window_used"`
	Window        int `json:"window"`
	BufferedBytes int `json:"buffered_bytes"`
	// Oldest is the unfinished batch that holds the commit back, if any.
	Oldest    *BatchStats `json:"oldest,omitempty"`
	LastError string      `json:"last_error,omitempty"` // of joining or committing, until that succeeds
}

// BatchStats describes an unfinished batch.
type BatchStats struct {
	Offsets    []OffsetRange `json:"offsets"`
	Messages   int           `json:"messages"`
	AgeSeconds float64       `json:"age_seconds"` // since its dispatch
	Attempts   int           `json:"attempts"`
	CutShort   bool          `json:"cut_short,omitempty"` // cancelled, but its call has not returned
	LastError  string        `json:"last_error,omitempty"`
}

// An OffsetRange is the first and last offset that a batch has of a partition.
type OffsetRange struct {
	Topic     string `json:"topic"`
	Partition int    `json:"partition"`
	First     int64  `json:"first"`
	Last      int64  `json:"last"`
}

// PartitionStats describes an assigned partition.
type PartitionStats struct {
	Topic     string `json:"topic"`
	Partition int    `json:"partition"`
	Worker    int    `json:"worker"`
	Committed int64  `json:"committed"`
	Paused    bool   `json:"paused,omitempty"` // by PauseTopic
	// LogEnd is the high-water mark, a few seconds old at most while the leader
	// answers, and Lag is its distance from Committed. Both are -1 until it is known.
	LogEnd    int64  `json:"log_end"`
	Lag       int64  `json:"lag"`
	LastError string `json:"last_error,omitempty"` // of fetching, until that succeeds
}

// A HeldPartition is an assigned partition whose commit cannot move.
type HeldPartition struct {
	Topic     string    `json:"topic"`
	Partition int       `json:"partition"`
	Worker    int       `json:"worker"`
	Offset    int64     `json:"offset"` // where it waits; -1 if it has no start position yet
	Since     time.Time `json:"since"`
	// Reason is "retrying", "no_handler", "slow_call", "dead_letters", "dead_letter_limit",
	// "commit_failed", "fetch_failed" or "no_start".
	Reason    string `json:"reason"`
	LastError string `json:"last_error,omitempty"`
}

// Totals count from Start.
type Totals struct {
	Messages    int64 `json:"messages"` // settled
	Batches     int64 `json:"batches"`  // settled
	Failed      int64 `json:"failed"`   // messages given up on
	Retries     int64 `json:"retries"`  // calls made after a retry pause
	Panics      int64 `json:"panics"`   // in any user code
	DeadLetters int64 `json:"dead_letters"`
	Commits     int64 `json:"commits"`    // of progress, acknowledged
	Rebalances  int64 `json:"rebalances"` // generations joined, by every worker
	// Expired counts the offsets that retention deleted before they were read.
	Expired int64 `json:"expired,omitempty"`
}

// A snapshot is a worker at one moment.
type snapshot struct {
	core.View
	source.Status
	state      string
	generation int32
	joins      int64
	limiter    source.Fault
}

func (w *Worker) snapshot() snapshot {
	w.mu.Lock()
	defer w.mu.Unlock()
	return snapshot{w.core.View(time.Now()), w.member.Status(), w.state, w.generation, w.joins, w.limiter}
}

// AddStats adds the worker's part to stats.
func (w *Worker) AddStats(stats *Stats) {
	s := w.snapshot()
	stats.Paused = s.Paused
	hold := func(p record.Partition, offset int64, reason string, fault source.Fault) {
		stats.Held = append(stats.Held, HeldPartition{p.Topic, int(p.ID), w.id, offset, fault.Since, reason, firstText(fault.Err)})
	}
	for p, fault := range s.Unstarted {
		hold(p, -1, "no_start", fault)
	}
	var commitErr error
	for _, l := range s.View.Partitions {
		ps := PartitionStats{Topic: l.Partition.Topic, Partition: int(l.Partition.ID), Worker: w.id, Committed: l.Committed, Paused: l.Paused, LogEnd: -1, Lag: -1}
		fetching, ok := s.Status.Partitions[l.Partition]
		ps.LastError = firstText(fetching.Fetch.Err)
		if ok && fetching.End >= 0 {
			ps.LogEnd = fetching.End
			ps.Lag = max(fetching.End-l.Committed, 0)
		}
		stats.Partitions = append(stats.Partitions, ps)
		commitErr = cmp.Or(commitErr, l.Commit.Err)
		if h := l.Held; h != nil {
			hold(l.Partition, h.Offset, string(h.Cause), source.Fault{Err: h.Err, Since: h.Since})
		} else if fetching.Fetch.Err != nil && time.Since(fetching.Fetch.Since) >= faultGrace {
			hold(l.Partition, l.Committed, "fetch_failed", fetching.Fetch)
		}
	}

	ws := WorkerStats{
		ID: w.id, State: s.state, Generation: s.generation, Running: s.Running,
		WindowUsed: s.WindowUsed, Window: w.cfg.Window, BufferedBytes: s.Bytes + s.Prefetched,
		LastError: firstText(s.Join.Err, s.Heartbeat.Err, commitErr, s.Topics.Err),
	}
	if s.Paused && ws.State == stateConsuming {
		ws.State = statePaused
	}
	if b := s.Oldest; b != nil {
		ws.Oldest = &BatchStats{
			Offsets: rangesOf(b.Extents), Messages: b.Size, AgeSeconds: time.Since(b.Started).Seconds(),
			Attempts: b.Attempts, CutShort: b.Cancelled, LastError: firstText(b.Err),
		}
	}
	stats.Workers = append(stats.Workers, ws)

	t := &stats.Totals
	t.Messages += s.Messages
	t.Batches += s.Batches
	t.Failed += s.Failed
	t.Retries += s.Retries
	t.Panics += w.panics.Load()
	t.DeadLetters += w.deadLetters.Load()
	t.Commits += s.Commits
	t.Rebalances += s.joins
	t.Expired += s.Expired
}

func firstText(errs ...error) string {
	if i := slices.IndexFunc(errs, func(err error) bool { return err != nil }); i >= 0 {
		return errs[i].Error()
	}
	return ""
}

func rangesOf(extents []buffer.Extent) []OffsetRange {
	ranges := make([]OffsetRange, len(extents))
	for i, e := range extents {
		ranges[i] = OffsetRange{e.Partition.Topic, int(e.Partition.ID), e.First, e.Last}
	}
	return ranges
}
