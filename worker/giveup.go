package worker

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/call"
	"github.com/kqbatch/kqbatch/internal/core"
	"github.com/kqbatch/kqbatch/internal/record"
)

var errStopping = errors.New("the consumer is stopping")

// giveUp makes one attempt to store dead letters, and hands those that are stored
// to the error handler.
func (t *task) giveUp(messages []core.Failure) event {
	settled, err := t.storeDeadLetters(messages)
	if t.cfg.ErrorHandler != nil {
		var pushErr error
		settled, pushErr = t.handle(messages, settled)
		err = cmp.Or(err, pushErr, errStopping) // the only other reason to leave a message
	}
	if t.ctx.Err() != nil {
		settled = nil
		err = t.ctx.Err()
	}
	if t.cfg.GaveUp != nil {
		failures := t.failures(messages)
		for _, i := range settled {
			t.cfg.GaveUp(failures[i].Message, failures[i].Err, failures[i].Attempts)
		}
	}
	return func(now time.Time) { t.core.GaveUp(now, t.batch, settled, err) }
}

// failures returns a new slice, which the receiver may keep or change.
func (t *task) failures(messages []core.Failure) []Failure {
	runs := make([]buffer.Run, len(messages))
	for i, m := range messages {
		runs[i] = m.Run
	}
	failures := make([]Failure, len(messages))
	for i, m := range t.lasting(runs) {
		failures[i] = Failure{Message: m, Err: messages[i].Err, Attempts: messages[i].Calls}
	}
	return failures
}

// storeDeadLetters returns, in order, the indexes of the messages that are stored or need not be.
func (t *task) storeDeadLetters(messages []core.Failure) ([]int, error) {
	all := make([]int, len(messages))
	for i := range all {
		all[i] = i
	}
	if t.cfg.DeadLetter == nil || t.ctx.Err() != nil {
		return all, nil
	}
	var stored []int
	out := <-t.goProtected(Caller{}, func() (err error) {
		stored, err = t.cfg.DeadLetter(t.ctx, t.failures(messages))
		if t.cfg.IsFatal(err) {
			t.halt(err)
			return err
		}
		return cmp.Or(err, t.root.Pushes.Wait(t.ctx))
	})
	err := t.errorOf(out, "the dead-letter function", "offsets", t.batch.Extents.String())
	if err == nil {
		stored = all
	}
	slices.Sort(stored)
	t.deadLetters.Add(int64(len(stored)))
	return stored, err
}

// handle calls the error handler for the chosen messages, and returns those that it has had. One
// for which it has pushed what cannot be stored is left out, unless it is a dead letter already.
func (t *task) handle(messages []core.Failure, chosen []int) (settled []int, pushErr error) {
	failures := t.failures(messages)
	handled := make([]*call.Context, len(messages))
	sequences := [][]int{chosen}
	if t.cfg.ErrorConcurrency > 1 {
		sequences = byLane(messages, chosen)
	}
	var calls errgroup.Group
	calls.SetLimit(max(t.cfg.ErrorConcurrency, 1))
	for _, sequence := range sequences {
		calls.Go(func() error {
			for _, i := range sequence {
				if !t.mayHandle(messages[i]) {
					break
				}
				m := failures[i].Message
				ctx := t.root.Within(t.ctx)
				handler := func() { t.cfg.ErrorHandler(ctx, m, failures[i].Err) }
				t.shield("the error handler", handler, "topic", m.Topic, "partition", m.Partition, "offset", m.Offset)
				handled[i] = ctx
			}
			return nil
		})
	}
	_ = calls.Wait() // none returns an error
	for _, i := range chosen {
		if handled[i] == nil {
			continue
		}
		err := handled[i].Pushes.Wait(t.ctx)
		if err == nil || t.cfg.IsPermanent(err) && t.cfg.DeadLetter != nil {
			settled = append(settled, i)
		} else {
			pushErr = err
		}
	}
	return settled, pushErr
}

// mayHandle reports whether the handler should still be called. It cannot refuse a message, and
// what it writes to may close with the program. So once a stop has begun, it gets only what is
// stored already or could never be written.
func (t *task) mayHandle(m core.Failure) bool {
	if t.ctx.Err() != nil {
		return false
	}
	return m.Permanent || t.cfg.DeadLetter != nil || !t.cfg.Stopping()
}

// byLane divides the chosen messages into sequences that may run beside each other.
func byLane(messages []core.Failure, chosen []int) (sequences [][]int) {
	type laneID struct {
		partition record.Partition
		lane      uint64
	}
	index := map[laneID]int{}
	for _, i := range chosen {
		id := laneID{messages[i].Run.Partition(), messages[i].Lane}
		at, known := index[id]
		if !known || id.lane == 0 {
			at = len(sequences)
			index[id] = at
			sequences = append(sequences, nil)
		}
		sequences[at] = append(sequences[at], i)
	}
	return sequences
}
