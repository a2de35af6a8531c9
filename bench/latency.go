package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/sync/errgroup"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
)

const (
	oneCommit                    = "one commit of repeatable"
	latencyGap                   = 10 * time.Millisecond
	latencyWarm, latencyMessages = 300, 3000
)

// runLatency prints the time from before a message is produced to its call. All
// consumers read the same messages at the same time, in groups of their own.
func runLatency(ctx context.Context, w io.Writer, brokers []string) error {
	topic, epoch := rig.Name(), time.Now()
	producer, err := kgo.NewClient(kgo.SeedBrokers(brokers...), kgo.DefaultProduceTopic(topic), kgo.ProducerLinger(0), kgo.RecordPartitioner(kgo.RoundRobinPartitioner()))
	if err != nil {
		return err
	}
	defer producer.Close()
	if err := rig.CreateTopic(ctx, kadm.NewClient(producer), topic, 6); err != nil {
		return err
	}
	peer, err := kgo.NewClient(kgo.SeedBrokers(brokers...), kgo.ConsumeTopics(topic), kgo.ConsumerGroup(rig.Name()))
	if err != nil {
		return err
	}
	defer peer.Close()
	var (
		mu        sync.Mutex
		delays    = map[string][]time.Duration{}
		consumers errgroup.Group
	)
	record := func(contender string, delay time.Duration) {
		mu.Lock()
		defer mu.Unlock()
		delays[contender] = append(delays[contender], delay)
	}
	arrived := func(contender string, value []byte) {
		if sent := time.Duration(binary.BigEndian.Uint64(value)); sent > 0 {
			record(contender, time.Since(epoch)-sent)
		}
	}
	consuming, stop := context.WithCancel(ctx)
	defer stop()
	consumers.Go(func() error {
		for consuming.Err() == nil {
			peer.PollFetches(consuming).EachRecord(func(r *kgo.Record) { arrived("franz-poll", r.Value) })
		}
		return nil
	})
	for _, contender := range []string{"ordered", "repeatable"} {
		cfg := kqbatch.Config{Topic: topic, Group: rig.Name(), Offset: "first", OrderedCommit: true, Workers: 1, MinBytes: 1, ChunkSize: 1, Repeatable: contender == "repeatable"}
		consumer := kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: brokers}), cfg, kqbatch.ProcessorFunc(func(_ context.Context, msgs []kafka.Message) error {
			arrived(contender, msgs[0].Value)
			return nil
		}), kqbatch.WithLogger(slog.New(slog.DiscardHandler)), kqbatch.WithHooks(kqbatch.Hooks{OnCommit: func(c kqbatch.CommitEvent) {
			if cfg.Repeatable {
				record(oneCommit, c.Duration)
			}
		}}))
		consumers.Go(func() error { return consumer.Run(consuming) })
	}
	ticks := time.NewTicker(latencyGap)
	defer ticks.Stop()
	for i := range latencyWarm + latencyMessages {
		value := make([]byte, 100)
		<-ticks.C
		if i >= latencyWarm {
			binary.BigEndian.PutUint64(value, uint64(time.Since(epoch)))
		}
		if err := producer.ProduceSync(ctx, &kgo.Record{Value: value}).FirstErr(); err != nil {
			return err
		}
	}
	time.Sleep(time.Second)
	stop()
	if err := consumers.Wait(); err != nil {
		return err
	}
	header(w, "Contender", "Median, ms", "p99, ms")
	for _, contender := range []string{"ordered", "franz-poll", "repeatable", oneCommit} {
		if n := len(delays[contender]); n != latencyMessages && contender != oneCommit {
			return fmt.Errorf("%s has had %d of %d messages", contender, n, latencyMessages)
		}
		sorted := slices.Sorted(slices.Values(delays[contender]))
		fmt.Fprintf(w, "| %s | %.2f | %.2f |\n", contender, 1e3*sorted[len(sorted)/2].Seconds(), 1e3*sorted[len(sorted)*99/100].Seconds())
	}
	return nil
}
