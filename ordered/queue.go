// Package ordered turns batches that finish in any order into offsets that are
// safe to commit.
//
// Each batch takes the next sequence number when it is dispatched, together
// with its checkpoint: for each partition, the lowest offset that has not been
// dispatched yet. Everything below the checkpoint of batch n is in batches
// 0..n, so it is safe to commit once all of those have finished. Finished
// batches wait in a min-heap until that is so.
//
// The queue never computes an offset. It only passes checkpoints on, so gaps in
// the log and batches whose offsets interleave need no special case.
//
// The package is plain data: it has no goroutine, clock or Kafka client.
package ordered

import (
	"cmp"
	"slices"

	"github.com/emirpasic/gods/trees/binaryheap"
)

// A Position is the next offset to read in a partition.
type Position[P comparable] struct {
	Partition P
	Offset    int64
}

// A Ticket stands for a dispatched batch.
type Ticket[P comparable] struct {
	seq        uint64
	checkpoint []Position[P]
	finished   bool
}

// A Queue releases the checkpoints of the contiguous prefix of finished
// batches. P identifies a partition. A Queue is not safe for concurrent use.
type Queue[P comparable] struct {
	next uint64 // sequence number of the next entry
	head uint64 // every entry below head is finished, and head itself is not

	finished *binaryheap.Heap // *Ticket[P] above head, least sequence number first
	lastSkip *Ticket[P]       // the newest entry, if Skip made it and it is still in the heap

	released []Position[P] // the checkpoints of the prefix that are not yet taken
}

// New returns an empty queue.
func New[P comparable]() *Queue[P] {
	return &Queue[P]{
		finished: binaryheap.NewWith(func(a, b any) int {
			return cmp.Compare(a.(*Ticket[P]).seq, b.(*Ticket[P]).seq)
		}),
	}
}

// Dispatch adds an unfinished batch. The checkpoint need only name the
// partitions whose position the batch has moved, and a partition's positions
// must not fall from one call to the next. The queue keeps the slice.
func (q *Queue[P]) Dispatch(checkpoint ...Position[P]) *Ticket[P] {
	t := &Ticket[P]{seq: q.next, checkpoint: checkpoint}
	q.next++
	q.lastSkip = nil
	return t
}

// Finish marks a batch as finished. It panics if the batch already is.
func (q *Queue[P]) Finish(t *Ticket[P]) {
	if t.finished {
		panic("ordered: batch finished twice")
	}
	t.finished = true
	if t.seq != q.head {
		q.finished.Push(t)
		return
	}
	q.release(t)
	for {
		least, ok := q.finished.Peek()
		if !ok || least.(*Ticket[P]).seq != q.head {
			return
		}
		q.finished.Pop()
		q.release(least.(*Ticket[P]))
	}
}

// Skip adds a checkpoint that needs no work, such as the end of a stretch of
// the log that holds no messages. It is released once every batch dispatched
// before it has finished. Consecutive calls share one entry, so the queue does
// not grow while it waits for a slow batch.
func (q *Queue[P]) Skip(checkpoint ...Position[P]) {
	if q.lastSkip == nil {
		t := q.Dispatch(slices.Clone(checkpoint)...)
		q.lastSkip = t
		q.Finish(t)
		return
	}
	for _, pos := range checkpoint {
		merged := q.lastSkip.checkpoint
		if i := slices.IndexFunc(merged, func(old Position[P]) bool { return old.Partition == pos.Partition }); i >= 0 {
			merged[i] = pos
		} else {
			q.lastSkip.checkpoint = append(merged, pos)
		}
	}
}

func (q *Queue[P]) release(t *Ticket[P]) {
	q.head++
	if t == q.lastSkip {
		q.lastSkip = nil
	}
	q.released = append(q.released, t.checkpoint...)
}

// Take returns the positions that have become safe to commit since the last call, oldest first. So
// a partition's last one counts. The result is valid until the queue is next changed.
func (q *Queue[P]) Take() []Position[P] {
	taken := q.released
	q.released = taken[:0]
	return taken
}
