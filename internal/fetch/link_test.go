package fetch

import (
	"encoding/binary"
	"hash/crc32"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
)

// oneBacklog returns a fetcher with no goroutine, and its one partition, which broker 1 leads.
func oneBacklog(t *testing.T) (*Fetcher, *partition) {
	p := &partition{stream: 1, wanted: true, lagging: true, end: 100, routing: routing{leader: cluster.Leader{Broker: 1}, broker: 1}}
	return &Fetcher{
		cfg: Config{MaxBytes: 100, Prefetch: 200}, lifetime: lifetime{ctx: t.Context()}, partitions: []*partition{p},
		brokers: brokers{started: map[int32]bool{1: true, 2: true}},
	}, p
}

func plannerOf(f *Fetcher, broker int32) *planner {
	return &planner{Fetcher: f, link: &link{broker: broker, depth: 1}}
}

func TestANewLeaderDoesNotWaitForTheAnswerOfTheLast(t *testing.T) {
	f, p := oneBacklog(t)
	first := plannerOf(f, 1)
	unanswered := first.next(t.Context())
	f.setBroker(p, 2)
	second := plannerOf(f, 2)
	require.NotNil(t, second.plan(0))

	second.next(t.Context())
	f.finish(first.link, unanswered)
	assert.NotNil(t, p.inFlight, "the new leader has yet to answer")
}

func TestAThrottledAnswerSaysNothingOfABacklog(t *testing.T) {
	f, p := oneBacklog(t)
	pl := plannerOf(f, 1)
	q := pl.next(t.Context())
	q.asked[0].member = &member{marks: marks{highWater: 50, readable: 50, known: true}}
	require.NoError(t, f.read(q, &kmsg.FetchResponse{Version: 12, ThrottleMillis: 5}, nil))
	_, err := f.accept(pl.link, q, nil)
	require.NoError(t, err)
	assert.True(t, p.lagging)
	assert.EqualValues(t, 100, p.end)
}

func TestBorrowedMemoryIsRepaidExceptForTheChunkThatTheWorkerWaitsFor(t *testing.T) {
	batch := (&kmsg.RecordBatch{Length: 49 + 1000, Magic: 2, NumRecords: 1, Records: make([]byte, 1000)}).AppendTo(nil)
	binary.BigEndian.PutUint32(batch[17:], crc32.Checksum(batch[21:], crc32.MakeTable(crc32.Castagnoli)))
	for wanted, left := range map[bool]int{true: 1, false: 0} {
		chunks, err := new(record.Fetched).Split(batch, 1<<20, nil)
		require.NoError(t, err)
		f, p := oneBacklog(t)
		p.wanted = wanted
		p.prefetch = prefetch{queue: []queued{{chunk: chunks[0], arrived: time.Now()}}, bytes: chunks[0].Size(), borrowed: true}
		plannerOf(f, 1).plan(0)
		assert.Len(t, p.queue, left, "wanted: %v", wanted)
	}
}
