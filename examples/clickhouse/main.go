// Command clickhouse inserts a topic of Avro events into ClickHouse, exactly once. Set APP_BROKERS,
// APP_TOPIC, APP_GROUP, APP_DEAD_LETTER_TOPIC, APP_REGISTRY to the schema registry's URL, and
// APP_CLICKHOUSE to a DSN such as clickhouse://localhost:9000.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2"
	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"
	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqclickhouse"
)

const table = `CREATE TABLE IF NOT EXISTS events (
	id Int64, user String, at DateTime64(3),
	batch_id String MATERIALIZED getSetting('insert_deduplication_token')
) ENGINE = MergeTree PARTITION BY toYYYYMM(at) ORDER BY (user, at)
SETTINGS non_replicated_deduplication_window = 10000`

// An event may have been written with any schema that has these fields.
type event struct {
	ID   int64  `avro:"id"`
	User string `avro:"user"`
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	cfg := kqbatch.Config{Offset: "first", Repeatable: true, Workers: 1, Processors: 4, ChunkSize: 100_000, ChunkBytes: 16 << 20, ProcessTimeout: time.Minute}
	if err := cfg.LoadEnv("APP"); err != nil {
		return err
	}
	options, err := clickhouse.ParseDSN(os.Getenv("APP_CLICKHOUSE"))
	if err != nil { // whose text may have the password
		return errors.New("APP_CLICKHOUSE wants a DSN such as clickhouse://localhost:9000")
	}
	conn, err := clickhouse.Open(options)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.Exec(ctx, table); err != nil {
		return fmt.Errorf("creating the table: %w", err)
	}
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{os.Getenv("APP_BROKERS")}})
	return kqbatch.New(k, cfg, newSink(conn, &registry{url: os.Getenv("APP_REGISTRY")})).Run(ctx)
}

func newSink(conn driver.Conn, schemas *registry) *kqclickhouse.Sink {
	return kqclickhouse.New(conn, "events", func(ctx context.Context, block driver.Batch, msgs []kafka.Message) error {
		return kqbatch.DecodeWith(schemas.decode, func(_ context.Context, events []kqbatch.Decoded[event]) error {
			for _, e := range events {
				if err := block.Append(e.Value.ID, e.Value.User, e.Message.Time); err != nil {
					return err
				}
			}
			return nil
		}).ProcessBatch(ctx, msgs)
	})
}
