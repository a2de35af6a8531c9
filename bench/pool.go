package main

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/test/rig"
)

const (
	poolSize      = 8
	copyRoundTrip = 5 * time.Millisecond
)

var copyValue = make([]byte, 100)

// copyRows writes a row for each message. Its value is the same for every client.
func copyRows(pool *pgxpool.Pool, n int, place func(int) (int, int64)) error {
	row := []any{0, 0, copyValue}
	_, err := pool.CopyFrom(context.Background(), pgx.Identifier{"copies"}, []string{"partition", "kafka_offset", "value"}, pgx.CopyFromSlice(n, func(i int) ([]any, error) {
		row[0], row[1] = place(i)
		return row, nil
	}))
	return err
}

// withDatabase runs a job beside a new PostgreSQL server, if it needs one.
func (j job) withDatabase(ctx context.Context) (s sample, err error) {
	if !j.Copy {
		return j.run(ctx)
	}
	err = withPostgres(ctx, 1, "CREATE TABLE copies (partition integer, kafka_offset bigint, value bytea)", func(pool *pgxpool.Pool) error {
		server := pool.Config().ConnConfig
		proxy, err := delayProxy(fmt.Sprint(server.Host, ":", server.Port), copyRoundTrip)
		if err != nil {
			return err
		}
		defer proxy.Close()
		j.Database = fmt.Sprintf("postgres://postgres@%v/postgres?sslmode=disable&pool_max_conns=%d", proxy.Addr(), j.Processors)
		s, err = j.run(ctx)
		return err
	})
	return s, err
}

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
