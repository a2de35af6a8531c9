package test

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/tap"
)

var codecs = map[string]struct {
	franz   kgo.CompressionCodec
	kafkaGo kafka.Compression
}{
	"none": {kgo.NoCompression(), 0}, "gzip": {kgo.GzipCompression(), kafka.Gzip}, "snappy": {kgo.SnappyCompression(), kafka.Snappy},
	"lz4": {kgo.Lz4Compression(), kafka.Lz4}, "zstd": {kgo.ZstdCompression(), kafka.Zstd},
}

// agreesWithFranz consumes partition 0 from an offset, and compares every field
// of every message with what franz-go reads.
func (w *world) agreesWithFranz(from int64) (m *member, count int) {
	isolation := kgo.ReadCommitted()
	if w.cfg.ReadUncommitted {
		isolation = kgo.ReadUncommitted()
	}
	var want batch
	for _, r := range w.Read(w.cfg.Topic, kgo.FetchIsolationLevel(isolation)) {
		if r.Offset >= from {
			w.expect(r)
			msg := kafka.Message{Topic: r.Topic, Offset: r.Offset, Key: r.Key, Value: r.Value, Time: r.Timestamp.UTC()}
			for _, h := range r.Headers {
				msg.Headers = append(msg.Headers, kafka.Header(h))
			}
			want = append(want, msg)
		}
	}
	if from > 0 {
		w.seed(from, "")
	}
	w.cfg.Processors, w.cfg.ChunkSize = 1, 64
	var got list[kafka.Message]
	m = w.start(func(_ context.Context, msgs batch) error {
		for _, msg := range msgs {
			assert.Greater(w.t, msg.HighWaterMark, msg.Offset)
			msg.HighWaterMark = 0
			got.add(msg)
		}
		return nil
	})
	w.caughtUp()
	require.Equal(w.t, len(want), got.len())
	for i, msg := range got.all() {
		require.Equal(w.t, want[i], msg)
	}
	return m, len(want)
}

// awkward has nil, empty and large fields, with and without headers.
func awkward() (msgs batch) {
	fields := [][]byte{nil, {}, []byte("x"), bytes.Repeat([]byte("compressible "), 20)}
	for i := range 400 {
		m := kafka.Message{Key: fields[i%4], Value: fields[i/4%4], Time: time.Now().Add(-time.Duration(i*i%977) * time.Second)}
		for h := range i % 5 {
			m.Headers = append(m.Headers, kafka.Header{Key: strings.Repeat("ü", (h+i/50)%3), Value: fields[(h+i)%4]})
		}
		if i%150 == 70 {
			m.Value = noise(150_000)
		}
		msgs = append(msgs, m)
	}
	return msgs
}

func TestDecodingAgreesWithFranzGo(t *testing.T) {
	t.Parallel()
	for name, codec := range codecs {
		t.Run(name, func(t *testing.T) {
			settings := map[string][]string{"lz4": {"message.timestamp.type=LogAppendTime"}}[name]
			w := newWorld(t, 1, settings...)
			w.cfg.MaxBytes = 100_000 // less than the largest record

			client := w.NewClient(kgo.ProducerBatchCompression(codec.franz))
			for msgs := range slices.Chunk(awkward(), 37) {
				var records []*kgo.Record
				for _, m := range msgs {
					r := &kgo.Record{Topic: w.cfg.Topic, Key: m.Key, Value: m.Value, Timestamp: m.Time}
					for _, h := range m.Headers {
						r.Headers = append(r.Headers, kgo.RecordHeader(h))
					}
					records = append(records, r)
				}
				require.NoError(t, client.ProduceSync(t.Context(), records...).FirstErr())
			}
			transport := &kafka.Transport{}
			defer transport.CloseIdleConnections()
			writer := &kafka.Writer{Addr: kafka.TCP(w.Addrs...), Topic: w.cfg.Topic, Compression: codec.kafkaGo, RequiredAcks: kafka.RequireAll, Transport: transport}
			require.NoError(t, writer.WriteMessages(t.Context(), awkward()...))
			require.NoError(t, writer.Close())

			_, count := w.agreesWithFranz(5)
			assert.Equal(t, 795, count)
		})
	}
}

func TestDecodingAgreesWithFranzGoOnJavasProducer(t *testing.T) {
	rig.NeedReal(t)
	w := newWorld(t, 1)
	java, err := rig.Java("-XX:TieredStopAtLevel=1", "testdata/Produce.java", w.Addrs[0], w.cfg.Topic)
	require.NoError(t, err)
	out, err := java.CombinedOutput()
	require.NoError(t, err, "%s", out)
	w.cfg.MaxBytes = 100_000
	_, count := w.agreesWithFranz(0)
	assert.Equal(t, 5*400, count)
}

// transact writes n messages to partition 0 in one transaction.
func (w *world) transact(client *kgo.Client, n int, end kgo.TransactionEndTry) {
	require.NoError(w.t, client.BeginTransaction())
	require.NoError(w.t, client.ProduceSync(w.t.Context(), w.records(0, n)...).FirstErr())
	require.NoError(w.t, client.EndTransaction(w.t.Context(), end))
}

func TestTransactionsAndTheirMarkers(t *testing.T) {
	for uncommitted, want := range map[bool]int{false: 20, true: 30} {
		t.Run(fmt.Sprint("ReadUncommitted=", uncommitted), func(t *testing.T) {
			w := newWorld(t, 1)
			w.cfg.ReadUncommitted = uncommitted
			client := w.NewClient(kgo.TransactionalID(rig.Name()))
			for _, end := range []kgo.TransactionEndTry{kgo.TryCommit, kgo.TryAbort, kgo.TryCommit} {
				w.transact(client, 10, end)
			}
			w.until("the last marker is written", func() bool { return w.Ends(w.cfg.Topic)[0] == 33 })
			_, count := w.agreesWithFranz(0)
			assert.Equal(t, want, count)

			if !uncommitted { // a fetch with nothing to deliver moves the commit too
				w.transact(client, 10, kgo.TryAbort)
				w.commitReaches(44)
			}
		})
	}
}

func TestInterleavedTransactionsOverSmallFetches(t *testing.T) {
	w := newWorld(t, 1)
	if rig.Real() { // kfake omits the aborted list from a response that reaches MaxBytes
		w.cfg.MaxBytes = 300
	}
	clients := []*kgo.Client{w.NewClient(kgo.TransactionalID(rig.Name())), w.NewClient(kgo.TransactionalID(rig.Name()))}
	for round := range 4 {
		for _, client := range clients {
			require.NoError(t, client.BeginTransaction())
		}
		for i := range 4 {
			require.NoError(t, clients[i%2].ProduceSync(t.Context(), w.records(0, 3)...).FirstErr())
		}
		w.Produce(w.records(0, 1)...)
		for i, client := range clients {
			require.NoError(t, client.EndTransaction(t.Context(), round>>i&1 == 1))
		}
	}
	w.until("the last marker is written", func() bool { return w.Ends(w.cfg.Topic)[0] == 60 })
	_, count := w.agreesWithFranz(1)
	assert.Equal(t, 4+4*6, count)
}

// compacted fills a topic from several idempotent producers, each of which
// leaves an empty batch behind, and waits for the cleaner.
func compacted(t *testing.T) *world {
	rig.NeedReal(t)
	w := newWorld(t, 1, "cleanup.policy=compact", "segment.ms=100", "min.cleanable.dirty.ratio=0.01", "max.compaction.lag.ms=100")
	for i, name := range []string{"gzip", "gzip", "zstd", "snappy", "lz4", "none", "gzip"} {
		records := w.records(0, 20)
		for k, r := range records {
			r.Key, r.Value = fmt.Append(nil, k), bytes.Repeat(r.Value, 10)
		}
		if i == 0 {
			records[7].Key = []byte("survivor") // the batch keeps its last offset, and loses its last record
		}
		require.NoError(t, w.NewClient(kgo.ProducerBatchCompression(codecs[name].franz)).ProduceSync(t.Context(), records...).FirstErr())
		time.Sleep(200 * time.Millisecond)
	}
	w.until("the log is compacted", func() bool { return len(w.Read(w.cfg.Topic)) <= 41 }) // the active segment is left alone
	return w
}

func TestACompactedTopic(t *testing.T) {
	for name, from := range map[string]int64{"from 0": 0, "from a batch's emptied tail": 12, "from inside a gap": 50} {
		t.Run(name, func(t *testing.T) {
			w := compacted(t)
			m, _ := w.agreesWithFranz(from)
			began, before := time.Now(), m.Count(kmsg.Fetch)
			time.Sleep(time.Second)
			assert.LessOrEqual(t, m.Count(kmsg.Fetch)-before, 2+int(time.Since(began)/(50*time.Millisecond)), "idle, it makes one long poll at a time")
		})
	}
}

func TestACorruptBatchIsReportedAndNotSkipped(t *testing.T) {
	w := newWorld(t, 2)
	w.produce(0, 10)
	bad := &kgo.Record{Topic: w.cfg.Topic, Value: []byte("flip me")}
	w.send(bad)
	w.produce(0, 10)
	var mended atomic.Bool
	m := w.consumer(succeed)
	m.On(kmsg.Fetch, tap.Fault{Rewrite: func(body []byte) {
		if i := bytes.Index(body, bad.Value); i >= 0 && !mended.Load() {
			body[i] ^= 1
		}
	}})
	require.NoError(t, m.Start(t.Context()))
	cause := fmt.Sprintf("topic %q, partition 0, offset 10: its CRC", w.cfg.Topic)
	require.NotErrorIs(t, w.unhealthy(m, cause), kqbatch.ErrStalled)
	assert.Equal(t, 1, w.logs.count("partition 0, offset 10: its CRC"))
	w.produce(1, 10)
	w.settled(20)
	w.commitStays(10)
	mended.Store(true)
	w.caughtUp()
}
