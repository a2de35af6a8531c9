package flow

import (
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	ms        = time.Millisecond
	unlimited = 1 << 20
)

func eachSeed(t *testing.T, test func(t *testing.T, seed uint64)) {
	for seed := range uint64(4) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { test(t, seed) })
	}
}

// staysAtCapacity allows 5 s, and then measures a sink whose calls take call on average.
func (w *world) staysAtCapacity(t *testing.T, call time.Duration) {
	t.Helper()
	w.staysWithin(t, call, 0.9, 1.5)
}

func (w *world) staysWithin(t *testing.T, call time.Duration, least, most float64) {
	t.Helper()
	w.run(5 * time.Second)
	rate, latency := w.run(10 * time.Second)
	share, slowdown := rate*call.Seconds()/float64(w.places), float64(latency)/float64(call)
	t.Logf("%d places: %.3f of the capacity at %.2f times the latency", w.places, share, slowdown)
	assert.Greater(t, share, least, "of the capacity of %d places", w.places)
	assert.Less(t, slowdown, most, "times the latency, with %d places", w.places)
}

func TestTheLimitFollowsTheCapacity(t *testing.T) {
	for _, call := range []time.Duration{20 * ms, 100 * ms} {
		eachSeed(t, func(t *testing.T, seed uint64) {
			w := newWorld(seed, 32, call)
			w.adaptive()
			for _, w.places = range []int{32, 8, 64, 16} {
				w.staysAtCapacity(t, call)
			}
		})
	}
}

func TestAnErraticSinkIsKeptFull(t *testing.T) {
	eachSeed(t, func(t *testing.T, seed uint64) {
		w := newWorld(seed, 32, 20*ms)
		w.service = func(int) time.Duration { return time.Duration(20e6 * math.Exp(w.dice.NormFloat64()/2-0.125)) }
		w.adaptive()
		for _, w.places = range []int{32, 8, 64} {
			w.staysWithin(t, 20*ms, 0.85, 1.5)
		}
	})
}

func TestASinkWithNoLimitGetsTheCeiling(t *testing.T) {
	for name, spoil := range map[string]func(*world){
		"plain": func(*world) {},
		"stragglers": func(w *world) {
			w.service = func(int) time.Duration { return []time.Duration{20 * ms, 500 * ms}[w.dice.IntN(100)/99] }
		},
		"small batches": func(w *world) {
			w.size = func() int { return []int{200, 1, 5}[w.dice.IntN(3)] }
			w.service = func(messages int) time.Duration { return 4*ms + time.Duration(messages)*ms/5 }
		},
		"bad messages": func(w *world) {
			w.refuse = func(Request) (Outcome, bool) {
				return Outcome{Answer: []Answer{PartlyTaken, Failed}[w.dice.IntN(2)], Took: ms}, w.dice.IntN(25) == 0
			}
		},
		"one failing partition": func(w *world) {
			left := 0
			w.degraded = func() bool {
				left--
				if w.dice.IntN(100) == 0 {
					left = 8
				}
				return left > 0
			}
			w.refuse = func(r Request) (Outcome, bool) { return Outcome{Answer: Failed, Took: ms / 10}, r.Degraded }
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachSeed(t, func(t *testing.T, seed uint64) {
				var rates [2]float64
				for i := range rates {
					w := newWorld(seed, unlimited, 20*ms)
					spoil(w)
					w.join(New(Config{Ceiling: 256, Adaptive: i == 0}))
					w.run(2 * time.Second)
					rates[i], _ = w.run(3 * time.Second)
				}
				assert.Greater(t, rates[0]/rates[1], 0.95)
			})
		})
	}
}

func TestALastingChangeOfSpeedIsNoQueue(t *testing.T) {
	eachSeed(t, func(t *testing.T, seed uint64) {
		w := newWorld(seed, 32, 20*ms)
		w.adaptive()
		for _, call := range []time.Duration{20 * ms, 80 * ms, 100 * ms, 10 * ms, 13 * ms} {
			w.service = newWorld(seed, 0, call).service
			w.staysAtCapacity(t, call)
		}
	})
}

func TestReplicasShareASink(t *testing.T) {
	for _, group := range []struct {
		replicas, places int
		slowdown, share  float64
	}{{3, 32, 1.5, 0.5}, {12, 96, 2.5, 0.1}} { // one of many cannot empty the queue to see the base
		replicas, places := group.replicas, group.places
		eachSeed(t, func(t *testing.T, seed uint64) {
			w := newWorld(seed, places, 20*ms)
			for range replicas {
				w.adaptive()
				w.run(1300 * ms)
			}
			for range 3 { // and the queue does not creep up
				w.staysWithin(t, 20*ms, 0.9, group.slowdown)
				for _, u := range w.users {
					assert.Greater(t, float64(u.taken*replicas)/float64(places*500), group.share, "of an equal share")
				}
			}
		})
	}
}

func TestTheWorkersOfAConsumerShareItsLimit(t *testing.T) {
	w, g := newWorld(1, 2, 20*ms), New(Config{Ceiling: 256, Adaptive: true})
	for range 5 {
		w.join(g)
	}
	w.run(5 * time.Second)
	for _, u := range w.users {
		assert.InDelta(t, 100, u.taken, 25)
	}
}

func TestAnOutageGetsOneProbeAndItsEndFullSpeed(t *testing.T) {
	w, down := newWorld(1, 32, 20*ms), false
	w.degraded = func() bool { return down }
	w.refuse = func(Request) (Outcome, bool) { return Outcome{Answer: Failed, Took: 5 * ms}, down }
	u := w.adaptive()
	w.run(5 * time.Second)
	down = true
	w.run(1500 * ms)
	w.run(10 * time.Second)
	assert.Equal(t, 1, u.most)
	down = false
	w.run(500 * ms)
	rate, _ := w.run(time.Second)
	assert.Greater(t, rate, 0.9*32*50)
}

func TestASinkThatRefusesInsteadOfQueueing(t *testing.T) {
	w := newWorld(1, 32, 20*ms)
	w.refuse = func(Request) (Outcome, bool) { return Outcome{Answer: Failed, Took: ms}, w.busy == w.places }
	u := w.adaptive()
	w.run(2 * time.Second)
	rate, _ := w.run(10 * time.Second)
	assert.Greater(t, rate, 0.8*32*50)
	assert.Less(t, u.refused, u.taken/20)
}

func TestATokenBucketIsUsedAndSeldomEmptied(t *testing.T) {
	for refusal, least := range map[time.Duration]float64{ms: 0.85, 200 * ms: 0.8} { // a slow refusal begins its hold late
		eachSeed(t, func(t *testing.T, seed uint64) {
			w, rate, tokens, taken, refused := newWorld(seed, unlimited, 200*ms), 40.0, 40.0, 0, 0
			filled := w.now
			w.refuse = func(Request) (Outcome, bool) {
				tokens, filled = min(rate, tokens+rate*w.now.Sub(filled).Seconds()), w.now
				if tokens < 1 {
					return Outcome{Answer: Throttled, Took: refusal, Hold: time.Second}, true
				}
				tokens--
				return Outcome{}, false
			}
			u := w.adaptive()
			for _, rate = range []float64{40, 5, 40} {
				w.run(15 * time.Second)
				taken, refused = taken+u.taken, refused+u.refused
			}
			t.Logf("%.3f taken, %.3f refused", float64(taken)/(85*15), float64(refused)/float64(taken+refused))
			assert.Greater(t, float64(taken), least*85*15)
			assert.Less(t, refused, (taken+refused)/20)
		})
	}
}

func TestAQuietSpellAfterAHoldDoesNotSlowTheRecovery(t *testing.T) {
	w, quiet := newWorld(1, unlimited, 100*ms), false
	u := w.adaptive()
	w.run(500 * ms)
	w.refuse = func(Request) (Outcome, bool) {
		if quiet {
			return Outcome{Answer: Nothing, Took: time.Hour}, true
		}
		quiet = true
		return Outcome{Answer: Throttled, Took: ms, Hold: time.Second}, true
	}
	w.run(30 * time.Minute)
	w.refuse = func(Request) (Outcome, bool) { return Outcome{}, false }
	w.run(30*time.Minute + 15*time.Second)
	assert.Equal(t, 256, u.State(w.now).Limit)
}

func TestCallsComeBackGraduallyAfterAHold(t *testing.T) {
	w, throttling := newWorld(1, unlimited, 100*ms), true
	w.refuse = func(Request) (Outcome, bool) { return Outcome{Answer: Throttled, Hold: time.Second}, throttling }
	u := w.join(New(Config{Ceiling: 16}))
	throttling = false
	w.run(990 * ms)
	require.Zero(t, u.most)
	assert.Equal(t, 990*ms, u.State(w.now).Held)
	for _, want := range []int{1, 3, 9, 16, 16} {
		w.run(100 * ms)
		assert.Equal(t, want, u.most)
	}
	assert.Equal(t, time.Second, u.State(w.now).Held)
}

func TestTheQuotaHoldsInAnyStretchOfTime(t *testing.T) {
	g, start := New(Config{GiveUps: 3, Per: time.Minute}), time.Unix(1e9, 0)
	var granted []int
	for _, second := range []int{0, 0, 30, 31, 59, 60, 60, 60, 89, 90} {
		if g.GiveUp(start.Add(time.Duration(second)*time.Second), 1) == 1 {
			granted = append(granted, second)
		}
	}
	assert.Equal(t, []int{0, 0, 30, 60, 60, 90}, granted)
}

func TestCallsThatRunAloneTakeTurnsWithTheOthers(t *testing.T) {
	limiter, now := New(Config{Ceiling: 8}), time.Unix(0, 0)
	searching, other := limiter.Client(func() {}), limiter.Client(func() {})
	for range 3 {
		permit, ok := searching.Acquire(now, Request{Alone: true})
		require.True(t, ok)
		_, ok = other.Acquire(now, Request{})
		require.False(t, ok)
		searching.Apply(now, []Report{{Returned, permit, Outcome{}}})
		searching.Apply(now, []Report{{Event: Shared}})

		_, ok = searching.Acquire(now, Request{Alone: true})
		require.False(t, ok)
		permit, ok = other.Acquire(now, Request{})
		require.True(t, ok)
		_, ok = other.Acquire(now, Request{})
		require.False(t, ok)
		other.Apply(now, []Report{{Returned, permit, Outcome{}}})
	}
}
