package kqbatch

import (
	"context"
	"errors"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/call"
)

// errNotWanted is a converter's word for a message that needs no work.
var errNotWanted = errors.New("the message is not for this processor")

// A relay is one call of an adapter, such as Decode, which converts each message and passes the results on.
type relay[T any] struct {
	values []T
	passed []kafka.Message // that the values were made from
	failed BatchError
}

// convert fills r from msgs. A Permanent error of f, or ErrNotAttempted, fails that message alone.
// Any other fails the call, and is returned.
//
// Under an Ordering, the consumer runs the messages behind a failed one again. So they are not passed
// on now, or they would be written twice.
func (r *relay[T]) convert(ctx context.Context, msgs []kafka.Message, f func(kafka.Message) (T, error)) error {
	r.values = make([]T, 0, len(msgs))
	r.passed = make([]kafka.Message, 0, len(msgs))
	failures := laneMarks{}
	leftOut := laneMarks{}
	for _, m := range msgs {
		if leftOut.precede(ctx, m) {
			r.failed.Add(m, ErrNotAttempted)
			continue
		}
		value, err := f(m)
		if err == nil && failures.precede(ctx, m) {
			err = ErrNotAttempted
		}
		switch {
		case err == nil:
			r.values = append(r.values, value)
			r.passed = append(r.passed, m)
		case errors.Is(err, errNotWanted):
		case concernsConsumer(err):
			return err
		case errors.Is(err, ErrNotAttempted):
			r.failed.Add(m, err)
			leftOut.mark(ctx, m)
		case IsPermanent(err):
			r.failed.Add(m, err)
			failures.mark(ctx, m)
		default:
			return err
		}
	}
	return nil
}

// withholds reports whether nothing is to be passed on. Under Repeatable, a call that names a failed
// message must write none: the rest come again, under the same id.
func (r *relay[T]) withholds(ctx context.Context) bool {
	return len(r.values) == 0 || r.failed.Err() != nil && isRepeatable(ctx)
}

// answer returns the adapter's result, given that of the processor behind it. shown is the
// messages that were passed on, as that processor knows them.
func (r *relay[T]) answer(err error, shown []kafka.Message) error {
	if err == nil {
		return r.failed.Err()
	}
	each, named := ErrorsOf(err, shown)
	if !named {
		if errors.As(err, new(*BatchError)) { // the consumer must not read it as an answer about its batch
			return errors.Join(errors.New("the BatchError does not account for the messages that were passed on"), err)
		}
		return err
	}
	for i, err := range each {
		r.failed.Add(r.passed[i], err)
	}
	return r.failed.Err()
}

// A lane is the messages that the consumer's Ordering keeps in order.
type lane struct {
	topic, key string
	partition  int
}

// laneOf returns m's lane and its offset there, or false if it has none.
func laneOf(ctx context.Context, m kafka.Message) (_ lane, offset int64, ok bool) {
	c, ok := call.From(ctx)
	if !ok {
		return lane{}, 0, false
	}
	at := placeOf(m)
	if l, ok := lettersOf(ctx)[at]; ok {
		at = l.readAt
	}
	l := lane{topic: at.topic, partition: at.partition}
	if Ordering(c.Ordering) == ByKey {
		l.key = string(m.Key)
		return l, at.offset, m.Key != nil
	}
	return l, at.offset, Ordering(c.Ordering) == ByPartition
}

// laneMarks has the offset of the first marked message of each lane.
type laneMarks map[lane]int64

func (marks laneMarks) mark(ctx context.Context, m kafka.Message) {
	if l, offset, ok := laneOf(ctx, m); ok && !marks.precede(ctx, m) {
		marks[l] = offset
	}
}

// precede reports whether a marked message comes before m in its lane.
func (marks laneMarks) precede(ctx context.Context, m kafka.Message) bool {
	if len(marks) == 0 {
		return false
	}
	l, offset, ok := laneOf(ctx, m)
	first, marked := marks[l]
	return ok && marked && first < offset
}
