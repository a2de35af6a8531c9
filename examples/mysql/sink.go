package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
)

// keepIDs must be longer than a batch can wait for its replay, as when the whole group is down.
const keepIDs = 30 * 24 * time.Hour

// Times are in Unix milliseconds. No id below the floor is kept.
var schema = []string{
	"CREATE TABLE IF NOT EXISTS events (event_key LONGBLOB, event_value LONGBLOB)",
	"CREATE TABLE IF NOT EXISTS batches (id VARBINARY(64) PRIMARY KEY, cut_at BIGINT NOT NULL, INDEX (cut_at))",
	"CREATE TABLE IF NOT EXISTS batches_floor (one INT PRIMARY KEY, cut_at BIGINT NOT NULL)",
	"INSERT IGNORE INTO batches_floor VALUES (1, 0)",
}

type sink struct{ db *sql.DB }

func (s *sink) createTables(ctx context.Context) error {
	for _, statement := range schema {
		if _, err := s.db.ExecContext(ctx, statement); err != nil {
			return err
		}
	}
	return nil
}

// ProcessBatch writes the batch and its id in one transaction. Of two that have the same id,
// the unique column lets only one commit.
func (s *sink) ProcessBatch(ctx context.Context, msgs []kafka.Message) error {
	batch, ok := kqbatch.BatchOf(ctx)
	if !ok {
		return kqbatch.Fatal(errors.New("this sink needs Config.Repeatable"))
	}
	err := s.write(ctx, batch, msgs)
	// Each driver has its own error for a duplicate. Asking works with all of them.
	var id string
	if err != nil && s.db.QueryRowContext(ctx, "SELECT id FROM batches WHERE id = ?", batch.ID).Scan(&id) == nil {
		return nil
	}
	return err
}

func (s *sink) write(ctx context.Context, batch kqbatch.BatchInfo, msgs []kafka.Message) error {
	tx, err := s.db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // it fails after a commit
	if _, err := tx.ExecContext(ctx, "INSERT INTO batches VALUES (?, ?)", batch.ID, batch.Time.UnixMilli()); err != nil {
		return err
	}
	// The floor is raised before ids are deleted, and read after the insert. So a pruned id is never taken for a new one.
	var floor int64
	if err := tx.QueryRowContext(ctx, "SELECT cut_at FROM batches_floor").Scan(&floor); err != nil {
		return err
	}
	if batch.Time.UnixMilli() < floor {
		return kqbatch.Fatal(fmt.Errorf("batch %s is older than the ids that are kept, so it and those after it may be written already; delete the rows of %s/%d from offset %d on, and reset the group to there",
			batch.ID, batch.Topic, batch.Partition, batch.From))
	}
	if err := insertEvents(ctx, tx, msgs); err != nil {
		return err
	}
	return tx.Commit()
}

// insertEvents is the program's own work. It can be anything that the transaction covers.
func insertEvents(ctx context.Context, tx *sql.Tx, msgs []kafka.Message) error {
	var args []any
	for _, m := range msgs {
		args = append(args, m.Key, m.Value)
	}
	_, err := tx.ExecContext(ctx, "INSERT INTO events VALUES (?, ?)"+strings.Repeat(", (?, ?)", len(msgs)-1), args...)
	return err
}

// prune forgets the batches that were cut before a time.
func (s *sink) prune(ctx context.Context, before time.Time) error {
	floor := before.UnixMilli()
	if _, err := s.db.ExecContext(ctx, "UPDATE batches_floor SET cut_at = ? WHERE cut_at < ?", floor, floor); err != nil {
		return err
	}
	_, err := s.db.ExecContext(ctx, "DELETE FROM batches WHERE cut_at < ?", floor)
	return err
}
