package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segmentio/kafka-go"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"
	tokens "golang.org/x/time/rate"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
)

// The flow rows measure how well a consumer finds what its sink can take. Their batches are
// small, so that the sink, and not this machine, is the limit.
const (
	flowCeiling = 256
	flowChunk   = 20
	flowCall    = 20 * time.Millisecond
	flowSettle  = 5 * time.Second
	flowPhase   = 15 * time.Second
)

var (
	flowData   = dataset{Name: "flow", Partitions: 6, Messages: 3_000_000}
	capacities = []int{32, 8, 64}
)

// A setting is a fixed number of processors, or Adaptive if it is 0.
type setting int

const adaptive setting = 0

func (s setting) String() string {
	if s == adaptive {
		return "Adaptive"
	}
	return fmt.Sprint("fixed at ", int(s))
}

// A flowRun is one consumer with a backlog. Its times count from its first call.
type flowRun struct {
	*kqbatch.Consumer
	began            chan struct{}
	epoch            time.Time
	refused, givenUp atomic.Int64

	mu    sync.Mutex
	calls []call // that succeeded
}

func startFlow(ctx context.Context, brokers []string, s setting, write func(context.Context, []kafka.Message) error) (*flowRun, error) {
	cfg := kqbatch.Config{Topic: flowData.topic(), Group: rig.Name(), Offset: "first", OrderedCommit: true, Workers: 1, Processors: int(s), ChunkSize: flowChunk, MaxRetry: 3}
	if s == adaptive {
		cfg.Adaptive, cfg.Processors = true, flowCeiling
	}
	r := &flowRun{began: make(chan struct{})}
	begin := sync.OnceFunc(func() { r.epoch = time.Now(); close(r.began) })
	r.Consumer = kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: brokers}), cfg, kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
		begin()
		start := time.Since(r.epoch)
		if err := write(ctx, msgs); err != nil {
			r.refused.Add(1)
			return err
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		r.calls = append(r.calls, call{start.Seconds(), time.Since(r.epoch).Seconds(), 1})
		return nil
	}), kqbatch.WithLogger(slog.New(slog.DiscardHandler)), kqbatch.WithErrorHandler(func(context.Context, kafka.Message, error) { r.givenUp.Add(1) }))
	if err := r.Start(ctx); err != nil {
		return nil, err
	}
	select {
	case <-r.began:
		return r, nil
	case <-time.After(time.Minute):
		r.end()
		return nil, errors.New("the consumer delivered nothing")
	}
}

func (r *flowRun) until(d time.Duration) { time.Sleep(time.Until(r.epoch.Add(d))) }

// end waits a little for the running calls, and starts no others.
func (r *flowRun) end() {
	r.Pause()
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	_ = r.Stop(ctx) // what it leaves is after the measured stretch
}

// between returns the calls each second, and their mean time in seconds.
func (r *flowRun) between(from, to time.Duration) (perSecond, latency float64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return steady(r.calls, from.Seconds(), to.Seconds())
}

// A queueingSink serves some calls at once, and the rest in turn.
type queueingSink struct {
	turnstile    *semaphore.Weighted
	places       int
	served, busy atomic.Int64
}

func newQueueingSink(places int) *queueingSink {
	s := &queueingSink{turnstile: semaphore.NewWeighted(flowCeiling), places: flowCeiling}
	s.resize(places)
	return s
}

func (s *queueingSink) resize(places int) {
	if places > s.places {
		s.turnstile.Release(int64(places - s.places))
	} else {
		_ = s.turnstile.Acquire(context.Background(), int64(s.places-places)) // which never ends
	}
	s.places = places
}

func (s *queueingSink) write(ctx context.Context, _ []kafka.Message) error {
	if err := s.turnstile.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.turnstile.Release(1)
	began := time.Now()
	time.Sleep(flowCall)
	s.served.Add(1)
	s.busy.Add(int64(time.Since(began)))
	return nil
}

// unloaded returns the measured time of a call that does not queue, in seconds.
func (s *queueingSink) unloaded() float64 {
	return time.Duration(s.busy.Load() / s.served.Load()).Seconds()
}

func runFlow(ctx context.Context, w io.Writer, brokers []string) error {
	if err := flowData.fill(ctx, brokers); err != nil {
		return err
	}
	for _, row := range []func(context.Context, io.Writer, []string) error{changingCapacity, noLimit, tokenBucket, sharedSink, smallPool} {
		if err := row(ctx, w, brokers); err != nil {
			return err
		}
	}
	return nil
}

func changingCapacity(ctx context.Context, w io.Writer, brokers []string) error {
	header(w, "Setting", "32 places", "8 places", "64 places")
	for _, s := range []setting{adaptive, 32, 64, flowCeiling} {
		sink := newQueueingSink(capacities[0])
		r, err := startFlow(ctx, brokers, s, sink.write)
		if err != nil {
			return err
		}
		var limits []limitAt
		for i, places := range capacities {
			for sink.resize(places); time.Since(r.epoch) < time.Duration(i+1)*flowPhase; time.Sleep(flowCall) {
				limits = append(limits, limitAt{time.Since(r.epoch), r.Stats().Limit, places})
			}
		}
		r.end()
		fmt.Fprintf(w, "| %v |", s)
		for i, places := range capacities {
			perSecond, latency := r.between(time.Duration(i)*flowPhase+flowSettle, time.Duration(i+1)*flowPhase)
			fmt.Fprintf(w, " %.2f at %.2f × |", perSecond*sink.unloaded()/float64(places), latency/sink.unloaded())
		}
		fmt.Fprintln(w)
		if s == adaptive && *chart != "" {
			if err := drawLimits(limits, *chart); err != nil {
				return err
			}
		}
	}
	return nil
}

func noLimit(ctx context.Context, w io.Writer, brokers []string) error {
	header(w, "Sink with no limit", "Adaptive, calls/s", "Fixed at 256", "Ratio")
	for _, stragglers := range []float64{0, 0.01} {
		var rates [2]float64
		for i, s := range []setting{adaptive, flowCeiling} {
			r, err := startFlow(ctx, brokers, s, func(context.Context, []kafka.Message) error {
				if rand.Float64() < stragglers {
					time.Sleep(straggle - flowCall)
				}
				time.Sleep(flowCall)
				return nil
			})
			if err != nil {
				return err
			}
			r.until(6 * time.Second)
			r.end()
			rates[i], _ = r.between(3*time.Second, 6*time.Second)
		}
		fmt.Fprintf(w, "| %.0f %% of calls take 500 ms | %.0f | %.0f | %.3f |\n", 100*stragglers, rates[0], rates[1], rates[0]/rates[1])
	}
	return nil
}

// tokenBucket runs its settings side by side, each with an API of its own: they hardly use the machine.
func tokenBucket(ctx context.Context, w io.Writer, brokers []string) error {
	settings, rates := []setting{adaptive, 8, 30}, []int{40, 5, 40}
	lines := make([]string, len(settings))
	var runs errgroup.Group
	for i, s := range settings {
		runs.Go(func() error {
			bucket := tokens.NewLimiter(tokens.Limit(rates[0]), rates[0])
			r, err := startFlow(ctx, brokers, s, func(context.Context, []kafka.Message) error {
				if !bucket.Allow() {
					return kqbatch.Throttled(errors.New("429"), time.Second)
				}
				time.Sleep(200 * time.Millisecond)
				return nil
			})
			if err != nil {
				return err
			}
			possible := 0.0
			for phase, perSecond := range rates {
				bucket.SetLimit(tokens.Limit(perSecond))
				bucket.SetBurst(perSecond)
				r.until(time.Duration(phase+1) * flowPhase)
				possible += float64(perSecond) * flowPhase.Seconds()
			}
			r.end()
			accepted, refused := float64(len(r.calls)), float64(r.refused.Load())
			lines[i] = fmt.Sprintf("| %v | %.3f | %.1f %% | %d |\n", s, accepted/possible, 100*refused/(accepted+refused), r.givenUp.Load())
			return nil
		})
	}
	err := runs.Wait()
	header(w, "Setting, with Throttled", "Accepted, of the possible", "Requests that drew a 429", "Given up on")
	for _, line := range lines {
		fmt.Fprint(w, line)
	}
	return err
}

func sharedSink(ctx context.Context, w io.Writer, brokers []string) error {
	sink := newQueueingSink(capacities[0])
	var runs []*flowRun
	for range 3 {
		r, err := startFlow(ctx, brokers, adaptive, sink.write)
		if err != nil {
			return err
		}
		defer r.end()
		runs = append(runs, r)
		r.until(2 * time.Second)
	}
	last := runs[len(runs)-1]
	last.until(flowSettle + flowPhase)
	header(w, "Three consumers, 32 places", "Of an equal share of the capacity", "Latency")
	for i, r := range runs {
		lead := last.epoch.Sub(r.epoch)
		perSecond, latency := r.between(lead+flowSettle, lead+flowSettle+flowPhase)
		fmt.Fprintf(w, "| number %d to start | %.2f | %.2f × |\n", i+1, 3*perSecond*sink.unloaded()/float64(sink.places), latency/sink.unloaded())
	}
	return nil
}
