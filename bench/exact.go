package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqpg"
	"github.com/kqbatch/kqbatch/test/rig"
)

const exactSchema = `CREATE TABLE batches (messages int); CREATE TABLE positions AS SELECT 0::bigint AS next`

// slowWrite is a transaction's 20 ms of work.
func slowWrite(ctx context.Context, tx pgx.Tx, msgs []kafka.Message) error {
	_, err := tx.Exec(ctx, "INSERT INTO batches SELECT $1 FROM pg_sleep(0.02)", len(msgs))
	return err
}

func unguarded(pool *pgxpool.Pool, write func(context.Context, pgx.Tx, []kafka.Message) error) kqbatch.ProcessorFunc {
	return func(ctx context.Context, msgs []kafka.Message) error {
		return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error { return write(ctx, tx, msgs) })
	}
}

// An exactRun is a contender, and the one that it is compared with.
type exactRun struct {
	name, base string
	ordering   kqbatch.Ordering
	processors int
	processor  kqbatch.BatchProcessor
}

func exactPair(pool *pgxpool.Pool, suffix string, ordering kqbatch.Ordering) []exactRun {
	base := "no guard" + suffix
	return []exactRun{
		{base, base, ordering, processors, unguarded(pool, slowWrite)},
		{"kqpg" + suffix, base, ordering, processors, kqpg.New(pool, slowWrite)},
	}
}

// runExact prints what exactly once costs on one partition.
func runExact(ctx context.Context, w io.Writer, brokers []string) error {
	if err := singleData.fill(ctx, brokers); err != nil {
		return err
	}
	return withPostgres(ctx, processors, exactSchema, func(pool *pgxpool.Pool) error {
		recipe := unguarded(pool, func(ctx context.Context, tx pgx.Tx, msgs []kafka.Message) error {
			if err := slowWrite(ctx, tx, msgs); err != nil {
				return err
			}
			_, err := tx.Exec(ctx, "UPDATE positions SET next = $1", msgs[len(msgs)-1].Offset+1)
			return err
		})
		runs := slices.Concat(exactPair(pool, "", kqbatch.Unordered), exactPair(pool, ", ByKey", kqbatch.ByKey))
		for _, level := range []string{"REPEATABLE READ", "SERIALIZABLE"} {
			cfg := pool.Config()
			cfg.ConnConfig.RuntimeParams["default_transaction_isolation"] = level
			strict, err := pgxpool.NewWithConfig(ctx, cfg)
			if err != nil {
				return err
			}
			defer strict.Close()
			runs = append(runs, exactPair(strict, ", "+level, kqbatch.Unordered)...)
		}
		runs = append(runs, exactRun{"the stored offset, one batch at a time", runs[0].name, kqbatch.Unordered, 1, recipe})
		chosen := regexp.MustCompile(*whoArg) // chooseRows has checked it
		runs = slices.DeleteFunc(runs, func(run exactRun) bool { return !chosen.MatchString(run.name) })
		all := results{}
		for range *rounds {
			for _, run := range runs {
				cfg := kqbatch.Config{Topic: singleData.topic(), Group: rig.Name(), Offset: "first", OrderedCommit: true, Workers: 1, Processors: run.processors, Ordering: run.ordering}
				perSecond, err := timed(ctx, brokers, cfg, run.processor)
				if err != nil {
					return err
				}
				all[[2]string{"", run.name}] = append(all[[2]string{"", run.name}], sample{Rate: perSecond})
			}
		}
		header(w, "Contender", "Messages/s", "Spread", "Rate ÷ no guard's")
		for _, run := range runs {
			perSecond, spread := all.figures("", run.name, rate)
			fmt.Fprintf(w, "| %s | %.0f | %.1f %% | %s |\n", run.name, perSecond, 100*spread, all.paired("", run.name, run.base, rate))
		}
		return nil
	})
}

// timed returns the messages that p takes each second, from 1 s after its first call to 5 s.
func timed(ctx context.Context, brokers []string, cfg kqbatch.Config, p kqbatch.BatchProcessor) (float64, error) {
	var (
		mu    sync.Mutex
		calls []call
	)
	ctx, stop := context.WithTimeout(ctx, time.Minute)
	defer stop()
	epoch := sync.OnceValue(func() time.Time { time.AfterFunc(5*time.Second, stop); return time.Now() })
	err := kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: brokers}), cfg, kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
		start := time.Since(epoch())
		if err := p.ProcessBatch(ctx, msgs); err != nil {
			return kqbatch.Fatal(err)
		}
		mu.Lock()
		defer mu.Unlock()
		calls = append(calls, call{start.Seconds(), time.Since(epoch()).Seconds(), len(msgs)})
		return nil
	}), kqbatch.WithLogger(slog.New(slog.DiscardHandler))).Run(ctx)
	perSecond, _ := steady(calls, 1, 5)
	return perSecond, err
}
