package worker

import (
	"bytes"
	"runtime"

	"github.com/kqbatch/kqbatch/internal/source"
)

// User code may call the consumer's methods. Stop and Seek wait for the worker, and the worker waits
// for that user code, so they must know where they are called from. A context cannot say: hooks have
// none, and a processor may well pass context.Background(). So the worker notes the goroutines.

// A Caller is the user code from which a method of the consumer is called. A stop waits for all
// such code, and a seek for all but OnAssigned.
type Caller struct {
	InOnAssigned bool
	Assigned     []source.Position // that the hook was given
}

// Caller returns nil unless the present goroutine is running user code for this worker.
func (w *Worker) Caller() *Caller {
	stored, _ := w.callers.Load(goroutineID())
	caller, _ := stored.(*Caller)
	return caller
}

// enterUserCode marks the present goroutine until leave is called.
func (w *Worker) enterUserCode(as Caller) (leave func()) {
	id := goroutineID()
	w.callers.Store(id, &as)
	return func() { w.callers.Delete(id) }
}

// goroutineID returns the start of a stack trace, which is "goroutine 17 ".
func goroutineID() string {
	var trace [32]byte
	id, _, _ := bytes.Cut(trace[:runtime.Stack(trace[:], false)], []byte("["))
	return string(id)
}
