package buffer

import (
	"slices"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

const (
	valueLen    = 100
	blockLen    = 5
	messageCost = 2*valueLen + record.MessageSize + 64 // at most, with the slack of a block's slices
)

// A market is partitions with live traffic, a fetcher that does as its credit says, and a sink.
type market struct {
	*Buffer
	now     time.Time
	feeds   []*feed
	out     []Part
	fetched int
	peak    int
}

type feed struct {
	*Partition
	credit    source.FetchCredit
	written   []time.Time
	sent      int64 // where its stream has got to
	delivered int64
}

func newMarket(cfg Config, partitions int) *market {
	cfg.PerPartition = true
	cfg.BufferLen = 1
	m := &market{Buffer: New(cfg), now: now}
	for id := range int32(partitions) {
		m.feeds = append(m.feeds, &feed{Partition: m.Open(source.Position{Partition: record.Partition{ID: id}}, NoEnd)})
	}
	return m
}

func (m *market) turn() {
	m.Admit(m.now, &Admission{})
	for _, p := range m.ToShed() {
		m.Rewind(p)
	}
	for _, credit := range m.Effects().Credits {
		f := m.feeds[credit.Partition.ID]
		if credit.Stream != f.credit.Stream {
			f.sent = credit.From
		}
		f.credit = credit
	}
	m.peak = max(m.peak, m.Bytes())
}

// serve gives a partition the blocks that it asks for.
func (m *market) serve(f *feed) {
	end := int64(len(f.written))
	if f.credit.Lean {
		m.SetEnd(f.Partition, source.End{Offset: end})
	}
	for m.turn(); f.credit.Wanted && f.sent < end && (!f.credit.Lean || f.sent < f.credit.Until); m.turn() {
		var msgs []kafka.Message
		for offset := f.sent; offset < min(f.sent+blockLen, end); offset++ {
			msgs = append(msgs, kafka.Message{Offset: offset, Value: make([]byte, valueLen)})
		}
		block := record.BlockOf(f.id, f.sent, msgs)
		block.Readable = end
		f.sent = block.Span.To
		m.fetched += len(msgs)
		m.Add(m.now, f.Partition, block)
	}
}

// cut takes a batch as the scheduler would, and requires it to be full or due.
func (m *market) cut(t require.TestingT, f *feed, batchLen int) {
	offer, flushAt := f.Offer()
	cramped, _ := m.Full()
	if offer.Count == 0 || !offer.Full && m.now.Before(flushAt) && !cramped {
		return
	}
	part, _ := m.Flush(f.Partition)
	require.Equal(t, f.delivered, part.Runs[0].First())
	if part.Left() < batchLen {
		require.GreaterOrEqual(t, m.now.Sub(f.written[f.delivered]), m.cfg.FlushInterval, "a batch of %d is neither full nor due", part.Left())
	}
	f.delivered += int64(part.Left())
	m.out = append(m.out, part)
}

func TestLargeBatchesAreFullOrDueInLittleMemory(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const batchLen = 100
		cfg := Config{
			ChunkSize: batchLen, BufferBytes: rapid.SampledFrom([]int{10_000, 70_000, 200_000}).Draw(t, "bytes"),
			FlushInterval: rapid.SampledFrom([]time.Duration{time.Minute, 5 * time.Second}).Draw(t, "flush"),
			ByPartition:   rapid.Bool().Draw(t, "ordered"),
		}
		if rapid.Bool().Draw(t, "by bytes") {
			cfg.ChunkSize = 1 << 20
			cfg.ChunkBytes = batchLen * valueLen
		}
		rates := rapid.SliceOfN(rapid.IntRange(0, 12), 15, 30).Draw(t, "rates")
		m := newMarket(cfg, len(rates))
		written := 0
		for step := 0; step < 80 || slices.ContainsFunc(m.feeds, func(f *feed) bool { return int(f.delivered) < len(f.written) }); step++ {
			require.Less(t, step, 1000, "some messages are never delivered")
			m.now = m.now.Add(250 * time.Millisecond)
			for i, f := range m.feeds {
				if step < 80 {
					f.written = append(f.written, slices.Repeat([]time.Time{m.now}, rates[i])...)
					written += rates[i]
				}
				m.serve(f)
				m.cut(t, f, batchLen)
			}
			for _, part := range m.out {
				m.Release(&part, part.Runs)
			}
			m.out = nil
		}
		require.LessOrEqual(t, m.peak, cfg.BufferBytes+(batchLen+blockLen)*messageCost)
		// The buffer fills once before it turns lean, and again after each lull.
		require.LessOrEqual(t, m.fetched, written*12/10+2*cfg.BufferBytes/valueLen)
	})
}

func TestOneStuckBatchThatIsLargerThanTheBufferHoldsNoOtherPartition(t *testing.T) {
	const batchLen = 100
	m := newMarket(Config{ChunkSize: batchLen, BufferBytes: 10_000, FlushInterval: time.Second}, 2)
	stuck, healthy := m.feeds[0], m.feeds[1]
	stuck.written = make([]time.Time, batchLen)
	for step := range 100 {
		m.now = m.now.Add(250 * time.Millisecond)
		m.serve(stuck)
		m.cut(t, stuck, 1)
		m.SetStatus(stuck.Partition, Status{Stuck: stuck.delivered > 0})
		m.out = nil
		if step == 10 {
			require.EqualValues(t, batchLen, stuck.delivered)
			healthy.written = make([]time.Time, 250)
		}
		m.serve(healthy)
		m.cut(t, healthy, 1)
		for _, part := range m.out {
			m.Release(&part, part.Runs)
		}
	}
	require.EqualValues(t, 250, healthy.delivered)
}

func TestAnOutageTakesTwoBatchesMoreThanTheBuffer(t *testing.T) {
	const batchLen = 100
	m := newMarket(Config{ChunkSize: batchLen, BufferBytes: 50_000, FlushInterval: time.Second}, 50)
	for range 200 {
		m.now = m.now.Add(250 * time.Millisecond)
		for _, f := range m.feeds {
			f.written = append(f.written, slices.Repeat([]time.Time{m.now}, 30)...)
			m.serve(f)
			m.cut(t, f, batchLen)
			m.SetStatus(f.Partition, Status{Stuck: f.delivered > 0})
		}
	}
	require.NotEmpty(t, m.out)
	require.LessOrEqual(t, m.peak, 50_000+2*(batchLen+blockLen)*messageCost)
}
