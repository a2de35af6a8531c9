package proc

import (
	"bytes"
	"encoding/json"
	"io"
	"log"
	"os"
	"sync"
	"sync/atomic"

	"github.com/kqbatch/kqbatch/test/check"
)

// The ledger is one file to which every process appends lines of JSON, so it
// orders their work. Each write begins with a newline: if SIGKILL tears one, the
// reader drops that line alone, and the work counts as not done.
type line struct {
	Kind     string
	Consumer string
	Call     int64       `json:",omitempty"`
	CutShort bool        `json:",omitempty"`
	Refs     [][2]int64  `json:",omitempty"` // partition and offset
	Sums     []uint32    `json:",omitempty"`
	Batch    check.Batch `json:",omitzero"`
}

const (
	began      = "began"
	ended      = "ended"
	settled    = "settled"
	saw        = "saw"
	convicted  = "convicted"
	identified = "identified"
	inserted   = "inserted"
)

// A writer implements sink.Recorder.
type writer struct {
	file     *os.File
	consumer string
	calls    atomic.Int64
}

func (w *writer) write(l line, refs []check.Ref) {
	l.Consumer = w.consumer
	for _, ref := range refs {
		l.Refs = append(l.Refs, [2]int64{int64(ref.ID), ref.Offset})
	}
	data, _ := json.Marshal(l) // it has only strings and numbers
	if _, err := w.file.Write(append(append([]byte{'\n'}, data...), '\n')); err != nil {
		log.Fatal(err)
	}
}

func (w *writer) Began(refs []check.Ref) func(bool) {
	call := w.calls.Add(1)
	w.write(line{Kind: began, Call: call}, refs)
	return func(cutShort bool) { w.write(line{Kind: ended, Call: call, CutShort: cutShort}, nil) }
}

func (w *writer) Settled(refs []check.Ref, cutShort bool) {
	w.write(line{Kind: settled, CutShort: cutShort}, refs)
	w.sync()
}

func (w *writer) Identified(b check.Batch, refs []check.Ref) {
	w.write(line{Kind: identified, Batch: b}, refs)
}

// Inserted leaves it to the reader to ignore an id that the ledger has further up.
func (w *writer) Inserted(id string, refs []check.Ref, cutShort bool) {
	w.write(line{Kind: inserted, Batch: check.Batch{ID: id}, CutShort: cutShort}, refs)
	w.sync()
}

func (w *writer) sync() {
	if err := w.file.Sync(); err != nil {
		log.Fatal(err)
	}
}

func (w *writer) Saw(refs []check.Ref, sums []uint32) { w.write(line{Kind: saw, Sums: sums}, refs) }

func (w *writer) Convicted(ref check.Ref) { w.write(line{Kind: convicted}, []check.Ref{ref}) }

type callID struct {
	consumer string
	call     int64
}

// A reader copies the ledger into a history.
type reader struct {
	topic   string
	history *check.History

	mu     sync.Mutex
	file   *os.File
	unread []byte
	calls  map[callID]*check.Call
}

// catchUp reads to the end of the ledger.
func (r *reader) catchUp() {
	r.mu.Lock()
	defer r.mu.Unlock()
	data, err := io.ReadAll(r.file)
	if err != nil {
		panic(err)
	}
	r.unread = append(r.unread, data...)
	end := bytes.LastIndexByte(r.unread, '\n') + 1
	for text := range bytes.Lines(r.unread[:end]) {
		var l line
		if len(text) > 1 && json.Unmarshal(text, &l) == nil {
			r.apply(l)
		}
	}
	r.unread = r.unread[end:]
}

func (r *reader) apply(l line) {
	refs := make([]check.Ref, len(l.Refs))
	for i, ref := range l.Refs {
		refs[i] = check.Ref{Partition: check.Partition{Topic: r.topic, ID: int32(ref[0])}, Offset: ref[1]}
	}
	switch id := (callID{l.Consumer, l.Call}); l.Kind {
	case began:
		r.calls[id] = r.history.Began(l.Consumer, refs)
	case ended:
		r.history.Ended(r.calls[id], l.CutShort)
		delete(r.calls, id)
	case saw:
		r.history.Saw(refs, l.Sums)
	case convicted:
		r.history.Convicted(refs[0])
	case identified:
		r.history.Identified(l.Batch, refs)
	case inserted:
		r.history.Inserted(l.Batch.ID, refs, l.CutShort)
	case settled:
		r.history.Settled(refs, l.CutShort)
	}
}
