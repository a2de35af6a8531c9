package kqpg

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/kqbatch/kqbatch"
)

// tables is a stored format.
//
//go:embed tables.sql
var tables string

const (
	version = 1
	// A frozen process keeps the locks of its transaction. So one that is idle for this long is
	// ended, unless the database has a limit of its own.
	idleTimeout = "10s"
	maxNameLen  = 63
	// creationLock is the key of an advisory lock: "kqpg" in ASCII.
	creationLock = 0x6b717067
)

// SQL returns the statements that make the tables, for those who run their own migrations. The
// schema is as for WithSchema, or empty, and must exist. They may be run again.
func SQL(schema string) string { return (&Sink{schema: schema}).sql(tables) }

func (s *Sink) sql(template string) string {
	qualifier := ""
	if s.schema != "" {
		qualifier = pgx.Identifier{s.schema}.Sanitize() + "."
	}
	return strings.ReplaceAll(template, "{schema}", qualifier)
}

// prepare sees to the tables on first use, and returns the statement that begins a transaction.
func (s *Sink) prepare(ctx context.Context) (begin string, err error) {
	switch known := s.begin.Load(); {
	case known != nil:
		return *known, nil
	case s.pool == nil:
		return "", kqbatch.Fatal(errors.New("kqpg: New was given no pool"))
	case len(s.schema) > maxNameLen || strings.ContainsRune(s.schema, 0):
		return "", kqbatch.Fatal(fmt.Errorf("kqpg: WithSchema is %.80q; want a name of up to %d bytes", s.schema, maxNameLen))
	}
	var (
		found   int
		timeout string
	)
	look := func() error {
		return s.pool.QueryRow(ctx, s.sql("SELECT version, current_setting('idle_in_transaction_session_timeout') FROM {schema}kqpg_format")).Scan(&found, &timeout)
	}
	if err = look(); hasCode(err, undefinedTable) { // so a role that may not create needs only the tables
		if err = s.create(ctx); err == nil {
			err = look()
		}
	}
	switch {
	case err != nil:
		return "", fmt.Errorf("kqpg: preparing the tables: %w", err)
	case found != version:
		return "", kqbatch.Fatal(fmt.Errorf("kqpg: the tables have format version %d, and this release knows %d", found, version))
	}
	if begin = "BEGIN"; timeout == "0" {
		begin += "; SET LOCAL idle_in_transaction_session_timeout = '" + idleTimeout + "'"
	}
	s.begin.Store(&begin)
	return begin, nil
}

// create takes a lock, because IF NOT EXISTS alone fails when replicas race.
func (s *Sink) create(ctx context.Context) error {
	return pgx.BeginTxFunc(ctx, s.pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, fmt.Sprintf("SET LOCAL idle_in_transaction_session_timeout = '%s'; SELECT pg_advisory_xact_lock(%d)", idleTimeout, creationLock))
		missing := false
		if err == nil && s.schema != "" { // even IF NOT EXISTS would need the right to create schemas
			err = tx.QueryRow(ctx, "SELECT NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1)", s.schema).Scan(&missing)
		}
		if err == nil && missing {
			_, err = tx.Exec(ctx, "CREATE SCHEMA "+pgx.Identifier{s.schema}.Sanitize())
		}
		if err == nil {
			_, err = tx.Exec(ctx, s.sql(tables))
		}
		return err
	})
}
