package worker

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/segmentio/kafka-go"
)

// A PanicError is a panic, or a call of runtime.Goexit, in user code.
type PanicError struct {
	Value any
	Stack []byte
}

func (e *PanicError) Error() string { return fmt.Sprintf("panic: %v", e.Value) }

// A Failure is a message that has been given up on.
type Failure struct {
	Message kafka.Message
	Err     error
	// Attempts is the number of ProcessBatch calls that included the message.
	Attempts int
}

// A classified error says whether a retry can help. The outermost one counts.
type classified struct {
	error
	permanent bool
}

func (e *classified) Unwrap() error { return e.error }

// Permanent marks err as one that a retry cannot mend. It returns nil for nil.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return &classified{err, true}
}

func ordinary(err error) error { return &classified{err, false} }

// IsPermanent reports whether err is, or wraps, an error from Permanent. An error
// with several branches is permanent only if all of them are.
func IsPermanent(err error) bool {
	switch err := err.(type) { //nolint:errorlint // this is the walk through the tree
	case *classified:
		return err.permanent
	case *BatchError:
		return IsPermanent(errors.Join(slices.DeleteFunc(err.Unwrap(), notAttempted)...))
	case interface{ Unwrap() error }:
		return IsPermanent(err.Unwrap())
	case interface{ Unwrap() []error }:
		branches := err.Unwrap()
		return len(branches) > 0 && !slices.ContainsFunc(branches, func(branch error) bool { return !IsPermanent(branch) })
	}
	return false
}

// ErrNotAttempted names a message that a call has left out. It outweighs Permanent.
var ErrNotAttempted = errors.New("the message was not attempted")

func notAttempted(err error) bool { return errors.Is(err, ErrNotAttempted) }

// A throttled error asks for a pause of the whole consumer. It outweighs Permanent.
type throttled struct {
	error
	hold time.Duration
}

func (e *throttled) Unwrap() error { return e.error }

var errThrottled = errors.New("the sink asks for a pause")

// Throttled marks err as the sink's wish for no call during d.
func Throttled(err error, d time.Duration) error {
	if err == nil {
		err = errThrottled
	}
	return &throttled{err, d}
}

// A fatal error stops the consumer.
type fatal struct{ error }

func (e *fatal) Unwrap() error { return e.error }

// Fatal marks err as one that the consumer cannot go on after.
func Fatal(err error) error {
	if err == nil {
		err = errors.New("a nil error was marked Fatal")
	}
	return &fatal{err}
}

// Steers reports whether err is Throttled or Fatal, and so concerns the whole consumer.
func Steers(err error) bool {
	return errors.As(err, new(*throttled)) || errors.As(err, new(*fatal))
}

// A BatchError names the messages of a batch that failed, and so says that all
// the others succeeded. The zero value is ready to use, and a nil or empty one
// is success. One that names messages may be wrapped. The whole call fails if it is
// joined with an error of another kind, or if an error wraps a nil or empty one. It is
// not safe for concurrent use.
type BatchError struct{ failures []namedError }

type namedError struct {
	place
	err error
}

type place struct {
	topic     string
	partition int
	offset    int64
}

// Add records that m failed with err. It keeps only m's topic, partition and
// offset. A nil err is ignored, and a message's first error is the one that counts.
func (e *BatchError) Add(m kafka.Message, err error) {
	if err != nil {
		e.failures = append(e.failures, namedError{place{m.Topic, m.Partition, m.Offset}, err})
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

// ErrorsOf reads a processor's answer for msgs as a worker would.
func ErrorsOf(err error, msgs []kafka.Message) (each []error, ok bool) {
	if err == nil {
		return make([]error, len(msgs)), true
	}
	failures, only := named(err, false)
	if _, isFatal := errors.AsType[*fatal](err); !only || isFatal {
		return nil, false
	}
	places := make([]place, len(msgs))
	for i, m := range msgs {
		places[i] = place{m.Topic, m.Partition, m.Offset}
	}
	each, stranger := attribute(failures, places)
	return each, stranger == nil
}

// probed calls the methods of a user's error while a panic can still be caught.
// Those of a nil pointer in an error often do panic.
func probed(err error) error {
	if err != nil {
		failures, _ := named(err, false)
		for _, f := range failures {
			_ = f.err.Error()
		}
		_ = IsPermanent(err)
		_ = err.Error()
	}
	return err
}

// wholeBatch returns err as the failure of every message. One message's
// Permanent, inside a BatchError, does not condemn the others.
func wholeBatch(err error) error {
	if partial := (*BatchError)(nil); errors.As(err, &partial) && partial != nil {
		return ordinary(err)
	}
	return err
}
