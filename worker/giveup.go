package worker

import (
	"slices"

	"golang.org/x/sync/errgroup"
)

// giveUp hands messages to the dead-letter function and then to the error
// handler. It reports whether they are settled.
func (b *batch) giveUp(items []item) bool {
	g := b.g
	if g.cfg.DeadLetter != nil && !b.deadLetter(items) {
		return false
	}
	if g.cfg.ErrorHandler != nil {
		b.handle(items)
	}
	if b.cut() {
		return false
	}
	b.givenUp += len(items)
	g.monitor.totals.failed.Add(int64(len(items)))
	if g.cfg.DeadLetter == nil && g.cfg.ErrorHandler == nil {
		g.log.Error("dropping failed messages", "messages", len(items), "offsets", describe(extentsOf(runsOf(items))), "error", items[0].err)
	}
	return true
}

// deadLetter tries until every item is stored, or the batch is cut short.
func (b *batch) deadLetter(items []item) bool {
	g := b.g
	for attempt := 1; !b.cut(); attempt++ {
		failures := make([]Failure, len(items))
		for i, m := range materialize(runsOf(items)) {
			failures[i] = Failure{Message: m, Err: items[i].err, Attempts: items[i].attempts}
		}
		var stored []int
		res := guard(func() (err error) {
			stored, err = g.cfg.DeadLetter(b.ctx, failures)
			return probed(err)
		})
		if res.err == nil {
			g.monitor.totals.deadLetters.Add(int64(len(items)))
			return true
		}
		if b.cut() {
			break
		}
		g.monitor.totals.deadLetters.Add(int64(len(stored)))
		items = slices.Clone(items)
		for _, i := range stored {
			items[i] = item{}
		}
		items = slices.DeleteFunc(items, func(it item) bool { return it.block == nil })

		b.lastErr.Store(&res.err)
		g.logPanic("the dead-letter function", res)
		g.log.Retrying("cannot store dead letters; the commit waits for them", res.err, "offsets", describe(extentsOf(runsOf(items))), "attempt", attempt)
		if !b.pause(attempt, res.err) {
			break
		}
	}
	return false
}

func (b *batch) handle(items []item) {
	var calls errgroup.Group
	calls.SetLimit(max(b.g.cfg.ErrorConcurrency, 1))
	for i, m := range materialize(runsOf(items)) {
		calls.Go(func() error {
			if !b.cut() {
				b.g.shield("the error handler", func() { b.g.cfg.ErrorHandler(b.ctx, m, items[i].err) })
			}
			return nil
		})
	}
	_ = calls.Wait() // none returns an error
}
