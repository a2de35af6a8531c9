package worker

import (
	"slices"
	"time"
)

// Stats is a snapshot of a consumer. Each worker's part is from one moment.
type Stats struct {
	Name       string           `json:"name,omitempty"` // as in the Config
	Group      string           `json:"group"`
	Paused     bool             `json:"paused"`
	Workers    []WorkerStats    `json:"workers"`
	Partitions []PartitionStats `json:"partitions"` // those assigned now, by topic and number
	Totals     Totals           `json:"totals"`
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
	// LogEnd is the high-water mark, a few seconds old at most while the leader
	// answers, and Lag is its distance from Committed. Both are -1 until it is known.
	LogEnd    int64  `json:"log_end"`
	Lag       int64  `json:"lag"`
	LastError string `json:"last_error,omitempty"` // of fetching, until that succeeds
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
}

// AddStats adds the worker's part to s.
func (w *Worker) AddStats(s *Stats) {
	m := &w.monitor
	m.mu.Lock()
	defer m.mu.Unlock()
	status := w.member.Status()
	s.Paused = w.gate.paused()
	running := m.unfinished()

	ws := WorkerStats{
		ID: w.id, State: m.state, Generation: m.generation, Running: len(running),
		WindowUsed: m.window, Window: w.cfg.Window, BufferedBytes: m.bytes + status.Prefetched,
		LastError: firstText(status.Join.Err, m.commit.Err, status.Topics.Err),
	}
	if s.Paused && ws.State == stateConsuming {
		ws.State = statePaused
	}
	if len(running) > 0 {
		b := running[0]
		ws.Oldest = &BatchStats{
			Offsets: rangesOf(b.extents), Messages: count(b.Items), AgeSeconds: time.Since(b.started).Seconds(),
			Attempts: int(b.attempts.Load()), CutShort: b.cut(), LastError: firstText(b.err()),
		}
	}
	s.Workers = append(s.Workers, ws)

	for _, pos := range m.positions {
		ps := PartitionStats{Topic: pos.Partition.Topic, Partition: int(pos.Partition.ID), Worker: w.id, Committed: pos.Offset, LogEnd: -1, Lag: -1}
		fetching, ok := status.Partitions[pos.Partition]
		if ps.LastError = firstText(fetching.Fetch.Err); ok && fetching.End >= 0 {
			ps.LogEnd, ps.Lag = fetching.End, max(fetching.End-pos.Offset, 0)
		}
		s.Partitions = append(s.Partitions, ps)
	}

	t := &s.Totals
	t.Messages += m.totals.messages.Load()
	t.Batches += m.totals.batches.Load()
	t.Failed += m.totals.failed.Load()
	t.Retries += m.totals.retries.Load()
	t.Panics += m.totals.panics.Load()
	t.DeadLetters += m.totals.deadLetters.Load()
	t.Commits += m.commits
	t.Rebalances += m.joins
}

func firstText(errs ...error) string {
	if i := slices.IndexFunc(errs, func(err error) bool { return err != nil }); i >= 0 {
		return errs[i].Error()
	}
	return ""
}

func rangesOf(extents []extent) []OffsetRange {
	ranges := make([]OffsetRange, len(extents))
	for i, e := range extents {
		ranges[i] = OffsetRange{e.partition.id.Topic, int(e.partition.id.ID), e.first, e.last}
	}
	return ranges
}
