package kqbatch

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/segmentio/kafka-go"
)

// A PanicError is a panic, or a call of runtime.Goexit, in user code. See WithPanicAsError.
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

// Permanent marks err as one that a retry cannot mend, for a whole batch or for
// one message of a BatchError. It returns nil for nil. A call that fails so as a whole
// is bisected, to find the messages at fault: see WithBisect.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return &classified{err, true}
}

func ordinary(err error) error { return &classified{err, false} }

// IsPermanent reports whether err is, or wraps, an error from Permanent. A joined
// error is permanent only if all its branches are.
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

// ErrNotAttempted names, in a BatchError, a message that the call has left out, for instance
// because it follows a failed one. The message runs again, at no cost in attempts.
// Under Config.Repeatable so does the whole call, which must have written nothing.
var ErrNotAttempted = errors.New("the message was not attempted")

func notAttempted(err error) bool { return errors.Is(err, ErrNotAttempted) }

// A throttled error asks for a pause of the whole consumer. It outweighs Permanent.
type throttled struct {
	error
	hold time.Duration
}

func (e *throttled) Unwrap() error { return e.error }

var errThrottled = errors.New("the sink asks for a pause")

// Throttled marks err as the sink's wish for a pause, such as a 429 with a Retry-After.
// No call of the Consumer starts for d, or for the usual retry pause if d is not positive,
// and then the calls come back gradually. The messages run again, at the cost of no
// attempt. It may be wrapped, or be one message's error in a BatchError, and outweighs
// Permanent. It is an error even if err is nil, so that a refused batch is never settled.
func Throttled(err error, d time.Duration) error {
	if err == nil {
		err = errThrottled
	}
	return &throttled{err, d}
}

// A fatal error stops the consumer.
type fatal struct{ error }

func (e *fatal) Unwrap() error { return e.error }

// Fatal marks err as one that no message causes and no retry mends, such as revoked
// credentials. Returned by a processor or a dead-letter function, also wrapped or in a
// BatchError, it settles nothing of that call, and no other call starts. The consumer gives the
// running ones DrainTimeout, commits, and leaves the group; Run and Stop return err. Like
// Throttled, it is an error even if err is nil.
func Fatal(err error) error {
	if err == nil {
		err = errors.New("a nil error was marked Fatal")
	}
	return &fatal{err}
}

func isFatal(err error) bool { return errors.As(err, new(*fatal)) }

// concernsConsumer reports whether err is Throttled or Fatal, and so is not about any message.
func concernsConsumer(err error) bool { return errors.As(err, new(*throttled)) || isFatal(err) }
