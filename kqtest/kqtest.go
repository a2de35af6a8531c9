// Package kqtest runs a processor under a real consumer, over messages in memory. So it is tested
// with its retries, bisection, ordering and dead letters, in milliseconds and with no broker.
package kqtest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/internal/call"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/testhook"
)

// A Result is what a run came to.
type Result struct {
	// Calls has copies of the messages of each call of the processor, in the order in which the calls began.
	Calls [][]kafka.Message
	// Failed has the messages that were given up on, by topic, partition and offset.
	Failed []kqbatch.Failure
	// Err is what Consumer.Run would return: a Fatal error, or a fault of the configuration.
	Err error
}

const (
	// A run in which nothing is settled is over after shortPatience and futileRetries beyond MaxRetry,
	// or else after longPatience beyond what ProcessTimeout allows.
	futileRetries = 100
	shortPatience = time.Second
	longPatience  = 10 * time.Second
)

// Run consumes msgs with p, and returns when each is settled or a Fatal error has stopped the consumer.
// It fails the test, with the cause, if neither can come: as when a message is retried for ever.
// It also fails it if a failed call has changed the bytes of its messages.
//
// Run itself takes the messages that are given up on. A real consumer holds them, unless
// it has an error handler or a place for dead letters.
//
// Under Repeatable, each call that succeeds is made once more, with the same id and with Repeat set, as
// after a crash before its commit. So a sink that ignores the id has every message twice, and a test
// that counts its rows fails. Calls has both. If the repeat fails, that is the call's result.
//
// It fills in what is missing of the topic, the group, and each message's topic and time. A message
// keeps its offset if that is above the one before it in its partition, and otherwise gets the
// next. Pauses before retries, holds of Throttled, and the flush and commit intervals are skipped. A
// dead-letter topic takes every letter. Warnings and errors go to the test's log.
func Run(t testing.TB, cfg kqbatch.Config, p kqbatch.BatchProcessor, msgs []kafka.Message, opts ...kqbatch.Option) Result {
	t.Helper()
	if p == nil {
		t.Fatal("kqtest: the processor is nil")
	}
	topic := "test"
	if len(cfg.Topics) > 0 {
		topic = cfg.Topics[0]
	}
	cfg.Topic = strings.TrimSpace(cmp.Or(cfg.Topic, topic))
	cfg.Group = cmp.Or(cfg.Group, "test")
	cfg.StopAtEnd = false // it would ask a broker, and every run stops at the end
	r := &run{processor: p, logs: logsOf(cfg.Topic, msgs)}
	logger := slog.New(slog.NewTextHandler(r, &slog.HandlerOptions{Level: slog.LevelWarn}))
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{"unused.invalid"}})
	consumer := kqbatch.New(k, cfg, r, append([]kqbatch.Option{kqbatch.WithLogger(logger), testhook.Option[kqbatch.Option](r)}, opts...)...)

	ended := make(chan error, 1)
	go func() { ended <- consumer.Run(context.WithoutCancel(t.Context())) }()
	stuck := r.watch(consumer, cfg, len(msgs), ended)
	stop, cancel := context.WithTimeout(context.Background(), longPatience)
	defer cancel()
	if stuck != nil {
		cancel()
	}
	_ = consumer.Stop(stop) // Run has the same result
	err := <-ended

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.log.Len() > 0 {
		t.Log(&r.log)
	}
	if stuck != nil {
		t.Fatal(stuck)
	}
	if errors.Is(err, testhook.ErrBytesChanged) {
		t.Fatal(err)
	}
	slices.SortFunc(r.failed, func(a, b kqbatch.Failure) int {
		return cmp.Or(partitionOf(a.Message).Compare(partitionOf(b.Message)), cmp.Compare(a.Message.Offset, b.Message.Offset))
	})
	return Result{r.calls, r.failed, err}
}

func partitionOf(m kafka.Message) record.Partition {
	return record.Partition{Topic: m.Topic, ID: int32(m.Partition)}
}

func logsOf(topic string, msgs []kafka.Message) map[record.Partition][]kafka.Message {
	logs := map[record.Partition][]kafka.Message{}
	now := time.Now()
	for _, m := range msgs {
		m.Topic = cmp.Or(m.Topic, topic)
		m.Time = cmp.Or(m.Time, now)
		m.Offset = max(m.Offset, 0)
		log := logs[partitionOf(m)]
		if len(log) > 0 {
			m.Offset = max(m.Offset, log[len(log)-1].Offset+1)
		}
		logs[partitionOf(m)] = append(log, m)
	}
	return logs
}

// A run is the consumer's processor, cluster and log.
type run struct {
	processor kqbatch.BatchProcessor
	logs      map[record.Partition][]kafka.Message

	mu      sync.Mutex
	calls   [][]kafka.Message
	failed  []kqbatch.Failure
	pauses  int
	lastErr error // before a pause
	log     bytes.Buffer
}

// watch returns nil once all is settled or the consumer has ended, and otherwise why that will not be.
func (r *run) watch(consumer *kqbatch.Consumer, cfg kqbatch.Config, messages int, ended chan error) error {
	var (
		retries      = max(cfg.MaxRetry, 0)
		settled      int64
		pausesBefore int
	)
	for since := time.Now(); len(ended) == 0; time.Sleep(200 * time.Microsecond) {
		stats := consumer.Stats()
		r.mu.Lock()
		pauses := r.pauses
		lastErr := r.lastErr
		r.mu.Unlock()
		switch idle := time.Since(since); {
		case stats.Totals.Messages >= int64(messages) && stats.Totals.Rebalances > 0:
			return nil
		case stats.Totals.Messages > settled:
			settled = stats.Totals.Messages
			pausesBefore = pauses
			since = time.Now()
		case idle > shortPatience && pauses-pausesBefore > futileRetries+retries, idle > longPatience+time.Duration(retries+1)*cfg.ProcessTimeout:
			cause := fmt.Sprintf("%d retries have settled none, and the last error was: %v", pauses-pausesBefore, lastErr)
			if pauses == pausesBefore {
				cause = fmt.Sprintf("a call has not returned in %v", idle.Round(time.Second))
			}
			if err := consumer.Healthy(); err != nil {
				cause += "\n" + err.Error()
			}
			for _, h := range stats.Held {
				cause += fmt.Sprintf("\n%s/%d is held at offset %d: %s", h.Topic, h.Partition, h.Offset, h.Reason)
			}
			return fmt.Errorf("kqtest: the run cannot end: %d of %d messages are left; %s", int64(messages)-settled, messages, cause)
		}
	}
	return nil
}

func (r *run) ProcessBatch(ctx context.Context, msgs []kafka.Message) error {
	if _, repeatable := kqbatch.BatchOf(ctx); !repeatable {
		return r.call(ctx, msgs)
	}
	again := deepCopy(msgs)
	err := r.call(ctx, msgs)
	each, named := kqbatch.ErrorsOf(err, again)
	if !named || errors.Join(each...) != nil {
		return err
	}
	batch, _ := call.From(ctx)
	batch.Begin()
	return r.call(ctx, again)
}

func (r *run) call(ctx context.Context, msgs []kafka.Message) error {
	r.mu.Lock()
	r.calls = append(r.calls, deepCopy(msgs))
	r.mu.Unlock()
	return r.processor.ProcessBatch(ctx, msgs)
}

func deepCopy(msgs []kafka.Message) []kafka.Message {
	copies := slices.Clone(msgs)
	for i := range copies {
		m := &copies[i]
		m.Key = bytes.Clone(m.Key)
		m.Value = bytes.Clone(m.Value)
		m.Headers = slices.Clone(m.Headers)
		for j := range m.Headers {
			m.Headers[j].Value = bytes.Clone(m.Headers[j].Value)
		}
	}
	return copies
}

func (r *run) Member(id, workers int) testhook.Member {
	var share []record.Partition
	for i, p := range slices.SortedFunc(maps.Keys(r.logs), record.Partition.Compare) {
		if i%workers == id {
			share = append(share, p)
		}
	}
	return newMember(r.logs, share)
}

// Pause keeps a batch that fails for ever from spinning.
func (r *run) Pause(attempt int, err error) time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pauses++
	r.lastErr = err
	return time.Duration(min(attempt/futileRetries, 5)) * time.Millisecond
}

func (r *run) GaveUp(m kafka.Message, err error, attempts int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failed = append(r.failed, kqbatch.Failure{Message: m, Err: err, Attempts: attempts})
}

// Write keeps the start of the log. A call that hangs may write to it after the test has ended.
func (r *run) Write(line []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.log.Len() < 16<<10 {
		r.log.Write(line)
	}
	return len(line), nil
}
