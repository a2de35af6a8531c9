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
	latencyGap                   = 10 * time.Millisecond
	latencyWarm, latencyMessages = 300, 3000
)

// runLatency prints the time from before a message is produced to its call. Both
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
	arrived := func(contender string, value []byte) {
		if sent := time.Duration(binary.BigEndian.Uint64(value)); sent > 0 {
			delay := time.Since(epoch) - sent
			mu.Lock()
			defer mu.Unlock()
			delays[contender] = append(delays[contender], delay)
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
	consumers.Go(func() error {
		cfg := kqbatch.Config{Topic: topic, Group: rig.Name(), Offset: "first", OrderedCommit: true, Workers: 1, MinBytes: 1, ChunkSize: 1}
		return kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: brokers}), cfg, kqbatch.ProcessorFunc(func(_ context.Context, msgs []kafka.Message) error {
			arrived("ordered", msgs[0].Value)
			return nil
		}), kqbatch.WithLogger(slog.New(slog.DiscardHandler))).Run(consuming)
	})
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
	if consumers.Wait() != nil || len(delays["ordered"]) != latencyMessages || len(delays["franz-poll"]) != latencyMessages {
		return fmt.Errorf("of %d messages, %d and %d arrived", latencyMessages, len(delays["ordered"]), len(delays["franz-poll"]))
	}
	header(w, "Contender", "Median, ms", "p99, ms")
	for _, contender := range []string{"ordered", "franz-poll"} {
		sorted := slices.Sorted(slices.Values(delays[contender]))
		fmt.Fprintf(w, "| %s | %.2f | %.2f |\n", contender, 1e3*sorted[len(sorted)/2].Seconds(), 1e3*sorted[len(sorted)*99/100].Seconds())
	}
	return nil
}
