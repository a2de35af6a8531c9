package flow

import "time"

// A quota is the messages that were given up on within the last Config.Per, oldest first.
type quota struct {
	spendings []spending
	spent     int
}

type spending struct {
	at       time.Time
	messages int
}

// GiveUp reports whether one more message may be given up on, and counts it if so.
func (g *Limiter) GiveUp(now time.Time) bool {
	if g.cfg.Per == 0 {
		return true
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	q := &g.quota
	for len(q.spendings) > 0 && now.Sub(q.spendings[0].at) >= g.cfg.Per {
		q.spent -= q.spendings[0].messages
		q.spendings = q.spendings[1:]
	}
	if q.spent >= g.cfg.GiveUps {
		return false
	}
	if n := len(q.spendings); n == 0 || now.After(q.spendings[n-1].at) {
		q.spendings = append(q.spendings, spending{at: now})
	}
	q.spendings[len(q.spendings)-1].messages++
	q.spent++
	return true
}

// FoundPoison says that a message that ended the process has been found.
func (g *Limiter) FoundPoison() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.poisons++
}
