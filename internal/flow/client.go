package flow

import "time"

// A Client is one worker's place at the limiter.
type Client struct {
	*Limiter
	wake    func()
	calls   int
	turn    uint64 // if it is waiting, its place in the line
	request Request
}

// Client adds a worker. wake tells it to ask again, and must not block.
func (l *Limiter) Client(wake func()) *Client {
	l.mu.Lock()
	defer l.mu.Unlock()
	c := &Client{Limiter: l, wake: wake}
	l.clients = append(l.clients, c)
	return c
}

// Acquire admits a call. Otherwise the worker waits, until it is woken or a hold ends, and keeps
// its place in the line until it reports Withdrawn. The worker with the fewest calls goes first.
func (c *Client) Acquire(now time.Time, r Request) (Permit, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.request = r
	if c.turn == 0 {
		c.turns++
		c.turn = c.turns
	}
	if c.halted || now.Before(c.holdUntil) {
		return Permit{}, false
	}
	room := c.room(r)
	for _, other := range c.clients {
		switch {
		case other == c || other.turn == 0:
		case other.request.Alone != r.Alone:
			if c.yieldsTo(other) {
				room = 0
			}
		case c.room(other.request) > 0 && other.before(c):
			room--
		}
	}
	if room <= 0 {
		return Permit{}, false
	}
	c.turn = 0
	c.calls++
	c.running++
	c.alone = r.Alone
	permit := Permit{Request: r, valid: true, era: c.era, beside: c.running}
	if c.tuner != nil {
		permit.round = c.tuner.enrol(now, c.running-c.hung)
	}
	c.wakeOthers() // they may have stood back for this one
	return permit, true
}

// yieldsTo decides between a call that must run alone and one that need not. The one that asked
// first goes first. Otherwise the first kind would never find the consumer idle, or never leave it.
func (c *Client) yieldsTo(other *Client) bool {
	return other.turn < c.turn && (other.request.Alone || c.room(other.request) > 0)
}

func (c *Client) before(other *Client) bool {
	return c.calls < other.calls || c.calls == other.calls && c.turn < other.turn
}

func (c *Client) wakeOthers() {
	for _, other := range c.clients {
		if other != c && other.turn != 0 {
			other.wake()
		}
	}
}

// Apply takes a worker's reports, in order.
func (c *Client) Apply(now time.Time, reports []Report) {
	if len(reports) == 0 {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, r := range reports {
		switch r.Event {
		case Returned:
			c.release(now, r.Permit, r.Outcome)
		case Hung:
			c.hung++
		case Shared:
			c.alone = false
		case Withdrawn:
			c.turn = 0
		case FoundPoison:
			c.poisons++
		}
	}
	c.wakeOthers()
}

func (c *Client) release(now time.Time, p Permit, o Outcome) {
	c.calls--
	c.running--
	if p.hung {
		c.hung--
	}
	if c.tuner != nil {
		c.tuner.observe(now, p.round, o)
	}
	switch o.Answer {
	case Taken, PartlyTaken:
		c.failures = 0
		c.takenAt = now
		if p.era == c.era {
			c.ramp = min(c.ramp+2, c.cfg.Ceiling)
		}
		c.throttleCap.taken(now, o.Took)
	case Throttled:
		c.hold(now, o.Hold)
		if p.era == c.era {
			c.era++
			c.throttleCap.throttled(now, o.Hold, min(p.beside, c.limit()))
		}
		c.ramp = 1
	case Failed:
		if c.tuner == nil || p.Degraded && now.Sub(c.takenAt) < c.tuner.silence() {
			break
		}
		c.failures++
		if c.failures >= failureRun {
			c.setBack(p, max(1, min(c.ramp, c.running)))
		}
	case Nothing:
	}
}
