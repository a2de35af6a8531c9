// Package logs adds fixed fields and flood control to the user's logger.
package logs

import (
	"slices"
	"sync"
	"time"
)

// quiet is how long a repeated line is held back.
const quiet = 30 * time.Second

// maxLines bounds the lines that are remembered.
const maxLines = 64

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
	lines map[line]time.Time
}

type line struct{ msg, cause string }

// New returns a logger that writes to sink.
func New(sink Sink) *Logger {
	return &Logger{sink: sink, recent: &recent{lines: map[line]time.Time{}}}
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
	if l.recent.admit(line{msg: msg}) {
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
	if l.recent.admit(line{msg, withoutDigits(err.Error())}) {
		log = l.sink.Error
	}
	log("kqbatch: "+msg, slices.Concat(l.fields, args, []any{"error", err})...)
}

func (r *recent) admit(l line) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	for old, at := range r.lines {
		if now.Sub(at) >= quiet {
			delete(r.lines, old)
		}
	}
	if _, seen := r.lines[l]; seen || len(r.lines) >= maxLines {
		return false
	}
	r.lines[l] = now
	return true
}

// withoutDigits makes errors that differ only in a port or an offset compare equal.
func withoutDigits(s string) string {
	return string(slices.DeleteFunc([]byte(s), func(c byte) bool { return '0' <= c && c <= '9' }))
}
