//go:build !race

package sim

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/tap"
)

// The promises about time are tested here, where the clock is fake and so exact.

// withDefaults runs a test on a consumer that has the default configuration and has joined.
func withDefaults(t *testing.T, test func(*testing.T, *world, *member)) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(plan{Partitions: 3, Config: kqbatch.Config{Topic: topic, Group: "g"}}, t.Output())
		defer w.close()
		m := w.join(false)
		time.Sleep(5 * time.Second)
		require.Len(t, m.Stats().Partitions, 3)
		test(t, w, m)
	})
}

func TestALoneMessageIsHandledWithinFlushIntervalAnd600ms(t *testing.T) {
	withDefaults(t, func(t *testing.T, w *world, _ *member) {
		for i := range 10 {
			time.Sleep(time.Duration(i) * 73 * time.Millisecond)
			w.write(w.producer, i, 1, true)
			time.Sleep(999 * time.Millisecond)
			require.Equal(t, i, w.history.Count())
			time.Sleep(601 * time.Millisecond)
			require.Equal(t, i+1, w.history.Count())
		}
	})
}

func TestStopOnAnIdleTopicTakesUnderASecond(t *testing.T) {
	withDefaults(t, func(t *testing.T, _ *world, m *member) {
		assert.NoError(t, m.stop(100*time.Millisecond))
	})
}

func TestStopReturnsAtItsDeadlineWhenTheNetworkDropsEverything(t *testing.T) {
	withDefaults(t, func(t *testing.T, _ *world, m *member) {
		m.fault(time.Hour, nil, tap.Fault{DropRequest: true})
		began := time.Now()
		require.ErrorIs(t, m.stop(2*time.Second), context.DeadlineExceeded)
		assert.Equal(t, 2*time.Second, time.Since(began))
	})
}

func TestAFailedFetchIsRetriedWithinASecond(t *testing.T) {
	withDefaults(t, func(t *testing.T, _ *world, m *member) {
		fetches := kmsg.Fetch
		m.fault(time.Hour, &fetches, tap.Fault{Cut: true})
		for range 20 {
			before := m.tap.Count(fetches)
			time.Sleep(time.Second)
			require.GreaterOrEqual(t, m.tap.Count(fetches)-before, 3, "once for each worker")
		}
	})
}

func TestNewPartitionsAreFoundWithinTenSeconds(t *testing.T) {
	withDefaults(t, func(t *testing.T, w *world, m *member) {
		_, err := kadm.NewClient(w.producer).CreatePartitions(t.Context(), 2, topic)
		require.NoError(t, err)
		time.Sleep(10 * time.Second)
		assert.Len(t, m.Stats().Partitions, 5)
	})
}

func TestPushToADeadClusterIsReportedByClose(t *testing.T) {
	withDefaults(t, func(t *testing.T, w *world, m *member) {
		m.fault(time.Hour, nil, tap.Fault{DropRequest: true})
		p := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.fake.ListenAddrs(), Dial: m.tap.Dial}).NewProducer(topic)
		for range 3 {
			require.NoError(t, p.Push(t.Context(), "x"))
			time.Sleep(time.Second)
		}
		began := time.Now()
		require.ErrorContains(t, p.Close(), "3 pushed messages were not delivered")
		assert.LessOrEqual(t, time.Since(began), 20*time.Second)
	})
}

func TestPushOutlastsAnOutageAndASlowLink(t *testing.T) {
	for name, fault := range map[string]tap.Fault{"an outage": {Cut: true}, "300 kB/s": {Delay: 3300 * time.Millisecond}} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w := newWorld(plan{Partitions: 1}, t.Output())
				defer w.close()
				m := w.build(false)
				produces := kmsg.Produce
				m.fault(45*time.Second, &produces, fault)
				p := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.fake.ListenAddrs(), Dial: m.tap.Dial}).NewProducer(topic)
				for range 7500 {
					require.NoError(t, p.Push(t.Context(), make([]byte, 750)))
				}
				if fault.Cut {
					time.Sleep(time.Minute)
				}
				require.NoError(t, p.Close())
				assert.EqualValues(t, 7500, w.end(0))
			})
		})
	}
}

func TestSendsThatWaitForTheirTurnDoNotGiveUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(plan{Partitions: 1}, t.Output())
		defer w.close()
		m := w.build(false)
		m.tap.On(kmsg.Produce, tap.Fault{Delay: 2 * time.Second})
		p := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.fake.ListenAddrs(), Dial: m.tap.Dial}).NewProducer(topic)
		var sends sync.WaitGroup
		for range 300 {
			sends.Go(func() { assert.NoError(t, p.Send(t.Context(), kafka.Message{})) })
		}
		sends.Wait()
		require.NoError(t, p.Close())
	})
}

func TestARenewalThatFailsDoesNotHoldAStop(t *testing.T) {
	withDefaults(t, func(t *testing.T, _ *world, m *member) {
		commits := kmsg.OffsetCommit
		m.fault(time.Hour, &commits, tap.Fault{Cut: true})
		before := m.tap.Count(commits)
		time.Sleep(25 * time.Second)
		require.Greater(t, m.tap.Count(commits), before)
		assert.NoError(t, m.stop(time.Second))
	})
}

func TestSlowCommitsAfterAFailedOneDoNotHoldAStop(t *testing.T) {
	withDefaults(t, func(t *testing.T, w *world, m *member) {
		commits := kmsg.OffsetCommit
		m.fault(time.Hour, &commits, tap.Fault{Cut: true})
		w.write(w.producer, 0, 1, true)
		time.Sleep(3 * time.Second)
		m.fault(time.Hour, &commits, tap.Fault{Delay: 1200 * time.Millisecond})
		time.Sleep(3 * time.Second)
		assert.NoError(t, m.stop(3*time.Second))
	})
}

func TestAnOutageOfKafkaIsNotAStall(t *testing.T) {
	withDefaults(t, func(t *testing.T, w *world, m *member) {
		m.sink.HoldFirst = true
		w.write(w.producer, 0, 1, true)
		time.Sleep(2 * time.Second)
		m.fault(time.Hour, nil, tap.Fault{Cut: true})
		time.Sleep(6 * time.Minute)
		require.ErrorContains(t, m.Healthy(), "cannot rejoin")
		assert.NotErrorIs(t, m.Healthy(), kqbatch.ErrStalled)
	})
}

func TestASilentBrokerIsReportedWithinTwoRequestTimeouts(t *testing.T) {
	for _, key := range []kmsg.Key{kmsg.Heartbeat, kmsg.Fetch} {
		withDefaults(t, func(t *testing.T, _ *world, m *member) {
			m.fault(time.Hour, &key, tap.Fault{DropRequest: true})
			assert.True(t, within(20*time.Second, func() bool { return m.Healthy() != nil }), key.Name())
		})
	}
}

func TestCommitIntervalSpacesCommitsButNotTheLast(t *testing.T) {
	timed(t, 1, func(t *testing.T, w *world) {
		w.fill(topic, 0, 1000, 1)
		c := w.consumer(kqbatch.Config{CommitInterval: 4 * time.Second, ChunkSize: 1, Processors: 2}, time.Second, func([]kafka.Message) {})
		require.NoError(t, c.Start(t.Context()))
		time.Sleep(13500 * time.Millisecond)
		assert.EqualValues(t, 3, c.Stats().Totals.Commits)
		began := time.Now()
		require.NoError(t, c.Stop(t.Context()))
		assert.Less(t, time.Since(began), 2*time.Second)
		assert.Equal(t, c.Stats().Totals.Messages, w.fake.GroupInfo("g").Commits[topic][0].Offset)
	})
}
