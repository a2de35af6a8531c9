// Package kqclickhouse inserts each batch of a Repeatable consumer into ClickHouse, exactly once.
//
// A batch is one block, whose insert_deduplication_token is the batch's id. ClickHouse ignores a
// token that it remembers, so the sink checks that the table does remember them (inspect.go), and
// that it cannot have forgotten this one (repeat.go). docs/clickhouse.md is the manual.
package kqclickhouse

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"sync"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2"
	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"
	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
)

// A Sink is a kqbatch.BatchProcessor. It is safe for concurrent use.
type Sink struct {
	conn     driver.Conn
	table    string
	rows     func(context.Context, driver.Batch, []kafka.Message) error
	settings clickhouse.Settings

	mu          sync.Mutex
	layout      *layout
	inspectedAt time.Time
}

// An Option configures a Sink.
type Option func(*Sink)

// WithSettings adds settings to each insert, such as insert_quorum. Those that deduplication rests on stay the sink's.
func WithSettings(settings clickhouse.Settings) Option {
	return func(s *Sink) { s.settings = maps.Clone(settings) }
}

// New returns a sink for a table, which is "name" or "database.name". It does no I/O.
//
// rows appends the rows of the messages, with every column that is not MATERIALIZED or an ALIAS. They
// must depend on the messages alone. The sink sends them, so Send, Flush and Close do nothing there.
// rows answers as a processor does, and after any error nothing is sent. Once one row has been
// refused, appending returns kqbatch.ErrNotAttempted.
func New(conn driver.Conn, table string, rows func(context.Context, driver.Batch, []kafka.Message) error, opts ...Option) *Sink {
	s := &Sink{conn: conn, table: table, rows: rows}
	for _, opt := range opts {
		opt(s)
	}
	return s
}

// ProcessBatch implements kqbatch.BatchProcessor.
func (s *Sink) ProcessBatch(ctx context.Context, msgs []kafka.Message) error {
	batch, ok := kqbatch.BatchOf(ctx)
	switch {
	case !ok:
		return kqbatch.Fatal(errors.New("kqclickhouse: a replay would insert the same messages under other tokens; set Config.Repeatable"))
	case s.conn == nil || s.rows == nil:
		return kqbatch.Fatal(errors.New("kqclickhouse: New wants a connection, and a function that appends the rows"))
	}
	l, err := s.currentLayout(ctx)
	if err != nil {
		return err
	}
	earlier, err := s.pastOf(ctx, l, batch)
	if err == nil {
		err = earlier.requireSafe(ctx, batch)
	}
	if err != nil {
		return err
	}
	block, err := s.build(ctx, l, batch.ID, msgs)
	if err != nil {
		return err
	}
	defer block.Close()
	rows := uint64(block.Rows())
	switch {
	case earlier.rows > 0 && earlier.forgetful != nil:
		return l.requireWhole(batch, earlier.rows, rows)
	case earlier.rows >= rows && len(l.tables) == 1: // a view may have failed, and then needs the insert again
		return nil
	}
	if err := block.Send(); err != nil {
		return serverError("inserting", err)
	}
	if batch.Repeat && rows > 0 {
		return s.confirm(ctx, l, batch, msgs, rows)
	}
	return nil
}

// build returns the rows of msgs as one block, which is yet to be sent under a token.
func (s *Sink) build(ctx context.Context, l *layout, token string, msgs []kafka.Message) (_ driver.Batch, err error) {
	settings := clickhouse.Settings{}
	maps.Copy(settings, s.settings)
	maps.Copy(settings, l.settings)
	settings["insert_deduplication_token"] = token
	block, err := s.conn.PrepareBatch(clickhouse.Context(ctx, clickhouse.WithSettings(settings)), "INSERT INTO "+l.tables[0].String())
	if err != nil {
		return nil, serverError("preparing the insert", err)
	}
	built := false
	defer func() { // also after a panic, or the pool would lose the connection
		if !built {
			_ = block.Abort()
		}
	}()
	err = s.rows(ctx, &oneBlock{Batch: block}, msgs)
	each, named := kqbatch.ErrorsOf(err, msgs)
	if appended := named && cmp.Or(each...) == nil; !appended {
		return nil, err
	}
	built = true
	return block, nil
}
