package test

import (
	"context"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
)

func sizes(into *list[int]) process {
	return func(_ context.Context, msgs batch) error {
		into.add(len(msgs))
		return nil
	}
}

func TestBatchesAreCutByCountAndTheRestByTime(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.ChunkSize, w.cfg.Processors, w.cfg.FlushInterval = 0, 1, 2
	w.produce(0, 450)
	var got list[int]
	began := time.Now()
	w.start(sizes(&got), kqbatch.WithFlushInterval(0))
	w.caughtUp()
	assert.Equal(t, []int{200, 200, 50}, got.all())
	assert.GreaterOrEqual(t, time.Since(began), 2*time.Second)
}

func TestABufferBoundSendsAPartialBatchAtOnce(t *testing.T) {
	for name, bound := range map[string]func(*world) kqbatch.Option{
		"BufferLen":   func(*world) kqbatch.Option { return kqbatch.WithBufferLen(4) },
		"BufferBytes": func(w *world) kqbatch.Option { w.cfg.BufferBytes = 100; return nil },
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 1)
			for range 3 {
				w.produce(0, 4)
			}
			var got list[int]
			w.start(sizes(&got), bound(w), kqbatch.WithFlushInterval(time.Hour))
			w.caughtUp()
			assert.LessOrEqual(t, slices.Max(got.all()), 4)
			assert.Equal(t, 1, w.logs.count("the buffer is full"))
		})
	}
}

func TestChunkBytesCutsBatchesAndAnOversizedMessageGoesAlone(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.ChunkBytes, w.cfg.Processors = 100, 1
	records := w.records(0, 6)
	for i, size := range []int{40, 40, 40, 500, 40, 40} {
		records[i].Key, records[i].Value = make([]byte, 10), make([]byte, size-20)
		records[i].Headers = []kgo.RecordHeader{{Key: "hdr", Value: make([]byte, 7)}}
	}
	w.send(records...)
	var got list[int]
	w.start(sizes(&got))
	w.caughtUp()
	assert.Equal(t, []int{2, 1, 1, 2}, got.all())
}

func TestMessagesHaveEveryField(t *testing.T) {
	w := newWorld(t, 2)
	at := time.Now().Add(-time.Minute).Truncate(time.Millisecond).UTC()
	w.send(&kgo.Record{Topic: w.cfg.Topic, Partition: 1, Key: []byte("k"), Value: []byte("v"), Timestamp: at, Headers: []kgo.RecordHeader{{Key: "h", Value: []byte("x")}}})
	var got list[kafka.Message]
	w.start(func(_ context.Context, msgs batch) error { got.add(msgs...); return nil })
	w.caughtUp()
	assert.Equal(t, batch{{
		Topic: w.cfg.Topic, Partition: 1, HighWaterMark: 1, Key: []byte("k"), Value: []byte("v"),
		Headers: []kafka.Header{{Key: "h", Value: []byte("x")}}, Time: at,
	}}, got.all())
}

func TestFetchRequestsCarryMinBytesAndMaxBytes(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct{ min, max, wantMin, wantMax int }{{0, 0, 1024, 10485760}, {7, 70000, 7, 70000}} {
		w := worldOn(t, rig.NewFake(t), 1)
		w.cfg.MinBytes, w.cfg.MaxBytes = tc.min, tc.max
		var got list[[2]int]
		w.Fake.ControlKey(kmsg.Fetch.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
			got.add([2]int{int(r.(*kmsg.FetchRequest).MinBytes), int(r.(*kmsg.FetchRequest).MaxBytes)})
			return nil, nil, false
		})
		w.start(succeed)
		w.until("it fetches", func() bool { return got.len() > 0 })
		assert.Equal(t, [2]int{tc.wantMin, tc.wantMax}, got.all()[0])
	}
}

func TestABacklogStarvesNoOtherPartition(t *testing.T) {
	w := newWorld(t, 2)
	w.cfg.Processors = 1
	w.produce(0, 20_000)
	var served list[int]
	m := w.start(func(_ context.Context, msgs batch) error {
		time.Sleep(10 * time.Millisecond)
		if slices.ContainsFunc(msgs, func(m kafka.Message) bool { return m.Partition == 1 }) {
			served.add(w.history.Count())
		}
		return nil
	})
	m.owns(2)
	w.produce(1, 1)
	w.until("the quiet partition is served", func() bool { return served.len() > 0 })
	assert.Less(t, served.all()[0], 10_000)
}

func liveHeap() int {
	runtime.GC()
	runtime.GC() // empties the pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// It is not parallel, because it measures the whole process.
func TestTheHeapLevelsOffNearBufferBytes(t *testing.T) {
	const partitions, bufferBytes = 32, 16 << 20
	w := worldOn(t, rig.New(t), partitions)
	w.cfg.BufferBytes, w.cfg.ChunkSize = bufferBytes, 200
	client, value := w.NewClient(kgo.ProducerBatchCompression(kgo.SnappyCompression())), []byte(strings.Repeat("compressible ", 500<<10/13))
	for range 8 { // 128 MB once decompressed
		var records []*kgo.Record
		for p := range int32(partitions) {
			records = append(records, &kgo.Record{Topic: w.cfg.Topic, Partition: p, Value: value})
		}
		require.NoError(t, client.ProduceSync(t.Context(), records...).FirstErr())
		w.expect(records...)
	}
	client.Close()
	before := liveHeap()
	blocked, release := context.WithCancel(t.Context())
	defer release()
	m := w.start(func(context.Context, batch) error { <-blocked.Done(); return nil })
	w.until("the buffer has stopped filling", func() bool { // until then, garbage that is made during a collection counts as live
		buffered := m.Stats().Workers[0].BufferedBytes
		time.Sleep(200 * time.Millisecond)
		return buffered >= bufferBytes/2 && buffered == m.Stats().Workers[0].BufferedBytes
	})
	w.holds("the heap stays near BufferBytes", 500*time.Millisecond, func() bool { return liveHeap()-before < 2*bufferBytes }) // the tap and the decoders hold some too
	release()
	w.caughtUp()
}

func TestABacklogStarvesNoOtherTopic(t *testing.T) {
	t.Parallel()
	w := worldOn(t, rig.NewFake(t, kfake.NumBrokers(1)), 2)
	w.cfg.Processors, w.cfg.ChunkSize, w.cfg.MaxBytes, w.cfg.BufferBytes = 1, 1, 64<<10, 256<<10
	for range 100 {
		w.send(&kgo.Record{Topic: w.cfg.Topic, Partition: 1, Value: make([]byte, 60<<10)})
	}
	quiet := "z" + rig.Name()
	require.NoError(t, rig.CreateTopic(t.Context(), w.Admin, quiet, 1))
	w.cfg.Topics = []string{quiet}
	w.send(&kgo.Record{Topic: quiet, Value: make([]byte, 60<<10)})
	var topics list[string]
	w.start(func(_ context.Context, msgs batch) error { topics.add(msgs[0].Topic); return nil })
	w.settled(101)
	assert.Less(t, slices.Index(topics.all(), quiet), 50)
}

// The upper bound is asserted on a fake clock, in package sim.
func TestALoneMessageUnderTheDefaults(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg = kqbatch.Config{Topic: w.cfg.Topic, Group: w.cfg.Group}
	w.start(succeed, kqbatch.WithFlushInterval(0)).owns(1)
	time.Sleep(2 * time.Second) // for the other workers to join
	began := time.Now()
	w.send(&kgo.Record{Topic: w.cfg.Topic, Value: make([]byte, 20)})
	w.settled(1)
	assert.GreaterOrEqual(t, time.Since(began), time.Second)
	t.Log("it was handled after", time.Since(began))
}
