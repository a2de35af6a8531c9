package flow

import (
	"math/rand/v2"
	"slices"
	"sort"
	"time"
)

// A world is consumers with backlogs and their sink, on a clock of its own.
type world struct {
	now    time.Time
	dice   *rand.Rand
	events []timed
	users  []*user

	places  int // calls that the sink serves at once; it queues the rest
	busy    int
	queue   []func()
	service func(messages int) time.Duration
	size    func() int
	// refuse may answer a call without serving it, after some time.
	refuse func(r Request) (Outcome, bool)
	// degraded says whether the next call is for a partition that is in trouble.
	degraded func() bool
}

type timed struct {
	at time.Time
	do func()
}

// A user is one consumer, and what it has seen since the last measurement began.
type user struct {
	*Client
	taken, refused, most int
	latency              time.Duration
	alarm                time.Time
}

func newWorld(seed uint64, places int, call time.Duration) *world {
	w := &world{now: time.Unix(1e9, int64(seed)*7654321), dice: rand.New(rand.NewPCG(seed, 1)), places: places}
	w.service = func(int) time.Duration { return call + time.Duration(w.dice.Int64N(int64(call)/50)) }
	w.size = func() int { return 200 }
	w.refuse = func(Request) (Outcome, bool) { return Outcome{}, false }
	w.degraded = func() bool { return false }
	return w
}

func (w *world) after(d time.Duration, do func()) {
	at := w.now.Add(d)
	w.events = slices.Insert(w.events, sort.Search(len(w.events), func(i int) bool { return w.events[i].at.After(at) }), timed{at, do})
}

func (w *world) join(g *Limiter) *user {
	u := &user{}
	u.Client = g.Client(func() { w.after(0, func() { w.fill(u) }) })
	w.users = append(w.users, u)
	w.fill(u)
	return u
}

func (w *world) adaptive() *user { return w.join(New(Config{Ceiling: 256, Adaptive: true})) }

func (w *world) fill(u *user) {
	for {
		permit, ok := u.Acquire(w.now, Request{Degraded: w.degraded()})
		if !ok {
			break
		}
		u.most = max(u.most, u.running)
		w.call(u, permit)
	}
	if until := u.State(w.now).HoldUntil; until.After(u.alarm) {
		u.alarm = until
		w.after(until.Sub(w.now), func() { w.fill(u) })
	}
}

func (w *world) call(u *user, permit Permit) {
	began, messages := w.now, w.size()
	if o, refused := w.refuse(permit.Request); refused {
		o.Messages = messages
		w.after(o.Took, func() { u.refused++; u.Apply(w.now, []Report{{Returned, permit, o}}); w.fill(u) })
		return
	}
	w.queue = append(w.queue, func() {
		w.after(w.service(messages), func() {
			w.busy, u.taken, u.latency = w.busy-1, u.taken+1, u.latency+w.now.Sub(began)
			w.serve()
			u.Apply(w.now, []Report{{Returned, permit, Outcome{Answer: Taken, Messages: messages, Took: w.now.Sub(began)}}})
			w.fill(u)
		})
	})
	w.serve()
}

func (w *world) serve() {
	for ; w.busy < w.places && len(w.queue) > 0; w.queue = w.queue[1:] {
		w.busy++
		w.queue[0]()
	}
}

// run returns the calls taken each second, and their mean latency.
func (w *world) run(d time.Duration) (rate float64, latency time.Duration) {
	for _, u := range w.users {
		u.taken, u.refused, u.most, u.latency = 0, 0, 0, 0
	}
	end := w.now.Add(d)
	for len(w.events) > 0 && !w.events[0].at.After(end) {
		e := w.events[0]
		w.events, w.now = w.events[1:], e.at
		e.do()
	}
	w.now = end
	taken := 0
	for _, u := range w.users {
		taken, latency = taken+u.taken, latency+u.latency
	}
	return float64(taken) / d.Seconds(), latency / time.Duration(max(taken, 1))
}
