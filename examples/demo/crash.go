package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
)

const (
	crashes  = 4
	lifetime = 400 * time.Millisecond // of each consumer, from its first call
	// The sink has written a batch this long before it answers.
	answerTime = 100 * time.Millisecond
)

// An idSink ignores a batch whose id it has had, as ClickHouse or an object store can.
type idSink struct {
	mu      sync.Mutex
	ids     map[string]bool
	offsets map[int64]bool
	rows    int
	calls   int
}

func (s *idSink) ProcessBatch(ctx context.Context, msgs []kafka.Message) error {
	id := fmt.Sprint(msgs[0].Offset, "-", msgs[len(msgs)-1].Offset) // the obvious id, which a replay changes
	if batch, ok := kqbatch.BatchOf(ctx); ok {
		id = batch.ID
	}
	defer time.Sleep(answerTime)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls++
	if s.ids[id] {
		return nil
	}
	s.ids[id] = true
	s.rows += len(msgs)
	for _, m := range msgs {
		s.offsets[m.Offset] = true
	}
	return nil
}

func (s *idSink) counts() (calls, distinct, rows int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.calls, len(s.offsets), s.rows
}

// showCrashes crashes a consumer of an empty topic several times while messages arrive, and prints what the sink then has.
func showCrashes(ctx context.Context, out io.Writer, addrs []string, topic string, repeatable bool) error {
	cfg := kqbatch.Config{Topic: topic, Group: topic, Offset: "first", InstanceID: "demo", Workers: 1, MinBytes: 1, OrderedCommit: true, Repeatable: repeatable}
	s := &idSink{ids: map[string]bool{}, offsets: map[int64]bool{}}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	stopTraffic := trickle(ctx, kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: addrs}).NewProducer(topic))
	var err error
	for range crashes {
		before, _, _ := s.counts()
		err = errors.Join(err, liveUntil(ctx, addrs, cfg, s, func() bool {
			calls, _, _ := s.counts()
			if calls > before {
				time.Sleep(lifetime)
			}
			return calls > before
		}))
	}
	sent, sendErr := stopTraffic()
	err = errors.Join(err, sendErr, liveUntil(ctx, addrs, cfg, s, func() bool {
		_, distinct, _ := s.counts()
		return distinct >= sent
	}))
	if err != nil {
		return err
	}
	_, distinct, rows := s.counts()
	name := map[bool]string{false: "ids made of offsets", true: "Repeatable"}[repeatable]
	fmt.Fprintf(out, "%-19s %5d messages, %d lost, %d duplicates\n", name, sent, sent-distinct, rows-distinct)
	if repeatable && rows > distinct {
		return errors.New("messages were written twice")
	}
	return nil
}

// trickle sends a few messages each millisecond, until it is stopped.
func trickle(ctx context.Context, producer *kqbatch.Producer) (stop func() (sent int, err error)) {
	var (
		sending sync.WaitGroup
		sent    int
		err     error
	)
	live, cancel := context.WithCancel(ctx)
	sending.Go(func() {
		for msgs := make([]kafka.Message, 3); live.Err() == nil && err == nil; time.Sleep(time.Millisecond) {
			err = producer.Send(ctx, msgs...)
			sent += len(msgs)
		}
	})
	return func() (int, error) {
		cancel()
		sending.Wait()
		return sent, errors.Join(err, producer.Close())
	}
}

// liveUntil runs a consumer, and then crashes it: it loses its connections, and gets no time to drain.
func liveUntil(ctx context.Context, addrs []string, cfg kqbatch.Config, s *idSink, done func() bool) error {
	alive, crash := context.WithCancel(ctx)
	defer crash()
	dial := func(_ context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(alive, network, address)
		if err == nil {
			context.AfterFunc(alive, func() { _ = conn.Close() })
		}
		return conn, err
	}
	consumer := kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: addrs, Dial: dial}), cfg, s,
		kqbatch.WithFlushInterval(sinkTime), kqbatch.WithLogger(slog.New(slog.DiscardHandler)))
	if err := consumer.Start(ctx); err != nil {
		return err
	}
	for ctx.Err() == nil && !done() {
		time.Sleep(10 * time.Millisecond)
	}
	crash()
	_ = consumer.Stop(alive) // which reports the crash
	return ctx.Err()
}
