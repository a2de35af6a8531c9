package worker

import (
	"fmt"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/record"
)

// An item is a message of a batch that has failed.
type item struct {
	run          // of one record
	attempts int // calls that it was in
	failures int // those that count against MaxRetry
	err      error
}

// A recovery is the state of a failed batch. It decides, and settle acts.
type recovery struct {
	w      *Worker
	pieces [][]item // still to run, in order; the first is the one that ran last
	bad    int      // messages that bisection has isolated
	panics int
	waived bool
}

// A verdict is what follows one call.
type verdict struct {
	giveUp []item // before anything else runs
	retry  int    // if positive, the attempt that failed: pause before the next call
	err    error  // nil if the call succeeded
}

// settle retries, splits and gives up until no message is left, starting from
// the result of the batch's first call.
func (b *batch) settle(res result) outcome {
	g := b.g
	items := make([]item, 0, count(b.Items))
	for _, r := range b.Items {
		for m := range r.singles {
			items = append(items, item{run: m})
		}
	}
	for r := (&recovery{w: g.Worker, pieces: [][]item{items}}); !b.cut(); {
		g.logPanic("ProcessBatch", res, "offsets", describe(b.extents))
		v := r.judge(res)
		if v.err != nil {
			b.lastErr.Store(&v.err)
		}
		if len(v.giveUp) > 0 && !b.giveUp(v.giveUp) {
			break
		}
		if len(r.pieces) == 0 && r.waived {
			return waived
		}
		if len(r.pieces) == 0 {
			return settled
		}
		if v.retry > 0 {
			g.log.Retrying("a batch failed and will be retried", v.err, "offsets", describe(b.extents), "attempt", v.retry)
			if !b.pause(v.retry, v.err) {
				break
			}
			g.monitor.totals.retries.Add(1)
		}
		next := runsOf(r.pieces[0])
		res = guard(func() error { return b.call(next) })
	}
	return cutShort
}

// pause waits before another attempt. It reports false if a drain interrupts
// it: a rebalance or a stop should not wait for a sink that is down.
func (b *batch) pause(attempt int, err error) bool {
	g := b.g
	wait := g.cfg.RetryInterval
	if g.cfg.Backoff != nil {
		g.shield("the backoff function", func() { wait = g.cfg.Backoff(attempt, err) })
	}
	select {
	case <-time.After(wait):
	case <-g.steady.Done():
	}
	return g.steady.Err() == nil
}

// judge takes the first piece off the list, and puts back what must run again.
func (r *recovery) judge(res result) verdict {
	cfg, piece := &r.w.cfg, r.pieces[0]
	r.pieces = r.pieces[1:]
	for i := range piece {
		piece[i].attempts++
		piece[i].err = res.err
	}
	if res.panicked && !cfg.PanicAsError {
		if !cfg.Eager {
			r.waived = true
			return verdict{giveUp: piece, err: res.err}
		}
		r.panics++
		r.pieces = slices.Insert(r.pieces, 0, piece)
		return verdict{retry: r.panics, err: res.err}
	}
	failures, partial := named(res.err, false)
	if res.err == nil || partial && len(failures) == 0 {
		if _, bare := res.err.(*BatchError); res.err != nil && !bare { //nolint:errorlint // only a wrapped one is in doubt
			cfg.Log.WarnOnce("the processor returned an error that wraps an empty BatchError, which counts as success; if the call failed, return the error without it", "error", res.err)
		}
		return verdict{}
	}
	if partial {
		err := attribute(piece, failures)
		if err == nil {
			return r.sift(piece, res.err)
		}
		return r.failAll(piece, err)
	}
	switch err := wholeBatch(res.err); {
	case cfg.MaxBad == 0 || !IsPermanent(err):
		return r.failAll(piece, err)
	case r.bad == cfg.MaxBad:
		rest := slices.Concat(slices.Insert(r.pieces, 0, piece)...)
		r.pieces = nil
		return r.failAll(rest, ordinary(fmt.Errorf("more than %d messages of the batch fail: %w", cfg.MaxBad, err)))
	case len(piece) == 1:
		r.bad++
		return r.failAll(piece, err)
	default:
		half := len(piece) / 2
		r.pieces = slices.Insert(r.pieces, 0, piece[:half], piece[half:])
		return verdict{err: err}
	}
}

func (r *recovery) failAll(piece []item, err error) verdict {
	for i := range piece {
		piece[i].err = err
	}
	return r.sift(piece, err)
}

// sift sorts a piece by its items' errors. Once a message of a lane has failed,
// the later ones run again after it, and none is given up on before its turn.
func (r *recovery) sift(piece []item, err error) verdict {
	var (
		v                = verdict{err: err}
		again            []item
		failed, unsolved = map[uint64]bool{}, map[uint64]bool{}
	)
	for _, it := range piece {
		lane := r.w.lane(it.run)
		hopeless := false
		if it.err != nil {
			it.failures++
			failed[lane] = lane != 0
			limit := r.w.cfg.MaxRetry
			if hopeless = IsPermanent(it.err) || limit >= 0 && it.failures > limit; !hopeless {
				v.retry = max(v.retry, it.failures)
			}
		}
		switch {
		case hopeless && !unsolved[lane]:
			v.giveUp = append(v.giveUp, it)
		case it.err != nil || failed[lane]:
			again, unsolved[lane] = append(again, it), lane != 0
		}
	}
	if len(again) > 0 {
		r.pieces = slices.Insert(r.pieces, 0, again)
	}
	return v
}

// attribute gives each item the error that names it, or none.
func attribute(piece []item, failures []namedError) error {
	type key struct {
		partition record.Partition
		offset    int64
	}
	index := make(map[key]*item, len(piece))
	for i := range piece {
		piece[i].err = nil
		index[key{piece[i].block.Partition, piece[i].first()}] = &piece[i]
	}
	for _, f := range failures {
		it := index[key{record.Partition{Topic: f.topic, ID: int32(f.partition)}, f.offset}]
		if it == nil {
			return ordinary(fmt.Errorf("the BatchError names topic %q, partition %d, offset %d, which is not in the batch: %w", f.topic, f.partition, f.offset, f.err))
		}
		if it.err == nil {
			it.err = f.err
		}
	}
	return nil
}

func runsOf(items []item) []run {
	runs := make([]run, len(items))
	for i, it := range items {
		runs[i] = it.run
	}
	return joined(runs)
}
