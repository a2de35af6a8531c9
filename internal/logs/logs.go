// Package logs adds fixed fields and flood control to the user's logger.
package logs

import (
	"maps"
	"regexp"
	"slices"
	"sync"
	"time"
)

// quiet is how long a repeated line is held back.
const quiet = 30 * time.Second

// maxCauses bounds the causes that are remembered for one message. There are few messages, and
// each has its own room, so that a flood of one hides no other.
const maxCauses = 16

// A Sink is the user's logger.
type Sink interface {
	Debug(msg string, args ...any)
	Info(msg string, args ...any)
	Warn(msg string, args ...any)
	Error(msg string, args ...any)
}

// A Logger writes lines that begin with "kqbatch: ".
type Logger struct {
	sink   Sink
	fields []any
	recent *recent
}

type recent struct {
	once sync.Map // of the messages given to WarnOnce

	mu    sync.Mutex
	lines map[string]map[string]time.Time // when each message was logged with each cause
}

// New returns a logger that writes to sink.
func New(sink Sink) *Logger {
	return &Logger{sink: sink, recent: &recent{lines: map[string]map[string]time.Time{}}}
}

// With returns a logger that adds fields to each line and shares l's flood control.
func (l *Logger) With(fields ...any) *Logger {
	return &Logger{l.sink, slices.Concat(l.fields, fields), l.recent}
}

// Info logs a line.
func (l *Logger) Info(msg string, args ...any) {
	l.sink.Info("kqbatch: "+msg, slices.Concat(l.fields, args)...)
}

// Warn logs a line.
func (l *Logger) Warn(msg string, args ...any) {
	l.sink.Warn("kqbatch: "+msg, slices.Concat(l.fields, args)...)
}

// WarnOnce logs a line the first time that any logger of this family is given msg.
func (l *Logger) WarnOnce(msg string, args ...any) {
	if _, warned := l.recent.once.LoadOrStore(msg, true); !warned {
		l.Warn(msg, args...)
	}
}

// Seldom logs a warning at most once in 30 s.
func (l *Logger) Seldom(msg string, args ...any) {
	if l.recent.admit(msg, "") {
		l.Warn(msg, args...)
	}
}

// Error logs a line.
func (l *Logger) Error(msg string, args ...any) {
	l.sink.Error("kqbatch: "+msg, slices.Concat(l.fields, args)...)
}

// Retrying logs the failure of something that will be tried again: as an error
// the first time and every 30 s after, and at debug level in between.
func (l *Logger) Retrying(msg string, err error, args ...any) {
	log := l.sink.Debug
	if l.recent.admit(msg, kindOf(err)) {
		log = l.sink.Error
	}
	log("kqbatch: "+msg, slices.Concat(l.fields, args, []any{"error", err})...)
}

func (r *recent) admit(msg, cause string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	causes := r.lines[msg]
	if causes == nil {
		causes = map[string]time.Time{}
		r.lines[msg] = causes
	}
	maps.DeleteFunc(causes, func(_ string, at time.Time) bool { return time.Since(at) >= quiet })
	if _, seen := causes[cause]; seen || len(causes) >= maxCauses {
		return false
	}
	causes[cause] = time.Now()
	return true
}

// identifier matches a word with a digit in it: a port, an offset, a request id.
var identifier = regexp.MustCompile(`[\w-]*\d[\w-]*`)

// kindOf makes errors that differ only in their identifiers compare equal.
func kindOf(err error) string { return identifier.ReplaceAllString(err.Error(), "") }
