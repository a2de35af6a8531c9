package main

import (
	"context"
	"fmt"
	"io"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/test/rig"
)

const poolSize = 8

// withPostgres runs f beside a new server, on which schema has been run.
func withPostgres(ctx context.Context, connections int, schema string, f func(*pgxpool.Pool) error) error {
	server, err := rig.NewPostgres()
	if err != nil {
		return err
	}
	defer server.Close()
	pool, err := pgxpool.New(ctx, fmt.Sprint(server.URL, "&pool_max_conns=", connections))
	if err != nil {
		return err
	}
	defer pool.Close()
	if _, err := pool.Exec(ctx, schema); err != nil {
		return err
	}
	return f(pool)
}

// smallPool inserts each batch through a small pool. The server's sleep stands for a distant or busy one.
func smallPool(ctx context.Context, w io.Writer, brokers []string) error {
	return withPostgres(ctx, poolSize, "CREATE TABLE events (value bytea)", func(pool *pgxpool.Pool) error {
		header(w, fmt.Sprintf("PostgreSQL, a pool of %d", poolSize), "Calls/s", "Time of a call, ms")
		for _, s := range []setting{adaptive, poolSize, flowCeiling} {
			r, err := startFlow(ctx, brokers, s, func(ctx context.Context, msgs []kafka.Message) error {
				values := make([][]byte, len(msgs))
				for i, m := range msgs {
					values[i] = m.Value
				}
				_, err := pool.Exec(ctx, "INSERT INTO events SELECT v FROM pg_sleep(0.02), unnest($1::bytea[]) v", values)
				return err
			})
			if err != nil {
				return err
			}
			r.until(flowPhase)
			r.end()
			perSecond, latency := r.between(flowSettle, flowPhase)
			fmt.Fprintf(w, "| %v | %.0f | %.1f |\n", s, perSecond, 1e3*latency)
		}
		return nil
	})
}
