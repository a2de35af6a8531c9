//go:build !race

package sim

import (
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
)

// onFetch shows each fetch to a function, which may change it, before a broker sees it.
func (w *world) onFetch(see func(*kmsg.FetchRequest)) {
	w.fake.ControlKey(kmsg.Fetch.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		see(r.(*kmsg.FetchRequest))
		return nil, nil, false
	})
}

// evictSessions has the brokers forget each fetch session for d. With full, they have no room for a new one either.
func (w *world) evictSessions(d time.Duration, full bool) {
	until := time.Now().Add(d)
	w.onFetch(func(r *kmsg.FetchRequest) {
		switch {
		case time.Now().After(until):
		case r.SessionEpoch > 0:
			r.SessionID = -r.SessionID
		case full:
			r.SessionEpoch = -1
		}
	})
}

func partitionsIn(r *kmsg.FetchRequest) (n int) {
	for _, t := range r.Topics {
		n += len(t.Partitions)
	}
	return n
}

func TestAFetchSessionNamesOnlyWhatHasChanged(t *testing.T) {
	const partitions = 20
	for name, trouble := range map[string]func(*world){
		"kept":    func(*world) {},
		"evicted": func(w *world) { w.evictSessions(10*time.Second, false) },
		"refused": func(w *world) { w.evictSessions(10*time.Second, true) },
	} {
		t.Run(name, func(t *testing.T) {
			timed(t, partitions, func(t *testing.T, w *world) {
				var named, done atomic.Int64
				w.onFetch(func(r *kmsg.FetchRequest) { named.Add(int64(partitionsIn(r))) })
				c := w.consumer(kqbatch.Config{ChunkSize: 1, MinBytes: 1}, 0, func([]kafka.Message) { done.Add(1) })
				require.NoError(t, c.Start(t.Context()))
				time.Sleep(10 * time.Second)
				writeToEach := func() {
					for p := range int32(partitions) {
						before := done.Load()
						w.fill(topic, p, 1, 1)
						time.Sleep(time.Millisecond)
						require.Equal(t, before+1, done.Load())
						time.Sleep(700 * time.Millisecond)
					}
				}
				trouble(w)
				writeToEach()
				named.Store(0)
				writeToEach()
				assert.EqualValues(t, partitions, named.Load(), "each has moved once")
				require.NoError(t, c.Healthy())
				require.NoError(t, c.Stop(t.Context()))
			})
		})
	}
}

func TestAtADistanceABacklogIsFetchedBySeveralRequestsAtOnce(t *testing.T) {
	const (
		partitions, each = 24, 60
		size, maxBytes   = 10_000, 100_000
		roundTrip        = 60 * time.Millisecond
	)
	timed(t, partitions, func(t *testing.T, w *world) {
		for i := range int32(partitions * each) {
			w.fill(topic, i%partitions, 1, size)
		}
		var requests, done atomic.Int64
		w.onFetch(func(r *kmsg.FetchRequest) {
			assert.LessOrEqual(t, r.MaxBytes, int32(maxBytes))
			jitter := time.Duration(requests.Add(1)) * time.Microsecond // on the fake clock, answers would come at the same instant
			w.fake.SleepControl(func() { time.Sleep(roundTrip + jitter) })
		})
		w.Config = kqbatch.Config{Group: "g", ChunkSize: 1, MaxBytes: maxBytes, BufferBytes: 10 * maxBytes}
		c := w.consumer(w.Config, 0, func([]kafka.Message) { done.Add(1) })
		require.NoError(t, c.Start(t.Context()))
		require.True(t, within(time.Minute, func() bool { return done.Load() > 100 }))
		before := done.Load()
		time.Sleep(10 * roundTrip)
		assert.Greater(t, done.Load()-before, int64(2*10*maxBytes/size), "twice what one request in each round trip brings")
		assert.True(t, within(time.Minute, w.caughtUp))
		assert.EqualValues(t, partitions*each, done.Load())
		require.NoError(t, c.Stop(t.Context()))
	})
}

// Services that speak Kafka's protocol may put all of their brokers behind one load balancer.
func TestBrokersThatShareAnAddressDoNotWaitForEachOther(t *testing.T) {
	const partitions = 3
	timed(t, partitions, func(t *testing.T, w *world) {
		metadata, err := kmsg.NewPtrMetadataRequest().RequestWith(t.Context(), w.producer)
		require.NoError(t, err)
		first := metadata.Brokers[slices.IndexFunc(metadata.Brokers, func(b kmsg.MetadataResponseBroker) bool { return b.NodeID == 0 })]
		for i := range metadata.Topics[0].Partitions {
			p := &metadata.Topics[0].Partitions[i]
			alias := first
			alias.NodeID = 10 + p.Partition
			metadata.Brokers = append(metadata.Brokers, alias)
			p.Leader = alias.NodeID
			w.fill(topic, p.Partition, 1, 1) // the producer keeps the true leaders
		}
		w.fake.ControlKey(kmsg.Metadata.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
			w.fake.KeepControl()
			answer := *metadata
			answer.Version = r.GetVersion()
			return &answer, nil, true
		})
		var done atomic.Int64
		c := w.consumer(kqbatch.Config{ChunkSize: 1, MinBytes: 1}, 0, func([]kafka.Message) { done.Add(1) })
		require.NoError(t, c.Start(t.Context()))
		require.True(t, within(time.Minute, func() bool { return done.Load() == partitions }))
		for p := range int32(partitions) {
			w.fill(topic, p, 1, 1)
			time.Sleep(time.Millisecond)
			assert.EqualValues(t, partitions+p+1, done.Load())
		}
		require.NoError(t, c.Stop(t.Context()))
	})
}
