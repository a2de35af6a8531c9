package kqbatch

import (
	"cmp"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
	"github.com/kqbatch/kqbatch/worker"
)

// Stats is a snapshot of a consumer. It marshals to JSON. Each worker's part is from one moment.
type Stats struct {
	Name       string            `json:"name,omitempty"` // as in the Config
	Group      string            `json:"group"`
	Paused     bool              `json:"paused"`
	Workers    []WorkerStats     `json:"workers"`
	Partitions []PartitionStats  `json:"partitions"`           // those assigned now, by topic and number
	Held       []HeldPartition   `json:"held,omitempty"`       // in the same order
	Unfinished []UnfinishedRange `json:"unfinished,omitempty"` // in the same order, and then the oldest first
	Totals     Totals            `json:"totals"`
	// Limit is the most calls at once that Adaptive allows now, or 0 without it.
	Limit int `json:"limit,omitempty"`
	// ThrottledSeconds is the time for which Throttled has held the calls, since Start.
	ThrottledSeconds float64 `json:"throttled_seconds,omitempty"`
}

// WorkerStats describes one group member.
type WorkerStats struct {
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
	LogEnd int64 `json:"log_end"`
	Lag    int64 `json:"lag"`
	// Pending is the part of Lag that is not settled, and so the work that is left: scale on this. Lag
	// also counts what has finished behind a slow message. Pending is -1 while Lag is.
	Pending int64 `json:"pending"`
	// LagSeconds is the age of the first pending message, by its timestamp, or 0 if there is none. Until
	// that message is fetched, it is an estimate, which can be too low if nothing has been read yet.
	LagSeconds float64 `json:"lag_seconds"`
	// Dispatched is the lowest offset that has been in no batch. Those from Committed to
	// here are settled, unless Stats.Unfinished has them.
	Dispatched int64  `json:"dispatched"`
	LastError  string `json:"last_error,omitempty"` // of fetching, until that succeeds
}

// An UnfinishedRange is what one batch has yet to settle of a partition.
type UnfinishedRange struct {
	OffsetRange
	Messages   int     `json:"messages"`
	AgeSeconds float64 `json:"age_seconds"`      // since the batch's dispatch
	Failed     bool    `json:"failed,omitempty"` // a call of the batch has
}

// A HeldPartition is an assigned partition whose commit cannot move.
type HeldPartition struct {
	Topic     string    `json:"topic"`
	Partition int       `json:"partition"`
	Worker    int       `json:"worker"`
	Offset    int64     `json:"offset"` // where it waits; -1 if it has no start position yet
	Since     time.Time `json:"since"`
	// Reason is "retrying", "no_handler", "slow_call", "dead_letters", "dead_letter_limit",
	// "crash_search", "commit_failed", "fetch_failed", "metadata" or "no_start".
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

// Stats returns a snapshot. It does no I/O, and is safe at any time.
func (c *Consumer) Stats() Stats {
	s := Stats{Name: c.cfg.Name, Group: c.cfg.Group, Workers: []WorkerStats{}, Partitions: []PartitionStats{}}
	for id, w := range c.workers {
		snapshot := w.Snapshot()
		s.addWorker(id, c.cfg.CommitWindow, &snapshot)
		s.addPartitions(id, &snapshot)
		s.Totals.add(&snapshot)
	}
	if c.limiter != nil {
		limits := c.limiter.State(time.Now())
		s.ThrottledSeconds = limits.Held.Seconds()
		if c.cfg.Adaptive {
			s.Limit = limits.Limit
		}
	}
	slices.SortFunc(s.Partitions, func(a, b PartitionStats) int {
		return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Partition, b.Partition))
	})
	slices.SortFunc(s.Held, func(a, b HeldPartition) int {
		return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Partition, b.Partition))
	})
	slices.SortStableFunc(s.Unfinished, func(a, b UnfinishedRange) int {
		return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Partition, b.Partition))
	})
	return s
}

func (s *Stats) addWorker(id, window int, w *worker.Snapshot) {
	var commitErr error
	for _, p := range w.Partitions {
		commitErr = cmp.Or(commitErr, p.Commit.Err)
	}
	broker := &w.Broker
	stats := WorkerStats{
		ID: id, State: string(w.State), Generation: w.Generation, Running: w.Running,
		WindowUsed: w.WindowUsed, Window: window, BufferedBytes: w.Bytes + broker.Prefetched,
		LastError: textOf(cmp.Or(broker.Join.Err, broker.Heartbeat.Err, commitErr, broker.Topics.Err)),
	}
	if b := w.Oldest; b != nil {
		stats.Oldest = &BatchStats{
			Offsets: rangesOf(b.Extents), Messages: b.Size, AgeSeconds: time.Since(b.Started).Seconds(),
			Attempts: b.Attempts, CutShort: b.Cancelled, LastError: textOf(b.Err),
		}
	}
	s.Workers = append(s.Workers, stats)
	s.Paused = w.Paused
}

func (s *Stats) addPartitions(id int, w *worker.Snapshot) {
	hold := func(p record.Partition, offset int64, reason string, fault source.Fault) {
		s.Held = append(s.Held, HeldPartition{p.Topic, int(p.ID), id, offset, fault.Since, reason, textOf(fault.Err)})
	}
	for p, fault := range w.Broker.Unstarted {
		hold(p, -1, "no_start", fault)
	}
	for _, p := range w.Partitions {
		fetching, known := w.Broker.Partitions[p.Partition]
		stats := PartitionStats{
			Topic: p.Partition.Topic, Partition: int(p.Partition.ID), Worker: id, Committed: p.Committed, Paused: p.Paused,
			LogEnd: -1, Lag: -1, Pending: -1, Dispatched: p.Dispatched, LastError: textOf(fetching.Fetch.Err),
		}
		if known && fetching.End >= 0 {
			stats.LogEnd = fetching.End
			stats.Lag = max(fetching.End-p.Committed, 0)
			stats.Pending = max(stats.Lag-p.Settled, 0)
		}
		if since := cmp.Or(p.FirstTime, fetching.UnreadSince); stats.Pending > 0 && !since.IsZero() {
			stats.LagSeconds = max(time.Since(since).Seconds(), 0)
		}
		s.Partitions = append(s.Partitions, stats)
		for _, u := range p.Unfinished {
			offsets := OffsetRange{stats.Topic, stats.Partition, u.First, u.Last}
			s.Unfinished = append(s.Unfinished, UnfinishedRange{offsets, u.Messages, time.Since(u.Started).Seconds(), u.Failed})
		}
		if h := p.Held; h != nil {
			hold(p.Partition, h.Offset, string(h.Cause), source.Fault{Err: h.Err, Since: h.Since})
		} else if lasting(fetching.Fetch) {
			hold(p.Partition, p.Committed, "fetch_failed", fetching.Fetch)
		}
	}
}

func (t *Totals) add(w *worker.Snapshot) {
	t.Messages += w.Messages
	t.Batches += w.Batches
	t.Failed += w.Failed
	t.Retries += w.Retries
	t.Panics += w.Panics
	t.DeadLetters += w.DeadLetters
	t.Commits += w.Commits
	t.Rebalances += w.Joins
	t.Expired += w.Expired
}

func textOf(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func rangesOf(extents []buffer.Extent) []OffsetRange {
	ranges := make([]OffsetRange, len(extents))
	for i, e := range extents {
		ranges[i] = OffsetRange{e.Partition.Topic, int(e.Partition.ID), e.First, e.Last}
	}
	return ranges
}
