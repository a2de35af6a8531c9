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

// GiveUp returns how many of so many messages may be given up on now, and counts those.
func (l *Limiter) GiveUp(now time.Time, messages int) int {
	if l.cfg.Per == 0 {
		return messages
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	q := &l.quota
	for len(q.spendings) > 0 && now.Sub(q.spendings[0].at) >= l.cfg.Per {
		q.spent -= q.spendings[0].messages
		q.spendings = q.spendings[1:]
	}
	allowed := min(messages, l.cfg.GiveUps-q.spent)
	if allowed > 0 {
		q.spendings = append(q.spendings, spending{now, allowed})
		q.spent += allowed
	}
	return allowed
}
