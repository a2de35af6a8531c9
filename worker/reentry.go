package worker

import (
	"bytes"
	"runtime"
)

// User code may call the consumer's methods. Stop and Seek wait for the worker, and the worker waits
// for that user code, so they must know where they are called from. A context cannot say: hooks have
// none, and a processor may well pass context.Background(). So the worker notes the goroutines.

// A Caller is where a method of the consumer is called from.
type Caller int

// The callers. A stop waits for all but Outside, and a seek for InUserCode.
const (
	Outside Caller = iota
	InOnAssigned
	InUserCode
)

// Caller reports whether the present goroutine is running user code for this worker.
func (w *Worker) Caller() Caller {
	stored, _ := w.callers.Load(goroutineID())
	caller, _ := stored.(Caller)
	return caller
}

// enterUserCode marks the present goroutine until leave is called.
func (w *Worker) enterUserCode(as Caller) (leave func()) {
	id := goroutineID()
	w.callers.Store(id, as)
	return func() { w.callers.Delete(id) }
}

// goroutineID returns the start of a stack trace, which is "goroutine 17 ".
func goroutineID() string {
	var trace [32]byte
	id, _, _ := bytes.Cut(trace[:runtime.Stack(trace[:], false)], []byte("["))
	return string(id)
}
