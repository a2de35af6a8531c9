package fetch

import (
	"bytes"
	"io"
	"runtime"
	"testing"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/fetch"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/wire"
)

var (
	good, moved = record.Partition{Topic: "t"}, record.Partition{Topic: "t", ID: 1}
	testQuery   = &query{offsets: map[record.Partition]int64{good: 0, moved: 5}, readCommitted: true, maxBytes: 1 << 20, batchLimit: 1 << 20}
)

// encoded returns the body of a response, as kafka-go writes it.
func encoded(t testing.TB, version int16) []byte {
	records := func() protocol.RecordSet {
		return protocol.RecordSet{Version: 2, Records: protocol.NewRecordReader(
			protocol.Record{Value: protocol.NewBytes([]byte("one"))}, protocol.Record{Headers: []protocol.Header{{Key: "h"}}})}
	}
	var out bytes.Buffer
	require.NoError(t, protocol.WriteResponse(&out, version, 0, &fetch.Response{ThrottleTimeMs: 7, Topics: []fetch.ResponseTopic{{
		Topic: "t", Partitions: []fetch.ResponsePartition{
			{Partition: 1, ErrorCode: int16(kafka.NotLeaderForPartition), RecordSet: records()},
			{HighWatermark: 9, AbortedTransactions: []fetch.ResponseTransaction{{ProducerID: 4}}, RecordSet: records()},
		},
	}}}))
	return out.Bytes()[8:]
}

func TestEveryVersionOfTheResponse(t *testing.T) {
	for version := int16(4); version <= 11; version++ {
		body := encoded(t, version)
		r := wire.NewReader(bytes.NewReader(body), len(body))
		res, err := testQuery.read(r, version)
		require.NoError(t, err)
		assert.Zero(t, r.Left())
		assert.EqualValues(t, 7, res.throttle.Milliseconds())
		require.ErrorIs(t, res.results[moved].err, kafka.NotLeaderForPartition)
		assert.Empty(t, res.results[moved].chunks)
		assert.EqualValues(t, 9, res.results[good].HighWaterMark)
		assert.EqualValues(t, 2, res.results[good].Next)

		for cut := range body {
			_, err := testQuery.read(wire.NewReader(bytes.NewReader(body[:cut]), len(body)), version)
			require.ErrorIs(t, err, io.ErrUnexpectedEOF)
		}
	}
}

func TestAnOversizedResponseIsRefusedUnread(t *testing.T) {
	_, err := testQuery.read(wire.NewReader(nil, 1<<30), 11)
	assert.ErrorContains(t, err, "over the limit of 2097152")
}

func FuzzResponse(f *testing.F) {
	for _, version := range []int16{4, 5, 7, 11} {
		f.Add(version, uint16(0), encoded(f, version))
	}
	decoder := record.NewDecoder(testQuery.batchLimit)
	f.Fuzz(func(t *testing.T, version int16, claimed uint16, body []byte) {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		if res, err := testQuery.read(wire.NewReader(bytes.NewReader(body), len(body)+int(claimed)<<8), version); err == nil {
			for id, result := range res.results {
				from := testQuery.offsets[id]
				require.GreaterOrEqual(t, result.Next, from)
				for _, chunk := range result.chunks {
					for err := error(nil); err == nil && !chunk.Done(); {
						var block *record.Block
						block, err = decoder.Decode(chunk, from)
						require.GreaterOrEqual(t, block.Span.To, from)
						block.Fill(make([]kafka.Message, block.Len()), 0)
						from = block.Span.To
					}
				}
			}
		}
		runtime.ReadMemStats(&after)
		require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(32<<20))
	})
}
