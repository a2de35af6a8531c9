// Package flow is what the workers of one consumer share of their decisions: how many
// calls the sink gets, and how many messages may be given up on. Like the core it has no
// clock and no goroutine. Its one lock is never held while anything else is called,
// except a seat's wake function.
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

// New returns an open gate.
func New(cfg Config) *Limiter {
	g := &Limiter{cfg: cfg, ramp: cfg.Ceiling}
	if cfg.Adaptive {
		g.tuner = newTuner(cfg.Ceiling)
	}
	return g
}

// A Client is one worker's place at the gate.
type Client struct {
	*Limiter
	wake    func()
	calls   int
	turn    uint64 // if it is waiting, its place in the line
	request Request
}

// Client adds a worker. wake tells it to ask again, and must not block.
func (g *Limiter) Client(wake func()) *Client {
	g.mu.Lock()
	defer g.mu.Unlock()
	s := &Client{Limiter: g, wake: wake}
	g.clients = append(g.clients, s)
	return s
}

// A Request describes a call that a worker would start.
type Request struct {
	// Troubled says that its partition has calls that fail or hang, so its own failure says little.
	Troubled bool
	// Hanging says that some do hang. Only the other partitions get the places of such calls.
	Hanging bool
	// Alone asks that no other call runs, from now until Share.
	Alone bool
}

// A Permit is held by a call that has been admitted. The zero value is none.
type Permit struct {
	Request
	valid, hung bool
	era, round  uint64
	beside      int // the calls that were running when it started, itself among them
}

// An Answer is what a call says about the sink.
type Answer int

// The answers.
const (
	Nothing     Answer = iota // it was not made, or was cancelled
	Taken                     // every message was written
	PartlyTaken               // the sink is at work, but refused some messages
	Failed                    // as a whole, in a way that may pass
	Throttled                 // the sink asked for a pause
)

// An Outcome is how a call ended.
type Outcome struct {
	Answer   Answer
	Messages int
	Took     time.Duration
	Hold     time.Duration
}

func (g *Limiter) limit() int {
	if g.tuner == nil {
		return g.ramp
	}
	return g.throttleCap.cap(min(g.ramp, g.tuner.calls()))
}

// room returns how many calls like r could start.
func (g *Limiter) room(r Request) int {
	switch {
	case g.alone, r.Alone && g.running > 0:
		return 0
	case r.Alone:
		return 1
	case r.Hanging:
		return g.limit() - g.running
	}
	return g.limit() - g.running + g.hung
}

// Acquire admits a call. Otherwise the seat waits, until it is woken or a hold ends, and keeps
// its place in the line until Withdraw. The worker with the fewest calls goes first.
func (s *Client) Acquire(now time.Time, r Request) (Permit, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.request = r
	if s.turn == 0 {
		s.turns++
		s.turn = s.turns
	}
	if s.halted || now.Before(s.holdUntil) {
		return Permit{}, false
	}
	room := s.room(r)
	for _, other := range s.clients {
		switch {
		case other == s || other.turn == 0:
		case other.request.Alone != r.Alone:
			if s.yieldsTo(other) {
				room = 0
			}
		case s.room(other.request) > 0 && other.before(s):
			room--
		}
	}
	if room <= 0 {
		return Permit{}, false
	}
	s.turn = 0
	s.calls++
	s.running++
	s.alone = r.Alone
	permit := Permit{Request: r, valid: true, era: s.era, beside: s.running}
	if s.tuner != nil {
		permit.round = s.tuner.enrol(now, s.running-s.hung)
	}
	s.wakeOthers() // they may have stood back for this one
	return permit, true
}

// yieldsTo decides between a call that must run alone and one that need not. The one that asked
// first goes first. Otherwise the first kind would never find the consumer idle, or never leave it.
func (s *Client) yieldsTo(other *Client) bool {
	if other.turn > s.turn {
		return false
	}
	if other.request.Alone {
		return s.hung == 0
	}
	return s.room(other.request) > 0
}

func (s *Client) before(other *Client) bool {
	return s.calls < other.calls || s.calls == other.calls && s.turn < other.turn
}

func (s *Client) wakeOthers() {
	for _, other := range s.clients {
		if other != s && other.turn != 0 {
			other.wake()
		}
	}
}

// Withdraw says that the worker has no call to start.
func (s *Client) Withdraw() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.turn != 0 {
		s.turn = 0
		s.wakeOthers()
	}
}

// Hang says that a call is overdue or cancelled, and may not end soon.
func (s *Client) Hang(p *Permit) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p.valid && !p.hung {
		p.hung = true
		s.hung++
		s.wakeOthers()
	}
}

// Share ends what a Request with Alone began.
func (s *Client) Share() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.alone = false
	s.wakeOthers()
}

// Release gives a pass back.
func (s *Client) Release(now time.Time, p Permit, o Outcome) {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.wakeOthers()
	s.calls--
	s.running--
	if p.hung {
		s.hung--
	}
	if s.tuner != nil {
		s.tuner.observe(now, p.round, o)
	}
	switch o.Answer {
	case Taken, PartlyTaken:
		s.failures = 0
		s.takenAt = now
		if p.era == s.era {
			s.ramp = min(s.ramp+2, s.cfg.Ceiling)
		}
		s.throttleCap.taken(now, o.Took)
	case Throttled:
		s.hold(now, o.Hold)
		if p.era == s.era {
			s.era++
			s.throttleCap.throttled(now, o.Hold, min(p.beside, s.limit()))
		}
		s.ramp = 1
	case Failed:
		if s.tuner == nil || p.Troubled && now.Sub(s.takenAt) < s.tuner.silence() {
			break
		}
		s.failures++
		if s.failures >= failureRun {
			s.setBack(p, max(1, min(s.ramp, s.running)))
		}
	case Nothing:
	}
}

// Hold lets no call start for d. It is for a caller that knows sooner than Release.
func (g *Limiter) Hold(now time.Time, d time.Duration) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.hold(now, d)
}

// Halt lets no call start ever again.
func (g *Limiter) Halt() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.halted = true
}

// Holding reports whether no call may start. It reads the clock only if there has been a hold.
func (g *Limiter) Holding(now func() time.Time) bool {
	g.mu.Lock()
	halted := g.halted
	until := g.holdUntil
	g.mu.Unlock()
	return halted || !until.IsZero() && now().Before(until)
}

func (g *Limiter) hold(now time.Time, d time.Duration) {
	if until := now.Add(d); until.After(g.holdUntil) {
		g.held = g.held + min(d, until.Sub(g.holdUntil))
		g.holdUntil = until
	}
}

// setBack lowers the limit once for all the calls that were running, and not again for
// the probes of an outage.
func (g *Limiter) setBack(p Permit, ramp int) {
	if p.era == g.era {
		g.era++
		if g.tuner != nil && g.ramp > 1 {
			g.tuner.retreat(g.running + 1)
		}
	}
	g.ramp = ramp
}

// A State is the gate at one moment.
type State struct {
	Limit     int           // on calls at once
	HoldUntil time.Time     // zero unless calls are held
	Held      time.Duration // so far
	Halted    bool
	Hung      int // calls
	Poisons   int
}

// State changes nothing.
func (g *Limiter) State(now time.Time) State {
	g.mu.Lock()
	defer g.mu.Unlock()
	s := State{Limit: g.limit(), Held: g.held, Halted: g.halted, Hung: g.hung, Poisons: g.poisons}
	if now.Before(g.holdUntil) {
		s.HoldUntil = g.holdUntil
		s.Held -= g.holdUntil.Sub(now)
	}
	return s
}
