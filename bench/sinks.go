package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2"
	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"
	"github.com/segmentio/kafka-go"
	"gocloud.dev/blob"
	_ "gocloud.dev/blob/s3blob"
	"golang.org/x/sync/errgroup"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqblob"
	"github.com/kqbatch/kqbatch/kqclickhouse"
	"github.com/kqbatch/kqbatch/test/rig"
)

const (
	sinkProcessors = 4
	sinkChunk      = 16_000
)

var sinkData = dataset{Name: "lz4", Partitions: 6, Messages: 4_500_000, Codec: "lz4"}

func sinkConfig(repeatable bool) kqbatch.Config {
	return kqbatch.Config{
		Topic: sinkData.topic(), Group: rig.Name(), Offset: "first", Repeatable: repeatable, BatchBy: kqbatch.PerPartition,
		Workers: 1, Processors: sinkProcessors, ChunkSize: sinkChunk, BufferBytes: 256 << 20,
	}
}

// A rival is one side of a pair, which returns its rate.
type rival struct {
	name string
	run  func() (float64, error)
}

// runSinks prints what exactly once costs into an object store and into ClickHouse.
func runSinks(ctx context.Context, w io.Writer, brokers []string) error {
	if err := sinkData.fill(ctx, brokers); err != nil {
		return err
	}
	header(w, "Contender", "Messages/s", "Spread", "Rate ÷ that above")
	return errors.Join(
		withServer(rig.S3, func(s *rig.Server) error { return runBlob(ctx, w, brokers, s) }),
		withServer(rig.ClickHouse, func(s *rig.Server) error { return runClickHouse(ctx, w, brokers, s) }))
}

func withServer(build func() (*rig.Server, error), run func(*rig.Server) error) error {
	server, err := build()
	if err != nil {
		return err
	}
	defer server.Close()
	if err := server.Start(); err != nil {
		return err
	}
	return run(server)
}

func comparePair(w io.Writer, base, ours rival) error {
	pair := []rival{base, ours}
	all := results{}
	for round := range *rounds {
		for i := range pair {
			r := pair[(i+round)%2]
			perSecond, err := r.run()
			if err != nil {
				return fmt.Errorf("%s: %w", r.name, err)
			}
			all[[2]string{"", r.name}] = append(all[[2]string{"", r.name}], sample{Rate: perSecond})
		}
	}
	for _, r := range pair {
		perSecond, spread := all.figures("", r.name, rate)
		fmt.Fprintf(w, "| %s | %.0f | %.1f %% | %s |\n", r.name, perSecond, 100*spread, all.paired("", r.name, base.name, rate))
	}
	return nil
}

func runBlob(ctx context.Context, w io.Writer, brokers []string, s3 *rig.Server) error {
	for _, variable := range rig.S3Env {
		name, value, _ := strings.Cut(variable, "=")
		if err := os.Setenv(name, value); err != nil {
			return err
		}
	}
	bucket, err := blob.OpenBucket(ctx, rig.BucketURL(s3))
	if err != nil {
		return err
	}
	defer bucket.Close()
	for _, format := range []kqblob.Format{kqblob.JSONLines(), kqblob.Parquet()} {
		err := comparePair(w,
			rival{"encoding and uploading alone, " + format.Extension, func() (float64, error) { return uploadAlone(ctx, brokers, bucket, format) }},
			rival{"kqblob, " + format.Extension, func() (float64, error) { return timed(ctx, brokers, sinkConfig(true), kqblob.New(bucket, format)) }})
		if err != nil {
			return err
		}
	}
	return nil
}

// uploadAlone writes batches that are in memory, over and over, with no condition.
func uploadAlone(ctx context.Context, brokers []string, bucket *blob.Bucket, format kqblob.Format) (float64, error) {
	batches, err := someBatches(ctx, brokers)
	if err != nil {
		return 0, err
	}
	var (
		mu        sync.Mutex
		calls     []call
		uploaders errgroup.Group
	)
	epoch := time.Now()
	for _, msgs := range batches {
		uploaders.Go(func() error {
			for start := time.Since(epoch); start < 5*time.Second; start = time.Since(epoch) {
				writer, err := bucket.NewWriter(ctx, rig.Name(), &blob.WriterOptions{ContentType: format.ContentType})
				if err != nil {
					return err
				}
				if err := errors.Join(format.Write(ctx, writer, msgs), writer.Close()); err != nil {
					return err
				}
				mu.Lock()
				calls = append(calls, call{start.Seconds(), time.Since(epoch).Seconds(), len(msgs)})
				mu.Unlock()
			}
			return nil
		})
	}
	err = uploaders.Wait()
	perSecond, _ := steady(calls, 1, 5)
	return perSecond, err
}

// someBatches reads a batch for each processor.
func someBatches(ctx context.Context, brokers []string) (batches [][]kafka.Message, err error) {
	var mu sync.Mutex
	ctx, stop := context.WithTimeout(ctx, time.Minute)
	defer stop()
	err = kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: brokers}), sinkConfig(false), kqbatch.ProcessorFunc(func(_ context.Context, msgs []kafka.Message) error {
		mu.Lock()
		defer mu.Unlock()
		if len(batches) < sinkProcessors {
			batches = append(batches, msgs)
		} else {
			stop()
		}
		return nil
	}), kqbatch.WithLogger(slog.New(slog.DiscardHandler))).Run(ctx)
	return batches, err
}

func appendMessages(_ context.Context, block driver.Batch, msgs []kafka.Message) error {
	for _, m := range msgs {
		if err := block.Append(int32(m.Partition), m.Offset, m.Value); err != nil {
			return err
		}
	}
	return nil
}

func runClickHouse(ctx context.Context, w io.Writer, brokers []string, server *rig.Server) error {
	conn, err := clickhouse.Open(&clickhouse.Options{Protocol: clickhouse.HTTP, Addr: []string{server.Addr}})
	if err != nil {
		return err
	}
	defer conn.Close()
	into := func(table string, cfg kqbatch.Config, p kqbatch.BatchProcessor) (float64, error) {
		if err := conn.Exec(ctx, "CREATE OR REPLACE TABLE events "+table); err != nil {
			return 0, err
		}
		return timed(ctx, brokers, cfg, p)
	}
	plain := kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
		block, err := conn.PrepareBatch(clickhouse.Context(ctx, clickhouse.WithSettings(clickhouse.Settings{"async_insert": 0})), "INSERT INTO events")
		if err != nil {
			return err
		}
		return errors.Join(appendMessages(ctx, block, msgs), block.Send())
	})
	const (
		columns = "(part Int32, position Int64, value String"
		engine  = ") ENGINE = MergeTree ORDER BY (part, position)"
		exact   = columns + ", batch_id String MATERIALIZED getSetting('insert_deduplication_token')" + engine + " SETTINGS non_replicated_deduplication_window = 10000"
	)
	return comparePair(w,
		rival{"the same inserts with no token", func() (float64, error) { return into(columns+engine, sinkConfig(false), plain) }},
		rival{"kqclickhouse", func() (float64, error) {
			return into(exact, sinkConfig(true), kqclickhouse.New(conn, "events", appendMessages))
		}})
}
