package main

import (
	"bytes"
	"errors"
	"log"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/kqbatch/kqbatch"
)

const (
	straggle = 500 * time.Millisecond
	// A call that hangs times out after stuckTime, and every contender pauses as long before a retry.
	stuckTime = time.Second
)

var errStuck = errors.New("partition 0 is stuck")

// A call is one call of the sink, in seconds since the contender started.
type call struct {
	Start, End float64
	Messages   int
}

// The sink is the same for every contender: it sleeps or copies, then marks each message.
type sink struct {
	workload
	epoch    time.Time
	database *pgxpool.Pool                    // with Copy
	ours     atomic.Pointer[kqbatch.Consumer] // if that is the contender
	seen     [][]byte                         // by partition and offset

	mu        sync.Mutex
	begun     uint64
	calls     []call
	delivered int
	first     chan struct{} // closed by the first call
	whole     chan struct{} // closed when as many messages as are due are done
}

func newSink(w workload) *sink {
	s := &sink{workload: w, epoch: time.Now(), first: make(chan struct{}), whole: make(chan struct{})}
	if !w.Blocked {
		s.calls = make([]call, 0, 2*w.Data.Messages/max(w.Chunk, chunkSize))
		for range w.Data.Partitions {
			s.seen = append(s.seen, make([]byte, w.Data.Messages/w.Data.Partitions))
		}
	}
	return s
}

// write retries until the sink takes a batch, which is all that a safe hand-made batcher can do.
func write[M any](s *sink, batch []M, place func(*M) (int, int64)) {
	for try(s, batch, place) != nil {
		time.Sleep(stuckTime)
	}
}

// try takes a batch of any client's messages. place gives one's partition and offset.
func try[M any](s *sink, batch []M, place func(*M) (int, int64)) error {
	start := time.Since(s.epoch)
	s.mu.Lock()
	s.begun++
	if s.begun == 1 {
		close(s.first)
	}
	pause := s.Sink
	if s.Stragglers && s.begun/100*0x9e3779b97f4a7c15>>33%100 == s.begun%100 { // one call in each hundred
		pause = straggle
	}
	s.mu.Unlock()
	if s.Blocked {
		select {}
	}
	time.Sleep(pause)
	if s.Copy {
		if err := copyRows(s.database, len(batch), func(i int) (int, int64) { return place(&batch[i]) }); err != nil {
			log.Fatal(err)
		}
	}
	if s.Stuck != "" && slices.ContainsFunc(batch, func(m M) bool { partition, _ := place(&m); return partition == 0 }) {
		if s.Stuck == "hangs" {
			time.Sleep(stuckTime - pause)
		}
		return errStuck
	}
	for i := range batch {
		partition, offset := place(&batch[i])
		s.seen[partition][offset] = 1
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls = append(s.calls, call{start.Seconds(), time.Since(s.epoch).Seconds(), len(batch)})
	s.delivered += len(batch)
	if s.delivered >= s.due() && s.delivered-len(batch) < s.due() {
		close(s.whole)
	}
	return nil
}

// reach returns, for each partition, the end of the highest message seen.
// Like missing, it reads marks that calls may be setting; a mark is one byte and
// is never cleared.
func (s *sink) reach() (ends []int) {
	for _, seen := range s.seen {
		ends = append(ends, bytes.LastIndexByte(seen, 1)+1)
	}
	return ends
}

// missing counts the messages below ends that have not been seen.
func (s *sink) missing(ends []int) (n int) {
	for partition, end := range ends {
		n += bytes.Count(s.seen[partition][:end], []byte{0})
	}
	return n
}

func (s *sink) snapshot() (calls []call, delivered int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.calls), s.delivered
}

// steady returns the rate and the mean time of a call between two moments. A call
// that crosses an edge counts in proportion, so calls that finish in waves do
// not make the rate depend on where the edges fall.
func steady(calls []call, from, to float64) (rate, mean float64) {
	var messages, count, busy float64
	for _, c := range calls {
		if inside := min(c.End, to) - max(c.Start, from); inside >= 0 {
			share := 1.0
			if c.End > c.Start {
				share = inside / (c.End - c.Start)
			}
			messages, count, busy = messages+share*float64(c.Messages), count+share, busy+inside
		}
	}
	return messages / (to - from), busy / max(count, 1)
}
