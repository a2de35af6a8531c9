// Package source is what a worker sees of the broker.
package source

import (
	"context"
	"time"

	"github.com/kqbatch/kqbatch/internal/record"
)

// A Member is one member of a consumer group.
type Member interface {
	// Join returns the next session. It retries until ctx ends or the member can
	// never join again. The previous session must be closed.
	Join(ctx context.Context) (Session, error)
	// Status may be called at any time, from any goroutine.
	Status() Status
}

// A Session is an unbroken stretch of membership: under the eager protocol one
// generation, and under the others as many as pass until it is lost. It heartbeats
// until it is closed.
type Session interface {
	// First has the partitions that it begins with, by topic and number.
	First() Change
	// Changes gives the partitions that start later, and those that are taken away.
	Changes() <-chan Change
	// Release says that the partitions of a Change's Revoked are drained.
	Release([]record.Partition)
	// SetCredit says what to fetch. It does not block, or keep the slice.
	SetCredit([]FetchCredit)
	// SetSpare says how many bytes of the worker's buffer are not in use. Fetches may borrow them.
	SetSpare(bytes int)
	// Blocks gives each stream's blocks in order.
	Blocks() <-chan *record.Block
	// Ends gives the log ends of the partitions whose credit is Lean, a few times a second.
	Ends() <-chan []End
	// Revoked is closed when an eager rebalance waits for the whole session to be
	// drained and closed. Commits still work.
	Revoked() <-chan struct{}
	// Lost is closed when the partitions may have another owner.
	Lost() <-chan struct{}
	// Commit makes one attempt to store positions, and has a result for each.
	Commit(ctx context.Context, positions []Position) []CommitResult
	// Close waits for the session's goroutines.
	Close()
}

// A Change is partitions to start, and then partitions to drain.
type Change struct {
	Generation int32
	Starts     []Start
	Revoked    []record.Partition
}

// A Position is a committed offset, the log that it belongs to, and the metadata stored with it.
type Position struct {
	Partition record.Partition
	TopicID   record.TopicID
	Offset    int64
	Epoch     int32 // of the leader that wrote what precedes Offset, or record.NoEpoch
	Metadata  string
}

// A Start is the committed position from which a partition is read.
type Start struct {
	Position
	LogEnd        int64 // against which to check the metadata; -1 if it is not known
	JustCommitted bool  // the position has only just been committed
	CommitUnknown bool  // an earlier commit of the position failed, and may land late
}

// A CommitResult is the answer for one position. After an error, the position may
// have been stored, or may yet be.
type CommitResult struct {
	Err      error
	Refused  bool // for this partition's own sake, so that waiting is unlikely to help
	TooLarge bool // for the length of its metadata; nothing was stored
}

// A FetchCredit says what may be fetched of one partition, until the next one replaces it.
type FetchCredit struct {
	Partition record.Partition
	// Stream is 0 to stop fetching. A new number starts afresh at From, and the
	// blocks carry it.
	Stream   uint64
	From     int64
	TopicID  record.TopicID // these two say which log From is in, as in a Position
	Epoch    int32
	Wanted   bool // there is room for a block
	Trickle  bool // there is room for one if it is small, and the partition has no backlog
	Degraded bool // it may stay so for long: drop its prefetch if others need the room

	// Lean has the partition fetched only while it is Wanted, and little beyond Until.
	Lean  bool
	Until int64
	// Urgent says that the worker cannot go on without the next block, however large that is.
	Urgent bool
}

// An End says how far a partition can be read.
type End struct {
	Partition record.Partition
	Offset    int64 // -1 if it is not known
	Failing   bool  // its fetches do
}

// Status is the broker side's part of a worker's statistics and health.
type Status struct {
	MemberID                string // empty unless there is a session
	Join, Heartbeat, Topics Fault
	Prefetched              int // bytes
	Partitions              map[record.Partition]PartitionStatus
	Unstarted               map[record.Partition]Fault // assigned, with no start yet
}

// PartitionStatus describes the fetching of one partition.
type PartitionStatus struct {
	End   int64 // the high-water mark, or -1 before it is known
	Fetch Fault
	// UnreadSince is when the log was first seen to have more than the blocks so far, or the last of those came.
	UnreadSince time.Time
}

// A Fault is an error that has not been followed by a success.
type Fault struct {
	Err   error     // the latest; nil if there is no fault
	Since time.Time // of the first
}

// Observe records the result of an attempt.
func (f *Fault) Observe(now time.Time, err error) {
	switch {
	case err == nil:
		*f = Fault{}
	case f.Err == nil:
		*f = Fault{err, now}
	default:
		f.Err = err
	}
}
