//go:build !race

package sim

import (
	"slices"
	"time"

	"pgregory.net/rapid"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/sink"
)

const (
	topic = "t"
	// The session outlasts a rebalance, because kfake, unlike Kafka, expires a
	// member that is waiting in JoinGroup. Requests time out after a third of it.
	session = 18 * time.Second
	drain   = 3 * time.Second
	// retention is that of commits, in a plan that is Expiring. No other step leaves a group empty for so long.
	retention    = 3 * time.Minute
	largestChunk = 8
)

type action string

const (
	produce         action = "produce"
	transact        action = "transact"
	join            action = "join"
	leave           action = "leave"
	pause           action = "pause"
	pauseTopic      action = "pause a partition"
	seek            action = "seek"
	revoke          action = "revoke the credentials"
	moveLeaders     action = "move leaders"
	crash           action = "crash"
	cut             action = "cut connections"
	isolate         action = "isolate"
	loseCommits     action = "lose commits"
	loseAnswers     action = "lose commit answers"
	lateCommits     action = "delay commits"
	refuseCommits   action = "refuse commits"
	moveCoordinator action = "move coordinator"
	truncate        action = "truncate"
	recreate        action = "re-create"
	rest            action = "rest past the offsets' retention, then restart"
	erase           action = "erase the group"
	freezeBroker    action = "cut a broker off from the controller"
	silence         action = "silence a connection"
	evictSessions   action = "evict fetch sessions"
	compact         action = "compact the logs"
	expire          action = "delete the start of a log"
)

// gracefulActions end no generation without a drain.
var (
	gracefulActions = []action{produce, produce, transact, join, leave, moveLeaders}
	allActions      = append(gracefulActions[:len(gracefulActions):len(gracefulActions)],
		produce, join, pause, pauseTopic, revoke, crash, crash, cut, isolate, loseCommits, loseAnswers, lateCommits, refuseCommits, moveCoordinator,
		silence, evictSessions)
)

type step struct {
	After  time.Duration
	Action action
	Target int // a consumer or a partition
	Count  int // of messages
	For    time.Duration
	Skip   bool // SkipFinished, for a consumer that joins
}

type plan struct {
	Mode        string
	Graceful    bool
	Stuck       bool // one partition is, from the start until after the first steps
	Rewritten   bool // logs are truncated, and the topic is created again
	Seeks       bool
	Expiring    bool // commits expire
	Erasing     bool // the group is deleted
	Trimmed     bool // by compaction and retention
	Compressed  bool
	MaxMetadata int // if set, the broker's limit
	GiveUps     int // if set, the most in each second
	Partitions  int
	Keys        int
	BufferLen   int
	Flush       time.Duration
	PanicAsErr  bool
	Permit      time.Duration // if set, there is a limiter, which takes so long and sometimes fails
	Config      kqbatch.Config
	Sink        sink.Plan
	Steps       []step
}

func millis(t *rapid.T, label string, choices ...int) time.Duration {
	return time.Duration(rapid.SampledFrom(choices).Draw(t, label)) * time.Millisecond
}

func chance(t *rapid.T, label string, p float64) float64 {
	return rapid.SampledFrom([]float64{0, p / 5, p}).Draw(t, label)
}

func drawPlan(t *rapid.T) plan {
	p := plan{
		Mode:       rapid.SampledFrom([]string{"ordered", "default", "clamped"}).Draw(t, "mode"),
		Graceful:   rapid.IntRange(0, 3).Draw(t, "graceful") == 3,
		Partitions: rapid.IntRange(1, 5).Draw(t, "partitions"),
		Keys:       rapid.SampledFrom([]int{2, 7, 50}).Draw(t, "keys"),
		BufferLen:  rapid.SampledFrom([]int{0, 3, 40}).Draw(t, "buffer"),
		Flush:      millis(t, "flush", 500, 150, 1500),
		PanicAsErr: rapid.Bool().Draw(t, "panic as error"),
		Compressed: rapid.Bool().Draw(t, "compressed"),
	}
	p.Config = kqbatch.Config{
		Topic: topic, Group: "g", SessionTimeout: session, DrainTimeout: drain,
		OrderedCommit: p.Mode == "ordered", ManualCommit: p.Mode == "clamped",
		Offset:       rapid.SampledFrom([]string{"first", "last"}).Draw(t, "offset"),
		Workers:      rapid.IntRange(1, 2).Draw(t, "workers"),
		Processors:   rapid.SampledFrom([]int{4, 1, 2, 8}).Draw(t, "processors"),
		ChunkSize:    rapid.SampledFrom([]int{3, 1, largestChunk}).Draw(t, "chunk"),
		ChunkBytes:   rapid.SampledFrom([]int{0, 30}).Draw(t, "chunk bytes"),
		CommitWindow: rapid.SampledFrom([]int{16, 1, 2, 5, 64}).Draw(t, "window"),
		BufferBytes:  rapid.SampledFrom([]int{0, 600, 5000}).Draw(t, "bytes"),
		MaxRetry:     rapid.SampledFrom([]int{kqbatch.RetryForever, 0, 2}).Draw(t, "retries"),
		Ordering:     kqbatch.Ordering(rapid.IntRange(0, 2).Draw(t, "ordering")),
		Rebalance:    kqbatch.Rebalance(rapid.IntRange(0, 2).Draw(t, "protocol")),
		BatchBy:      kqbatch.BatchBy(rapid.IntRange(0, 2).Draw(t, "batch by")),
		SkipFinished: rapid.Bool().Draw(t, "skip"),
		Adaptive:     rapid.Bool().Draw(t, "adaptive"),
		ReuseBuffers: rapid.Bool().Draw(t, "reuse"),
	}
	p.Sink = sink.Plan{
		Seed: rapid.Uint64().Draw(t, "seed"), Latency: millis(t, "latency", 20, 0, 50),
		Poison: chance(t, "poison", 0.1), Unnamed: rapid.Bool().Draw(t, "bisect"), Handler: rapid.Bool().Draw(t, "handler"),
	}
	actions := gracefulActions
	if p.Graceful {
		// A hot key can need a whole buffer of batches in a row to drain.
		p.Sink.Latency = min(p.Sink.Latency, 20*time.Millisecond)
	} else {
		actions = allActions
		p.Sink.Stragglers, p.Sink.Straggle = chance(t, "stragglers", 0.2), millis(t, "straggle", 800, 5000, 20000)
		p.Sink.Errors, p.Sink.Panics, p.Sink.Partial = chance(t, "errors", 0.3), chance(t, "panics", 0.1), chance(t, "partial", 0.1)
		p.Sink.Deaf = rapid.Bool().Draw(t, "deaf")
		p.Config.ProcessTimeout = millis(t, "timeout", 0, 1000)
		p.Sink.Throttles, p.Permit = chance(t, "throttles", 0.1), millis(t, "limiter", 0, 0, 1, 60)
	}
	p.Stuck = !p.Graceful && p.Mode != "clamped" && rapid.IntRange(0, 3).Draw(t, "stuck") == 3
	if p.Stuck {
		// Within the limits of the guarantee, and with no call that is slow for a reason of its own.
		p.Partitions, p.Config.CommitWindow, p.Config.BufferBytes = max(p.Partitions, 2), 8*p.Config.Processors, 0
		p.Config.MaxRetry, p.Sink.Stragglers, p.Sink.Panics, p.Sink.Errors = kqbatch.RetryForever, 0, 0, min(p.Sink.Errors, 0.06)
		p.Sink.Throttles, p.Permit = 0, min(p.Permit, time.Millisecond)
		p.Sink.StuckWhole = p.Config.BatchBy == kqbatch.PerPartition
	}
	// Under "last", a topic that is created again while no member runs is rightly skipped.
	p.Rewritten = !p.Graceful && p.Config.Offset == "first" && rapid.Bool().Draw(t, "rewritten")
	if p.Rewritten {
		actions = append(slices.Clip(actions), truncate, truncate, truncate, recreate, recreate)
	}
	p.Seeks = !p.Graceful && !p.Rewritten && rapid.Bool().Draw(t, "seeks")
	if p.Seeks {
		actions = append(slices.Clip(actions), seek, seek, seek)
	}
	if !p.Graceful && !p.Rewritten {
		actions = append(slices.Clip(actions), freezeBroker)
	}
	p.Erasing = !p.Graceful && !p.Rewritten && !p.Seeks && rapid.Bool().Draw(t, "erasing")
	if p.Erasing {
		actions = append(slices.Clip(actions), erase, erase)
	}
	p.Expiring = !p.Rewritten && rapid.IntRange(0, 4).Draw(t, "expiring") == 4
	if p.Expiring {
		actions = append(slices.Clip(actions), rest)
	}
	if !p.Sink.Handler {
		p.Config.CrashLimit = rapid.IntRange(0, 2).Draw(t, "crash limit")
	}
	if !p.Graceful && !p.Stuck {
		p.GiveUps = rapid.SampledFrom([]int{0, 0, 10}).Draw(t, "give-ups")
	}
	p.Sink.Bare = !p.Graceful && !p.Stuck && rapid.IntRange(0, 3).Draw(t, "no failure settings") == 3
	if p.Sink.Bare {
		p.Config.MaxRetry, p.Config.ProcessTimeout, p.Config.CrashLimit, p.GiveUps, p.PanicAsErr = 0, 0, 0, 0, false
	}
	if rapid.IntRange(0, 2).Draw(t, "repeatable") >= 3-*repeatable {
		actions = slices.Concat(actions, p.drawRepeatable(t))
	}
	p.Steps = rapid.SliceOfN(rapid.Custom(func(t *rapid.T) step {
		return step{
			After: millis(t, "after", 0, 10, 40, 300, 1200, 4000), Action: rapid.SampledFrom(actions).Draw(t, "action"),
			Target: rapid.IntRange(0, 11).Draw(t, "target"), Count: rapid.SampledFrom([]int{20, 1, 5, 60}).Draw(t, "count"),
			For:  millis(t, "for", 500, 7000, 2500, 21000),
			Skip: p.Config.SkipFinished != (rapid.IntRange(0, 4).Draw(t, "odd one out") == 4),
		}
	}), 4, 24).Draw(t, "steps")
	return p
}
