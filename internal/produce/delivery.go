package produce

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/cluster"
)

// A delivery is one call of Send.
type delivery struct {
	*Sender
	msgs     []kafka.Message
	errs     []error
	closing  context.Context
	progress progress

	pending []int // indexes of the messages that are neither stored nor refused, in order
	// window is how many of those go into one attempt. It is halved when a broker refuses a batch
	// for what it holds, until the message at fault stands alone, and doubled when one is taken.
	window  int
	squeeze bool // the first is too large as it is, and is tried alone with gzip
}

// run returns why messages are still pending.
func (d *delivery) run(ctx context.Context) error {
	d.progress.behind.Store(&d.pool.progress)
	if err := d.pool.slots.Acquire(ctx, 1); err != nil {
		return context.Cause(ctx)
	}
	d.progress.at.Store(new(time.Now().Add(-d.progress.age())))
	d.progress.behind.Store(nil)
	d.progress.shared = &d.pool.progress
	defer d.pool.slots.Release(1)
	var (
		backoff cluster.Backoff
		cause   error
	)
	for len(d.pending) > 0 && ctx.Err() == nil {
		err := d.attempt(ctx)
		if err == nil {
			continue
		}
		if !errors.Is(err, errInterrupted) {
			cause = err
		}
		if needsAnOperator(err) && d.closing.Err() != nil || errors.Is(err, errClosed) {
			return err
		}
		if d.closing.Err() == nil {
			d.log.Retrying("cannot deliver pushed messages yet", err)
		}
		cluster.Sleep(ctx, backoff.Next())
	}
	return errors.Join(cause, context.Cause(ctx))
}

// attempt sends the next messages. Its error is one that is not about what they hold.
func (d *delivery) attempt(ctx context.Context) error {
	chosen, alone := d.choose()
	errs, err := d.pool.send(ctx, alone, d.msgs, chosen, &d.progress)
	if err != nil {
		return err
	}
	var (
		left    []int
		refusal error
	)
	for i, failure := range errs {
		switch {
		case failure == nil:
			continue
		case Unacceptable(failure):
			refusal = failure
		default:
			err = failure
		}
		left = append(left, chosen[i])
	}
	d.squeeze = alone && err != nil
	switch {
	case refusal == nil:
		d.window = min(2*d.window, len(d.msgs))
	case len(chosen) > 1:
		d.window = max(len(left)/2, 1)
	case tooLarge(refusal) && !alone:
		d.squeeze = true
	default:
		d.refuse(chosen[0], refusal)
		left = nil
	}
	d.pending = d.pending[len(chosen)-len(left):]
	copy(d.pending, left)
	return err
}

// choose returns the messages of the next attempt. One that no ordinary batch can hold goes alone.
func (d *delivery) choose() (chosen []int, alone bool) {
	oversize := func(i int) bool { return Size(d.msgs[i]) > batchBytes-batchOverhead }
	if d.squeeze || oversize(d.pending[0]) {
		return d.pending[:1], true
	}
	chosen = d.pending[:min(d.window, len(d.pending))]
	if n := slices.IndexFunc(chosen, oversize); n >= 0 {
		chosen = chosen[:n]
	}
	return chosen, false
}

func (d *delivery) refuse(i int, err error) {
	if tooLarge(err) {
		err = fmt.Errorf("a message of about %d bytes is over the topic's max.message.bytes, even with gzip: %w", Size(d.msgs[i]), err)
	}
	d.errs[i] = err
	d.progress.note()
}

// A progress is when a delivery last got anywhere.
type progress struct {
	at     atomic.Pointer[time.Time]
	shared *progress                // is told too
	behind atomic.Pointer[progress] // counts as well, while the delivery waits for its turn
}

func (p *progress) note() {
	p.at.Store(new(time.Now()))
	if p.shared != nil {
		p.shared.note()
	}
}

func (p *progress) age() time.Duration {
	age := time.Since(*p.at.Load())
	if others := p.behind.Load(); others != nil {
		return min(age, others.age())
	}
	return age
}

// watch ends ctx once there has been no progress for Patience, counted from now at the earliest.
func (p *progress) watch(ctx context.Context, cancel context.CancelCauseFunc) {
	for wait := Patience; wait > 0; wait = Patience - p.age() {
		if !cluster.Sleep(ctx, wait) {
			return
		}
	}
	cancel(ErrNoProgress)
}
