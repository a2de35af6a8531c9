package flow

import (
	"math"
	"time"
)

// A throttleCap caps the calls of an adaptive consumer whose sink throttles.
//
// Such a sink usually has a rate, and a burst that a hold refills. So the calls that it took
// from the end of one hold to the end of the next show the rate. The cap is a little above
// that, and spends the burst slowly. It rises only when the sink has taken more than that rate
// and a burst explain.
type throttleCap struct {
	calls     float64 // the cap; 0 until the sink has throttled
	sustained float64 // calls at once, on average
	since     time.Time
	hold      time.Duration
	busy      time.Duration // of the calls that were taken since
}

const (
	aboveRate = 1.25
	// leastShare of the calls that were running is taken as sustained, whatever was measured:
	// the consumer may have been idle, or the sink may limit concurrency and not rate.
	leastShare = 0.4
	burstHolds = 1.5  // the burst that is allowed for, in holds
	rise       = 0.25 // of the cap, for each call that is taken
)

func (r *throttleCap) throttled(now time.Time, hold time.Duration, running int) {
	end := now.Add(hold)
	measured := r.busy.Seconds() / max(end.Sub(r.since), time.Millisecond).Seconds()
	sustained := min(max(measured, leastShare*float64(running)), float64(running))
	*r = throttleCap{calls: math.Ceil(aboveRate * sustained), sustained: sustained, since: end, hold: hold}
}

func (r *throttleCap) taken(now time.Time, took time.Duration) {
	if r.since.IsZero() {
		r.since = now.Add(-took)
	}
	// What an idle consumer has left unused is not saved up, beyond a burst.
	r.busy = max(r.busy+took, time.Duration(r.sustained*float64(now.Sub(r.since)-r.hold-took)))
	if r.calls > 0 && r.busy.Seconds() > r.sustained*(now.Sub(r.since).Seconds()+burstHolds*r.hold.Seconds()) {
		r.calls += rise
	}
}

func (r *throttleCap) cap(limit int) int {
	if r.calls == 0 {
		return limit
	}
	return int(min(r.calls, float64(limit)))
}
