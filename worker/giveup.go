package worker

import (
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kqbatch/kqbatch/internal/core"
)

// giveUp makes one attempt to store dead letters, and hands those that are stored
// to the error handler.
func (t *task) giveUp(messages []core.Failure) event {
	runs, settled := make([]core.Run, len(messages)), make([]int, len(messages))
	for i, m := range messages {
		runs[i], settled[i] = m.Run, i
	}
	failures := func() []Failure { // afresh for each receiver, who may keep or change it
		failures := make([]Failure, len(messages))
		for i, m := range t.lasting(runs) {
			failures[i] = Failure{Message: m, Err: messages[i].Err, Attempts: messages[i].Attempts}
		}
		return failures
	}
	var out outcome
	if t.cfg.DeadLetter != nil && t.ctx.Err() == nil {
		var stored []int
		out = guard(func() (err error) {
			stored, err = t.cfg.DeadLetter(t.ctx, failures())
			t.halt(probed(err))
			return err
		})
		if t.logPanic("the dead-letter function", out); out.err != nil {
			settled = stored
		}
		t.deadLetters.Add(int64(len(settled)))
	}
	if t.cfg.ErrorHandler != nil {
		t.handle(failures(), settled)
	}
	if t.ctx.Err() != nil { // some may have been skipped
		settled, out.err = nil, t.ctx.Err()
	}
	if t.cfg.GaveUp != nil {
		all := failures()
		for _, i := range settled {
			t.cfg.GaveUp(all[i].Message, all[i].Err, all[i].Attempts)
		}
	}
	return func(now time.Time) { t.core.GaveUp(now, t.batch, settled, out.err) }
}

// handle skips what a cancellation overtakes.
func (t *task) handle(failures []Failure, chosen []int) {
	var calls errgroup.Group
	calls.SetLimit(max(t.cfg.ErrorConcurrency, 1))
	for _, i := range chosen {
		calls.Go(func() error {
			if t.ctx.Err() == nil {
				t.shield("the error handler", func() { t.cfg.ErrorHandler(t.ctx, failures[i].Message, failures[i].Err) })
			}
			return nil
		})
	}
	_ = calls.Wait() // none returns an error
}
