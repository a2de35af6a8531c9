//go:build unix

package core

import (
	"encoding/binary"
	"flag"
	"fmt"
	"runtime"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"

	"github.com/kqbatch/kqbatch/internal/buffer"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/retry"
	"github.com/kqbatch/kqbatch/internal/sched"
	"github.com/kqbatch/kqbatch/internal/source"
)

var cost = flag.Bool("cost", false, "run TestCostIsFlat, which needs an idle machine")

// A job is the same work at any scale. Each partition gets its messages in blocks of one size.
type job struct {
	Config
	partitions, blocks, perBlock int
	failHalf                     bool // of each first call
}

// cpuPerMessage runs a job until it has done a million messages, with a sink and a broker that cost nothing.
func (j job) cpuPerMessage() float64 {
	var spent time.Duration
	messages := 0
	for messages < 1_000_000 {
		blocks := j.makeBlocks()
		runtime.GC()
		before := cpuTime()
		messages += j.run(blocks)
		spent += cpuTime() - before
	}
	return float64(spent) / float64(messages)
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		panic(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func (j job) makeBlocks() (blocks []*record.Block) {
	msgs := make([]kafka.Message, j.perBlock)
	for n := range j.blocks {
		for id := range j.partitions {
			for i := range msgs {
				msgs[i] = kafka.Message{Offset: int64(n*j.perBlock + i), Key: binary.BigEndian.AppendUint64(nil, uint64(n*j.perBlock+i))}
			}
			block := record.BlockOf(record.Partition{Topic: "t", ID: int32(id)}, msgs[0].Offset, msgs)
			block.Stream = uint64(id + 1)
			blocks = append(blocks, block)
		}
	}
	return blocks
}

// run takes a turn after each event, and answers one call in each turn.
func (j job) run(blocks []*record.Block) (messages int) {
	w := newWorld(plan{Config: j.Config})
	c := w.core
	for id := range int32(j.partitions) {
		c.Open(w.now, source.Start{Position: source.Position{Partition: record.Partition{Topic: "t", ID: id}}, JustCommitted: true})
	}
	messages = len(blocks) * j.perBlock
	var calls []Call
	for c.totals.Messages < int64(messages) {
		switch {
		case len(blocks) > 0:
			c.Fetched(w.now, blocks[0])
			blocks = blocks[1:]
		case len(calls) > 0:
			c.Returned(w.now, calls[0].Batch, j.answer(calls[0]))
			calls = calls[1:]
		default:
			w.now = w.now.Add(time.Second)
		}
		ready := w.turn(func(*Batch) {})
		calls = append(calls, ready.Calls...)
		for _, backoff := range ready.Backoffs {
			c.RetryAfter(w.now, backoff.Batch, 0)
		}
		if ready.Commit != nil {
			c.Committed(w.now, make([]source.CommitResult, len(ready.Commit)))
		}
	}
	return messages
}

// answer builds the messages, as a worker does for each call.
func (j job) answer(call Call) Result {
	msgs := buffer.Messages(call.Runs)
	if !j.failHalf || call.Attempt > 1 {
		return succeeded
	}
	res := failed(retry.Fault{Err: errSink})
	res.Each = make([]retry.Fault, len(msgs))
	for i := 0; i < len(msgs); i += 2 {
		res.Each[i].Err = errSink
	}
	return res
}

func TestCostIsFlat(t *testing.T) {
	if !*cost {
		t.Skip("make cost")
	}
	base := func(chunkSize int, change func(*Config)) Config {
		cfg := Config{
			CommitAtOnce: true, ChunkSize: chunkSize, Processors: 10, Window: 320, BufferLen: 10 * chunkSize, BufferBytes: 1 << 30,
			FlushInterval: time.Second, StallTimeout: time.Hour, Policy: retry.Policy{MaxRetry: -1},
		}
		if change != nil {
			change(&cfg)
		}
		return cfg
	}
	for _, row := range []struct {
		name string
		at   func(scale int) job
	}{
		{"batches of 500 and 5,000", func(n int) job { return job{base(500*n, nil), 1, 500, 2000, false} }},
		{"the same, ByKey", func(n int) job {
			return job{base(500*n, func(c *Config) { c.Order = resume.ByKey }), 1, 500, 2000, false}
		}},
		{"5,000 and 50,000 failures in a batch", func(n int) job { return job{base(10_000*n, nil), 1, 100, 2000, true} }},
		{"the same, SkipFinished", func(n int) job {
			return job{base(10_000*n, func(c *Config) { c.SkipFinished = true }), 1, 100, 2000, true}
		}},
		{"150 messages join up to 21,000 and 210,000 that wait, ChunkBytes", func(n int) job {
			return job{base(1_000_000, func(c *Config) { c.ChunkBytes = 1 << 30 }), 1, 140 * n, 150, false}
		}},
		{"20 messages on each of 300 and 3,000 partitions", func(n int) job { return job{base(200, nil), 300 * n, 1, 20, false} }},
		{"the same, PerPartition", func(n int) job {
			return job{base(200, func(c *Config) { c.Scope, c.BufferLen = sched.PerPartition, 100_000 }), 300 * n, 1, 20, false}
		}},
	} {
		var small, large []float64
		for range 3 {
			small, large = append(small, row.at(1).cpuPerMessage()), append(large, row.at(10).cpuPerMessage())
		}
		slices.Sort(small)
		slices.Sort(large)
		fmt.Printf("| %s | %.0f | %.0f | %.2f |\n", row.name, small[1], large[1], large[1]/small[1])
		assert.LessOrEqual(t, large[1]/small[1], 1.5, row.name)
	}
}
