// Command postgres applies a topic of change events to a table, in bulk and in
// order for each key. A message's key is the account's id, and its value is
// {"name": "...", "balance": 12}, or nil for a deletion. The database is the one
// that DATABASE_URL, or the PG* variables, name.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/kqbatch/kqbatch"
)

func main() {
	brokers := flag.String("brokers", "localhost:9092", "comma-separated brokers")
	cfg := kqbatch.Config{
		Offset: "first", OrderedCommit: true, Rebalance: kqbatch.Cooperative, Ordering: kqbatch.ByKey,
		Workers: 1, Processors: 8, MaxRetry: kqbatch.RetryForever, ProcessTimeout: 15 * time.Second,
	}
	flag.StringVar(&cfg.Topic, "topic", "accounts", "topic to read; dead letters go to TOPIC.dead")
	flag.StringVar(&cfg.Group, "group", "postgres", "consumer group")
	flag.DurationVar(&cfg.SessionTimeout, "session-timeout", 30*time.Second, "how long the group waits for a consumer that has died")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, *brokers, cfg)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, brokers string, cfg kqbatch.Config) error {
	poolCfg, err := pgxpool.ParseConfig(os.Getenv("DATABASE_URL"))
	if err != nil {
		return err
	}
	poolCfg.MaxConns = int32(cfg.Workers * cfg.Processors)
	pool, err := pgxpool.NewWithConfig(ctx, poolCfg)
	if err != nil {
		return err
	}
	defer pool.Close()
	if _, err := pool.Exec(ctx, schema); err != nil {
		return fmt.Errorf("creating the table: %w", err)
	}
	return kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{brokers}}), cfg, &sink{pool},
		kqbatch.WithBackoff(kqbatch.ExponentialBackoff(100*time.Millisecond, 5*time.Second)),
		kqbatch.WithBisect(20), kqbatch.WithDeadLetterTopic(cfg.Topic+".dead")).Run(ctx)
}
