package kqpg_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"os"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqpg"
)

func ExampleSQL() {
	statements := kqpg.SQL("kafka") // for a migration of your own
	fmt.Println(strings.Contains(statements, `CREATE TABLE IF NOT EXISTS "kafka".kqpg_claims`))
	// Output: true
}

func Example() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	sink := kqpg.New(pool, func(ctx context.Context, tx pgx.Tx, msgs []kafka.Message) error {
		_, err := tx.Exec(ctx, "UPDATE counters SET clicks = clicks + $1", len(msgs))
		return err
	}, kqpg.WithSchema("kafka"), kqpg.WithLogger(slog.Default().With("sink", "clicks")))

	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{"localhost:9092"}})
	cfg := kqbatch.Config{Topic: "clicks", Group: "counter", Offset: "first", OrderedCommit: true, MaxRetry: kqbatch.RetryForever}
	if err := kqbatch.New(k, cfg, sink, kqbatch.WithDeadLetter(sink.DeadLetter)).Run(ctx); err != nil {
		log.Print(err)
	}
}
