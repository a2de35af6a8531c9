// Package source is what a worker sees of the broker.
package source

import (
	"context"
	"time"

	"github.com/kqbatch/kqbatch/internal/record"
)

// A Member is one member of a consumer group.
type Member interface {
	// Join returns the next generation, with every start position committed. It
	// retries until ctx ends or the member can never join again. The previous
	// generation must be closed.
	Join(ctx context.Context) (Generation, error)
	// Status may be called at any time, from any goroutine.
	Status() Status
}

// A Generation is the member's share of the group between two rebalances. It
// heartbeats until it is closed, and fetches until then or StopFetching.
type Generation interface {
	Assignment() Assignment
	// Blocks gives each partition's blocks in order.
	Blocks() <-chan *record.Block
	// Revoked is closed when a rebalance waits for this member. Commits still work.
	Revoked() <-chan struct{}
	// Lost is closed when the partitions may have another owner.
	Lost() <-chan struct{}
	// Commit makes one attempt to store positions. After an error, the request
	// may have been applied, or may yet be.
	Commit(ctx context.Context, positions []Position) error
	// StopFetching also drops the prefetch.
	StopFetching()
	// Close waits for the generation's goroutines.
	Close()
}

// An Assignment is where a generation begins.
type Assignment struct {
	Generation int32
	Positions  []Position // as committed, by topic and partition
	// LogEnds has the high-water marks of partitions whose position has metadata.
	LogEnds map[record.Partition]int64
	// Unsure says that a commit of start positions failed and may land late.
	Unsure bool
}

// A Position is a committed offset and the metadata stored with it.
type Position struct {
	Partition record.Partition
	Offset    int64
	Metadata  string
}

// Status is the broker side's part of a worker's statistics and health.
type Status struct {
	Join, Topics Fault
	Prefetched   int // bytes
	Partitions   map[record.Partition]PartitionStatus
}

// PartitionStatus describes the fetching of one partition.
type PartitionStatus struct {
	End   int64 // the high-water mark, or -1 before it is known
	Fetch Fault
}

// A Fault is an error that has not been followed by a success.
type Fault struct {
	Err   error     // the latest; nil if there is no fault
	Since time.Time // of the first
}

// Observe records the result of an attempt.
func (f *Fault) Observe(err error) {
	switch {
	case err == nil:
		*f = Fault{}
	case f.Err == nil:
		*f = Fault{err, time.Now()}
	default:
		f.Err = err
	}
}
