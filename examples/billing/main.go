// Command billing adds a topic's charges to balances in PostgreSQL, each exactly once. A message's
// key is the account, and its value is the amount in cents. The database is the one that
// DATABASE_URL, or the PG* variables, name. BILLING_TOPIC, BILLING_ORDERING and so on set the
// consumer, and BILLING_BROKERS its brokers.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqpg"
)

// The lock is for replicas that start together.
const schema = `
SELECT pg_advisory_xact_lock(1);
CREATE TABLE IF NOT EXISTS balances (account bytea PRIMARY KEY, cents numeric NOT NULL)`

// Sorted rows keep concurrent batches from deadlocking.
const add = `
INSERT INTO balances
SELECT account, sum(cents) FROM unnest($1::bytea[], $2::bigint[]) AS charge(account, cents) GROUP BY account ORDER BY account
ON CONFLICT (account) DO UPDATE SET cents = balances.cents + excluded.cents`

// charge would count a message twice if it were given it twice.
func charge(ctx context.Context, tx pgx.Tx, msgs []kafka.Message) error {
	var (
		failed   kqbatch.BatchError
		accounts [][]byte
		amounts  []int64
	)
	for _, m := range msgs {
		cents, err := strconv.ParseInt(string(m.Value), 10, 64)
		if err != nil || len(m.Key) == 0 || len(m.Key) > 256 {
			failed.Add(m, kqbatch.Permanent(errors.New("want an account of 1 to 256 bytes as the key, and a whole number as the value")))
		}
		accounts = append(accounts, m.Key)
		amounts = append(amounts, cents)
	}
	if err := failed.Err(); err != nil {
		return err // kqpg calls again with the others
	}
	_, err := tx.Exec(ctx, add, accounts, amounts)
	return err
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, func(sink *kqpg.Sink, _ *pgxpool.Pool) kqbatch.BatchProcessor { return sink })
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

// run lets the test put something else in the sink's place.
func run(ctx context.Context, processor func(*kqpg.Sink, *pgxpool.Pool) kqbatch.BatchProcessor) error {
	cfg := kqbatch.Config{
		Topic: "charges", Group: "billing", Offset: "first", OrderedCommit: true, Rebalance: kqbatch.Cooperative,
		Workers: 1, Processors: 8, MaxRetry: kqbatch.RetryForever, ProcessTimeout: 15 * time.Second,
	}
	poolCfg, err := pgxpool.ParseConfig(os.Getenv("DATABASE_URL"))
	if err := errors.Join(err, cfg.LoadEnv("BILLING")); err != nil {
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
	sink := kqpg.New(pool, charge)
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{cmp.Or(os.Getenv("BILLING_BROKERS"), "localhost:9092")}})
	return kqbatch.New(k, cfg, processor(sink, pool), kqbatch.WithDeadLetter(sink.DeadLetter), kqbatch.WithFlushInterval(100*time.Millisecond),
		kqbatch.WithBackoff(kqbatch.ExponentialBackoff(100*time.Millisecond, 5*time.Second))).Run(ctx)
}
