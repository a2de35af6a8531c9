// Package flow is what the workers of one consumer share of their decisions: how many
// calls the sink gets, and how many messages may be given up on. Like the core it has no
// clock and no goroutine. Its one lock is never held while anything else is called,
// except a client's wake function.
package flow

import (
	"sync"
	"time"
)

// failureRun is how many calls must fail in a row to say something of the sink, and not
// of their messages.
const failureRun = 3

// Config is validated.
type Config struct {
	Ceiling  int // Workers × Processors
	Adaptive bool
	// If Per is set, at most GiveUps messages are given up on within any such time.
	GiveUps int
	Per     time.Duration
}

// A Limiter admits the calls of a consumer.
type Limiter struct {
	mu      sync.Mutex
	cfg     Config
	clients []*Client
	turns   uint64

	running, hung int
	alone         bool // a call has the consumer to itself

	halted    bool
	holdUntil time.Time
	holdCause error         // of the latest hold
	held      time.Duration // in all, up to holdUntil
	// ramp caps the calls after a setback. Each call that the sink then takes raises it by
	// two, so it triples in the time of a call.
	ramp     int
	era      uint64 // counts the setbacks; a call from before the last causes no other
	failures int    // in a row
	takenAt  time.Time

	tuner       *tuner      // nil unless Adaptive
	throttleCap throttleCap // the same
	quota       quota
	poisons     int
}

// New returns a limiter that admits calls.
func New(cfg Config) *Limiter {
	l := &Limiter{cfg: cfg, ramp: cfg.Ceiling}
	if cfg.Adaptive {
		l.tuner = newTuner(cfg.Ceiling)
	}
	return l
}

func (l *Limiter) limit() int {
	if l.tuner == nil {
		return l.ramp
	}
	return l.throttleCap.cap(min(l.ramp, l.tuner.calls()))
}

// room returns how many calls like r could start.
func (l *Limiter) room(r Request) int {
	switch {
	case l.alone:
		return 0
	case r.Alone && (l.running == 0 || r.BesideHung && l.running == l.hung):
		return 1
	case r.Alone:
		return 0
	case r.Hanging:
		return l.limit() - l.running
	}
	return l.limit() - l.running + l.hung
}

// Hold lets no call start for d. It is for a caller that knows sooner than its worker can report.
func (l *Limiter) Hold(now time.Time, d time.Duration, cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.hold(now, d)
	l.holdCause = cause
}

// Halt lets no call start ever again.
func (l *Limiter) Halt() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.halted = true
}

// Holding reports whether no call may start. It reads the clock only if there has been a hold.
func (l *Limiter) Holding(now func() time.Time) bool {
	l.mu.Lock()
	halted := l.halted
	until := l.holdUntil
	l.mu.Unlock()
	return halted || !until.IsZero() && now().Before(until)
}

func (l *Limiter) hold(now time.Time, d time.Duration) {
	if until := now.Add(d); until.After(l.holdUntil) {
		l.held = l.held + min(d, until.Sub(l.holdUntil))
		l.holdUntil = until
	}
}

// setBack lowers the limit once for all the calls that were running, and not again for
// the probes of an outage.
func (l *Limiter) setBack(p Permit, ramp int) {
	if p.era == l.era {
		l.era++
		if l.tuner != nil && l.ramp > 1 {
			l.tuner.retreat(l.running + 1)
		}
	}
	l.ramp = ramp
}

// A State is the limiter at one moment.
type State struct {
	Limit     int           // on calls at once
	HoldUntil time.Time     // zero unless calls are held
	HoldCause error         // of that hold
	Held      time.Duration // so far
	Halted    bool
	Hung      int // calls
	Poisons   int
}

// State changes nothing.
func (l *Limiter) State(now time.Time) State {
	l.mu.Lock()
	defer l.mu.Unlock()
	s := State{Limit: l.limit(), Held: l.held, Halted: l.halted, Hung: l.hung, Poisons: l.poisons}
	if now.Before(l.holdUntil) {
		s.HoldUntil = l.holdUntil
		s.HoldCause = l.holdCause
		s.Held -= l.holdUntil.Sub(now)
	}
	return s
}
