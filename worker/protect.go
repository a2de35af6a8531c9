package worker

import "runtime/debug"

// An outcome is what a call into user code came to.
type outcome struct {
	err error

	panicked bool
	value    any
	stack    []byte
}

// protect calls f and then next, even if f panics or ends its goroutine.
func protect(f func() error, next func(outcome)) {
	out := outcome{panicked: true}
	defer func() {
		if out.panicked {
			out.value = recover()
			out.stack = debug.Stack()
		}
		if out.panicked && out.value == nil {
			out.value = "runtime.Goexit"
		}
		next(out)
	}()
	out = outcome{err: f()}
}

// goProtected runs f on a goroutine of its own, for a caller that has to survive it.
func (w *Worker) goProtected(as Caller, f func() error) <-chan outcome {
	outcomes := make(chan outcome, 1)
	go func() {
		defer w.enterUserCode(as)()
		protect(f, func(out outcome) { outcomes <- out })
	}()
	return outcomes
}

// shield calls user code whose panic changes nothing but the log.
func (w *Worker) shield(what string, f func(), logArgs ...any) {
	w.shieldAs(Caller{}, what, f, logArgs...)
}

func (w *Worker) shieldAs(as Caller, what string, f func(), logArgs ...any) {
	out := <-w.goProtected(as, func() error {
		f()
		return nil
	})
	_ = w.errorOf(out, what, logArgs...)
}

// errorOf returns the error of an outcome. If that is a panic, it counts and logs it.
func (w *Worker) errorOf(out outcome, what string, logArgs ...any) error {
	if !out.panicked {
		return out.err
	}
	w.panics.Add(1)
	w.log.Error(what+" panicked", append(logArgs, "panic", out.value, "stack", string(out.stack))...)
	return w.cfg.PanicError(out.value, out.stack)
}
