package worker

import (
	"time"

	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/record"
)

// SetEnds has each partition read only below its end. Call it before Run.
func (w *Worker) SetEnds(ends map[record.Partition]int64) {
	w.steer(func() { w.core.SetEnds(ends) })
}

// SetPaused stops or resumes the start of new batches.
func (w *Worker) SetPaused(on bool) {
	w.steer(func() {
		w.paused.Store(on)
		w.core.SetPaused(on)
	})
}

// PausePartitions says for which partitions no call starts. isPaused must always give the same answers.
func (w *Worker) PausePartitions(isPaused func(record.Partition) bool) {
	w.steer(func() {
		w.pausedPartitions.Store(&isPaused)
		w.core.PausePartitions(isPaused)
	})
}

// overtaken reports whether a pause or a hold has begun since a call was dispatched.
func (w *Worker) overtaken(call core.Call) bool {
	if isPaused := w.pausedPartitions.Load(); isPaused != nil {
		for _, r := range call.Runs {
			if (*isPaused)(r.Partition()) {
				return true
			}
		}
	}
	return call.Attempt == 1 && w.paused.Load() || w.cfg.Limiter.Holding(time.Now)
}

// Owns reports whether the worker has a partition.
func (w *Worker) Owns(p record.Partition) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.core.Owns(p)
}

// Owned returns its partitions, in no order.
func (w *Worker) Owned() []record.Partition {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.core.Owned()
}

// Seek begins to move a partition, and returns where it will say whether the position was
// committed. That is nil if the worker does not have the partition, or is giving it up.
func (w *Worker) Seek(p record.Partition, offset int64, direction core.Direction) <-chan core.SeekResult {
	var stored chan core.SeekResult
	w.steer(func() {
		if seek := w.core.Seek(time.Now(), p, offset, direction); seek != nil {
			stored = make(chan core.SeekResult, 1)
			w.seeks[seek] = stored
		}
	})
	return stored
}

// answerSeeks is called with w.mu held.
func (w *Worker) answerSeeks(seeks []*core.Seek) {
	for _, seek := range seeks {
		w.seeks[seek] <- seek.SeekResult
		delete(w.seeks, seek)
	}
}
