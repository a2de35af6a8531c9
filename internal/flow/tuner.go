package flow

import (
	"math"
	"math/bits"
	"time"
)

// The tuner finds the number of calls at which the sink is full and not yet queueing.
//
// By Little's law, n calls with latency L, at a sink that takes base when it is not
// queueing, have n × base ÷ L places in it. So after each round the limit is that many,
// and a few more. The few grow only as the square root, so that consumers which share a
// sink drift to equal shares. While no queue is seen, they double with each round.
//
// A sink that has become slower looks like one that is queueing. A descent tells them apart:
// the limit is halved until the latency no longer falls with it, and that latency is the new
// base. One is made before any large cut, and every few dozen rounds while there is a queue.
// Those fall on round times of the clock, so that replicas empty the sink's queue together.
// Otherwise each would take the queue of the others for the base.
type tuner struct {
	ceiling, limit float64
	base           float64 // seconds
	calm           int     // rounds in a row that were at the limit and saw no queue
	summit         float64 // the most calls since the last descent
	doubts         int     // descents that must yet agree with the base before it is trusted
	size           float64 // the most messages in a call of late

	round round
	last  reading
	from  reading   // where the present descent began; zero if there is none
	dueAt time.Time // of the next descent, if one is planned
}

const (
	firstLimit = 4
	// tolerance is the latency, as a multiple of the base, that does not yet count as a queue.
	tolerance = 1.1
	// Until so many descents agree with a new base, they go deep: it may include the queue of other replicas.
	confirmations = 2
	// largeCut is the share of the summit below which only a descent takes the limit.
	largeCut = 0.7
	// stillFalling is the share of the latency below which a halving shows more queue.
	stillFalling = 0.9
	// The time of callsBetweenDescents calls is rounded up to a power of two of milliseconds.
	callsBetweenDescents = 32
	leastPeriod          = 4096 * time.Millisecond
	// After a setback the limit is retreatTo of what it was, and the next waryRounds do not double their step.
	retreatTo  = 0.8
	waryRounds = 4
	eager      = 16 // a value of calm at which each step doubles the limit
)

func newTuner(ceiling int) *tuner {
	t := &tuner{ceiling: float64(ceiling), base: math.Inf(1), calm: eager, doubts: confirmations}
	t.set(firstLimit)
	return t
}

func (t *tuner) calls() int { return int(t.limit) }

// silence is how long a sink that is at work may go without taking a call.
func (t *tuner) silence() time.Duration {
	return max(time.Second, time.Duration(4*t.last.latency*float64(time.Second)))
}

func (t *tuner) set(limit float64) {
	t.limit = min(max(limit, 1), t.ceiling)
	t.round.next(t.calls(), t.last.spread)
}

// enrol notes the start of a call, and returns the round whose sample it is in, or 0.
func (t *tuner) enrol(now time.Time, running int) uint64 {
	r := &t.round
	if r.enrolled == r.want {
		return 0
	}
	r.enrolled++
	r.lastIn = now
	r.peak = max(r.peak, running)
	return r.number
}

// observe notes the end of a call. Only one that was taken whole, and is not small, has a
// latency that compares with the others.
func (t *tuner) observe(now time.Time, round uint64, o Outcome) {
	size := float64(o.Messages)
	if o.Answer == Taken {
		if size > 2*t.size { // the sample so far is of small calls
			t.set(t.limit)
		}
		t.size = max(size, t.size*(1-1.0/64))
	}
	switch r := &t.round; {
	case round != r.number:
	case o.Answer == Nothing || o.Answer == Throttled || o.Answer == Failed || size < t.size/2:
		r.enrolled--
		r.want = max(r.want-1, minSample)
	default:
		r.seconds = append(r.seconds, max(o.Took, time.Microsecond).Seconds())
	}
	r, ok := t.round.read(now)
	switch {
	case !t.dueAt.IsZero() && !now.Before(t.dueAt):
		t.dueAt = time.Time{}
		t.descend(t.last)
	case ok && t.from.calls > 0:
		t.goDown(r)
	case ok:
		t.adjust(now, r)
	}
}

// places returns how many of r's calls were not queueing.
func (t *tuner) places(r reading) float64 { return r.calls * min(1, tolerance*t.base/r.latency) }

func step(calls float64) float64 { return math.Sqrt(calls) / 2 }

func (t *tuner) adjust(now time.Time, r reading) {
	if r.high(2) < t.base {
		t.base = r.high(1)
	}
	t.last = r
	t.summit = max(t.summit, r.calls)
	places := t.places(r)
	full := int(r.calls) >= t.calls()
	if full { // the fraction carries over, or a small limit could never grow
		places *= t.limit / r.calls
	}
	switch limit := places + step(r.calls); {
	case r.latency <= tolerance*t.base && full:
		t.calm = min(t.calm+1, eager)
		t.set(places + min(math.Ldexp(step(r.calls), max(t.calm-1, 0)), r.calls))
	case r.latency <= tolerance*t.base:
		t.set(t.limit)
	case limit < largeCut*t.summit:
		t.descend(r)
	default:
		t.calm = min(t.calm, 0)
		if t.dueAt.IsZero() {
			period := max(leastPeriod, time.Millisecond<<bits.Len64(uint64(callsBetweenDescents*1000*t.base)))
			t.dueAt = now.Truncate(period).Add(period)
		}
		t.set(limit)
	}
}

// descend goes straight to the places that the present base would leave, if those are fewer.
func (t *tuner) descend(from reading) {
	t.from = from
	t.last = from
	share := 0.5
	if t.doubts > 0 {
		share = 0.25
	}
	t.set(min(share*from.calls, t.places(from)))
}

// goDown ends a descent when the latency agrees with the base, or has stopped falling. The
// reading that began it may be partly from before a change, so it cannot show that.
func (t *tuner) goDown(r reading) {
	agrees := r.latency < tolerance*t.base && r.high(2)*tolerance > t.base
	falling := t.last == t.from || r.high(1) < stillFalling*t.last.latency
	t.last = r
	if !agrees && falling && r.calls > 1 {
		t.set(r.calls / 2)
		return
	}
	if !agrees || r.high(1) < t.base {
		t.base = r.high(1)
	}
	places := t.places(t.from)
	t.doubts--
	if !agrees {
		t.doubts = confirmations
	}
	t.from = reading{}
	t.summit = 0
	t.calm = min(t.calm, 0)
	t.set(places + step(places))
}

// retreat answers a sink that fails, with running calls at the time.
func (t *tuner) retreat(running int) {
	limit := min(t.limit, float64(max(running, t.round.peak, int(t.last.calls))))
	t.from = reading{}
	t.dueAt = time.Time{}
	t.summit = 0
	t.calm = -waryRounds
	t.set(retreatTo * limit)
}
