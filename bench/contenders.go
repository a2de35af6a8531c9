package main

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"slices"
	"time"

	"github.com/IBM/sarama"
	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/sync/errgroup"

	"github.com/kqbatch/kqbatch"
)

// flush is every batcher's longest wait for a partial batch.
const flush = 100 * time.Millisecond

// contenders consume a job's topic into the sink until the process exits.
var contenders = map[string]func(job, *sink) error{
	"ordered":           ours(kqbatch.Config{OrderedCommit: true}),
	"ordered-reuse":     ours(kqbatch.Config{OrderedCommit: true, ReuseBuffers: true}),
	"ordered-window":    ours(kqbatch.Config{OrderedCommit: true, CommitWindow: 4096}),
	"ordered-skip":      ours(kqbatch.Config{OrderedCommit: true, SkipFinished: true}),
	"ordered-key":       ours(kqbatch.Config{OrderedCommit: true, Ordering: kqbatch.ByKey}),
	"ordered-key-skip":  ours(kqbatch.Config{OrderedCommit: true, Ordering: kqbatch.ByKey, SkipFinished: true}),
	"ordered-partition": ours(kqbatch.Config{OrderedCommit: true, Ordering: kqbatch.ByPartition}),
	"repeatable":        ours(kqbatch.Config{Repeatable: true}),
	"default":           ours(kqbatch.Config{}),
	"clamped":           ours(kqbatch.Config{ManualCommit: true}),

	"kafka-go":           kafkaGoReader,
	"sarama":             saramaGroup,
	"kafka-go-x6":        kafkaGoReaders,
	"franz-poll":         franzPoll(false, true),
	"franz-pools":        franzPoll(true, true),
	"franz-default":      franzPoll(false, false),
	"franz-wait-all":     franzWaitAll(1),
	"franz-wait-all-x8":  franzWaitAll(8),
	"franz-wait-all-x32": franzWaitAll(32),
}

func placeMessage(m *kafka.Message) (int, int64) { return m.Partition, m.Offset }
func placeRecord(r **kgo.Record) (int, int64)    { return int((*r).Partition), (*r).Offset }

func ours(cfg kqbatch.Config) func(job, *sink) error {
	return func(j job, s *sink) error {
		cfg.Topic, cfg.Group, cfg.Offset, cfg.Workers, cfg.Processors, cfg.ChunkSize = j.Topic, j.Group, "first", max(j.Workers, 1), j.Processors, j.Chunk
		cfg.MaxRetry, cfg.RetryInterval = kqbatch.RetryForever, int(stuckTime.Seconds())
		if j.Stuck == "hangs" {
			cfg.BatchBy, cfg.ProcessTimeout = kqbatch.PerPartition, stuckTime
		}
		if j.Copy { // as the tuning page has it
			cfg.BufferBytes = max(64<<20, 20<<20+2*j.Processors*j.Chunk*(100+184))
		}
		consumer := kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: j.Brokers, Dial: j.dial}), cfg,
			kqbatch.ProcessorFunc(func(_ context.Context, msgs []kafka.Message) error {
				return try(s, msgs, placeMessage)
			}), kqbatch.WithFlushInterval(flush), kqbatch.WithLogger(slog.New(slog.DiscardHandler)))
		s.ours.Store(consumer)
		return consumer.Run(context.Background())
	}
}

// kafkaGoReader commits in the background, which is the Reader's fast setting.
func kafkaGoReader(j job, s *sink) error {
	reader := kafka.NewReader(kafka.ReaderConfig{
		Brokers: j.Brokers, Topic: j.Topic, GroupID: j.Group, StartOffset: kafka.FirstOffset, Dialer: &kafka.Dialer{DialFunc: j.dial},
		MinBytes: 1024, MaxBytes: 10 << 20, MaxWait: 500 * time.Millisecond, QueueCapacity: max(4096, j.Chunk), CommitInterval: time.Second,
	})
	for batch := make([]kafka.Message, 0, s.Chunk); ; batch = batch[:0] {
		ctx, cancel := context.WithTimeout(context.Background(), flush)
		for len(batch) < j.Chunk {
			m, err := reader.FetchMessage(ctx)
			if err != nil {
				break
			}
			batch = append(batch, m)
		}
		cancel()
		if len(batch) == 0 {
			continue
		}
		write(s, batch, placeMessage)
		if err := reader.CommitMessages(context.Background(), batch...); err != nil {
			return err
		}
	}
}

// kafkaGoReaders has a Reader for each partition.
func kafkaGoReaders(j job, s *sink) error {
	failed := make(chan error, j.Data.Partitions)
	for range j.Data.Partitions {
		go func() { failed <- kafkaGoReader(j, s) }()
	}
	return <-failed
}

type saramaDialer struct{ job }

func (d saramaDialer) Dial(network, address string) (net.Conn, error) {
	return d.dial(context.Background(), network, address)
}

func saramaGroup(j job, s *sink) error {
	cfg := sarama.NewConfig()
	cfg.Version, cfg.ChannelBufferSize = sarama.V3_6_0_0, max(4096, j.Chunk)
	cfg.Consumer.Offsets.Initial, cfg.Consumer.Fetch.Default = sarama.OffsetOldest, j.partitionBytes()
	cfg.Net.Proxy.Enable, cfg.Net.Proxy.Dialer = j.Proxy != "", saramaDialer{j}
	group, err := sarama.NewConsumerGroup(j.Brokers, j.Group, cfg)
	for err == nil {
		err = group.Consume(context.Background(), []string{j.Topic}, saramaBatcher{s})
	}
	return err
}

// A saramaBatcher runs one batch at a time for each partition.
type saramaBatcher struct{ *sink }

func (saramaBatcher) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (saramaBatcher) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (b saramaBatcher) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	batch, timer := make([]*sarama.ConsumerMessage, 0, b.Chunk), time.NewTimer(flush)
	for {
		select {
		case m, ok := <-claim.Messages():
			if !ok {
				return nil
			}
			batch = append(batch, m)
			if len(batch) < b.Chunk {
				continue
			}
		case <-timer.C:
		}
		if len(batch) > 0 {
			write(b.sink, batch, func(m **sarama.ConsumerMessage) (int, int64) { return int((*m).Partition), (*m).Offset })
			session.MarkMessage(batch[len(batch)-1], "")
		}
		batch = batch[:0]
		timer.Reset(flush)
	}
}

// partitionBytes is the peers' fetch size for a partition: kqbatch's share or more.
func (j job) partitionBytes() int32 { return max(12<<20/int32(j.Data.Partitions), 1<<20) }

func franzClient(j job, opts ...kgo.Opt) (*kgo.Client, error) {
	return kgo.NewClient(append(opts, kgo.SeedBrokers(j.Brokers...), kgo.Dialer(j.dial), kgo.ConsumeTopics(j.Topic), kgo.ConsumerGroup(j.Group))...)
}

// franzPoll is its poll loop, with automatic commits.
func franzPoll(pooled, tuned bool) func(job, *sink) error {
	return func(j job, s *sink) error {
		var opts []kgo.Opt
		if tuned {
			opts = append(opts, kgo.FetchMaxBytes(12<<20), kgo.FetchMaxPartitionBytes(j.partitionBytes()))
		}
		if pooled {
			opts = append(opts, kgo.WithPools(&franzPools{}))
		}
		client, err := franzClient(j, opts...)
		for err == nil {
			fetches := client.PollFetches(context.Background())
			fetches.EachPartition(func(p kgo.FetchTopicPartition) {
				for chunk := range slices.Chunk(p.Records, j.Chunk) {
					write(s, chunk, placeRecord)
				}
			})
			if pooled {
				fetches.EachRecord((*kgo.Record).Recycle)
			}
			err = fetches.Err()
		}
		return err
	}
}

// franzWaitAll is the usual safe pattern: poll rounds × Processors chunks, run
// Processors of them at a time, wait for all, commit.
func franzWaitAll(rounds int) func(job, *sink) error {
	return func(j job, s *sink) error {
		// A fetch must hold whole polls.
		client, err := franzClient(j, kgo.DisableAutoCommit(), kgo.BlockRebalanceOnPoll(), kgo.FetchMaxPartitionBytes(32<<20/int32(j.Data.Partitions)))
		for err == nil {
			fetches := client.PollRecords(context.Background(), rounds*j.Processors*j.Chunk)
			var calls errgroup.Group
			calls.SetLimit(j.Processors)
			for chunk := range slices.Chunk(fetches.Records(), j.Chunk) {
				calls.Go(func() error { write(s, chunk, placeRecord); return nil })
			}
			err = errors.Join(calls.Wait(), fetches.Err(), client.CommitUncommittedOffsets(context.Background()))
			client.AllowRebalance()
		}
		return err
	}
}
