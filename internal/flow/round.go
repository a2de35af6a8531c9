package flow

import (
	"math"
	"slices"
	"time"
)

const (
	minSample, maxSample = 8, 256
	// callsInTurn bounds the time of a round, in calls, so that one at a low limit is soon over.
	callsInTurn = 10
	// precision is the standard error, as a share of the latency, that a round aims for.
	precision = 0.06
	// A call that takes straggler times the median of its round is left out of it.
	straggler = 3
)

// A round measures the sink at one limit. Its sample is the first calls to start,
// because the first to end would be the fast ones.
type round struct {
	number         uint64
	lastIn         time.Time
	want, enrolled int
	peak           int       // calls at once
	seconds        []float64 // of the enrolled calls that have ended
	median         float64   // set once most have
}

// A reading is the result of a round.
type reading struct {
	calls   float64 // at once
	latency float64 // the mean, in seconds
	spread  float64 // the standard deviation, as a share of it
	noise   float64 // the standard error, likewise
}

// high is a latency that the true one is unlikely to be far above.
func (r reading) high(errors float64) float64 { return r.latency * (1 + errors*r.noise) }

// next begins a round that has one call for each place, and more if the sink is erratic.
func (r *round) next(limit int, spread float64) {
	erratic := min(spread*spread/(precision*precision), maxSample, float64(callsInTurn*limit))
	*r = round{number: r.number + 1, want: max(minSample, limit, int(erratic)), seconds: r.seconds[:0]}
}

// read returns the reading, once every call of the sample has ended or is a straggler.
func (r *round) read(now time.Time) (reading, bool) {
	if r.enrolled < r.want || 2*len(r.seconds) <= r.want {
		return reading{}, false
	}
	if r.median == 0 || len(r.seconds) == r.want {
		slices.Sort(r.seconds)
		r.median = r.seconds[r.want/2]
	}
	if len(r.seconds) < r.want && now.Sub(r.lastIn).Seconds() < straggler*r.median {
		return reading{}, false
	}
	var n, sum, squares float64
	for _, s := range r.seconds {
		if s <= straggler*r.median {
			n++
			sum += s
			squares += s * s
		}
	}
	mean := sum / n
	spread := math.Sqrt(max(squares/n-mean*mean, 0)) / mean
	return reading{float64(r.peak), mean, spread, spread / math.Sqrt(n)}, true
}
