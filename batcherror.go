package kqbatch

import (
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/segmentio/kafka-go"
)

// A BatchError names the messages of a batch that failed, and so says that all
// the others succeeded. Only those are retried or given up on. Begin with the zero value, Add
// each failure, and return Err.
//
// Under Config.Repeatable it says instead that the call has written nothing. The others run
// again under the same id, so a sink that had recorded the id would lose the retried ones.
//
// A nil or empty one is success. One that names messages may be wrapped. The whole call fails if it is
// joined with an error of another kind, or if an error wraps a nil or empty one. It is
// not safe for concurrent use.
type BatchError struct{ failures []namedError }

type namedError struct {
	place
	err error
}

// Add records that m failed with err. It keeps only m's topic, partition and
// offset. A nil err is ignored, and a message's first error is the one that counts.
func (e *BatchError) Add(m kafka.Message, err error) {
	if err != nil {
		e.failures = append(e.failures, namedError{placeOf(m), err})
	}
}

// Err returns e, or nil if it names no message.
func (e *BatchError) Err() error {
	if e == nil || len(e.failures) == 0 {
		return nil
	}
	return e
}

func (e *BatchError) Error() string {
	if e == nil || len(e.failures) == 0 {
		return "no message failed"
	}
	failed := slices.DeleteFunc(slices.Clone(e.failures), func(f namedError) bool { return notAttempted(f.err) })
	if len(failed) == 0 {
		return fmt.Sprintf("%d of the batch's messages were not attempted", len(e.failures))
	}
	f := failed[0]
	return fmt.Sprintf("%d of the batch's messages failed, the first at %s/%d offset %d: %v", len(failed), f.topic, f.partition, f.offset, f.err)
}

// Unwrap returns the errors that were added, in order.
func (e *BatchError) Unwrap() []error {
	if e == nil {
		return nil
	}
	errs := make([]error, len(e.failures))
	for i, f := range e.failures {
		errs[i] = f.err
	}
	return errs
}

var joinType = reflect.TypeOf(errors.Join(errors.ErrUnsupported))

// named returns the failures of the BatchErrors in err, and whether they are
// all that it says. errors.As alone would take a BatchError joined with a failed
// flush as word that the other messages were written.
//
// wrapped says that err is inside an error with a meaning of its own, which
// errors.Join is not. A nil or empty *BatchError there does not explain that error.
// Permanent leaves a nil one as it is, like any nil error.
func named(err error, wrapped bool) (failures []namedError, only bool) {
	switch err := err.(type) { //nolint:errorlint // this is the walk through the tree
	case *BatchError:
		if err.Err() == nil {
			return nil, !wrapped
		}
		return err.failures, true
	case *classified:
		inner, only := named(err.error, wrapped)
		if empty, _ := errors.AsType[*BatchError](err); empty != nil && len(inner) == 0 {
			return nil, false
		}
		for _, f := range inner {
			f.err = &classified{f.err, err.permanent}
			failures = append(failures, f)
		}
		return failures, only
	case *fatal:
	case *throttled:
		inner, only := named(err.error, true)
		for _, f := range inner {
			f.err = &throttled{f.err, err.hold}
			failures = append(failures, f)
		}
		return failures, only
	case interface{ Unwrap() error }:
		return named(err.Unwrap(), true)
	case interface{ Unwrap() []error }:
		for _, branch := range err.Unwrap() {
			inner, ok := named(branch, wrapped || reflect.TypeOf(err) != joinType)
			if !ok {
				return nil, false
			}
			failures = append(failures, inner...)
			only = true
		}
	}
	return failures, only
}

// attribute gives each place the first error that names it, or none.
func attribute(failures []namedError, places []place) ([]error, error) {
	errs := make(map[place]error, len(places))
	for _, p := range places {
		errs[p] = nil
	}
	for _, f := range failures {
		if first, ok := errs[f.place]; !ok {
			return nil, ordinary(fmt.Errorf("the BatchError names topic %q, partition %d, offset %d, which is not in the batch: %w", f.topic, f.partition, f.offset, f.err))
		} else if first == nil {
			errs[f.place] = f.err
		}
	}
	each := make([]error, len(places))
	for i, p := range places {
		each[i] = errs[p]
	}
	return each, nil
}

// ErrorsOf is for a processor that wraps another. If err says what became of each of msgs, as nil
// and a BatchError do, it returns their errors in order, nil for each success. If err fails the
// call as a whole, ok is false. That includes a BatchError that names some other message: join
// it with an error of your own, or the consumer would take it for an answer about its batch.
func ErrorsOf(err error, msgs []kafka.Message) (each []error, ok bool) {
	if err == nil {
		return make([]error, len(msgs)), true
	}
	failures, only := named(err, false)
	if !only || isFatal(err) {
		return nil, false
	}
	places := make([]place, len(msgs))
	for i, m := range msgs {
		places[i] = placeOf(m)
	}
	each, stranger := attribute(failures, places)
	return each, stranger == nil
}
