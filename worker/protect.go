package worker

import (
	"errors"
	"runtime/debug"
)

// An outcome is what a call into user code came to.
type outcome struct {
	err      error
	panicked bool // err is a *PanicError
}

// protect calls f and then next, even if f panics or ends its goroutine.
func protect(f func() error, next func(outcome)) {
	out := outcome{panicked: true}
	defer func() {
		if out.panicked {
			value := recover()
			if value == nil {
				value = "runtime.Goexit"
			}
			out.err = &PanicError{Value: value, Stack: debug.Stack()}
		}
		next(out)
	}()
	out = outcome{err: f()}
}

// guard is protect for a caller that has to survive f.
func guard(f func() error) outcome {
	outcomes := make(chan outcome, 1)
	go protect(f, func(out outcome) { outcomes <- out })
	return <-outcomes
}

// shield calls user code whose panic changes nothing but the log.
func (w *Worker) shield(what string, f func(), logArgs ...any) {
	w.logPanic(what, guard(func() error { f(); return nil }), logArgs...)
}

func (w *Worker) logPanic(what string, out outcome, args ...any) {
	if p := (*PanicError)(nil); out.panicked && errors.As(out.err, &p) {
		w.panics.Add(1)
		w.log.Error(what+" panicked", append(args, "panic", p.Value, "stack", string(p.Stack))...)
	}
}
