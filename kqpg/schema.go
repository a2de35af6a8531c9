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

// definition is a stored format.
//
//go:embed tables.sql
var definition string

const (
	version = 2
	// A frozen process keeps the locks of its transaction. So one that is idle for this long is
	// ended, unless the database has a limit of its own.
	limitIdling = "SET LOCAL idle_in_transaction_session_timeout = '10s'"
	maxNameLen  = 63
	// lockCreation takes the advisory lock "kqpg", in ASCII.
	lockCreation = "SELECT pg_advisory_xact_lock(1802596455)"

	readFormat = `SELECT version, nspname, current_setting('idle_in_transaction_session_timeout')
FROM {schema}kqpg_format AS format, pg_class, pg_namespace WHERE pg_class.oid = format.tableoid AND pg_namespace.oid = relnamespace`
	// readRecords finds those of either version, in every schema.
	readRecords = `SELECT nspname, relname FROM pg_class, pg_namespace
WHERE pg_namespace.oid = relnamespace AND relname IN ('kqpg_claims', 'kqpg_applied') AND relkind = 'r'`
)

// SQL returns the statements that make the tables, or bring them up to date, for those who run their
// own migrations. The schema is as for WithSchema, or empty, and must exist. They may be run again.
func SQL(schema string) string { return inSchema(schema, definition) }

func inSchema(schema, template string) string {
	qualifier := pgx.Identifier{schema}.Sanitize() + "."
	switch {
	case schema == "":
		qualifier = ""
	case strings.Contains(schema, "$"): // which could end a dollar-quoted body
		qualifier = "U&" + strings.NewReplacer(`\`, `\\`, "$", `\0024`).Replace(qualifier)
	}
	return strings.ReplaceAll(template, "{schema}", qualifier)
}

// tables is where a sink has found its own.
type tables struct {
	schema   string // always named, because the function may change the search path
	version  int
	begin    string // the statement
	prepares bool   // the pool keeps prepared statements, so it is not behind PgBouncer
}

func (t *tables) sql(template string) string { return inSchema(t.schema, template) }

// prepare sees to the tables on first use.
func (s *Sink) prepare(ctx context.Context, group string) (*tables, error) {
	switch known := s.prepared.Load(); {
	case known != nil:
		return known, nil
	case s.pool == nil:
		return nil, kqbatch.Fatal(errors.New("kqpg: New was given no pool"))
	case len(s.schema) > maxNameLen || strings.ContainsRune(s.schema, 0):
		return nil, kqbatch.Fatal(fmt.Errorf("kqpg: WithSchema is %.80q; want a name of up to %d bytes", s.schema, maxNameLen))
	}
	t, err := s.find(ctx) // first, so that a role which may not create needs only the tables
	switch {
	case hasCode(err, undefinedTable):
		t, err = s.create(ctx, group)
	case err == nil && t.version < version:
		t, err = s.define(ctx, t.schema)
	}
	switch {
	case hasCode(err, insufficientPrivilege):
		return nil, kqbatch.Fatal(fmt.Errorf("kqpg: this role may not read, make or migrate the tables; have their owner run kqpg.SQL, and grant the rights on them: %w", err))
	case err != nil:
		return nil, fmt.Errorf("kqpg: preparing the tables: %w", err)
	case t.version != version:
		return nil, kqbatch.Fatal(fmt.Errorf("kqpg: the tables have format version %d, and this release knows %d", t.version, version))
	}
	s.prepared.Store(t)
	return t, nil
}

func (s *Sink) find(ctx context.Context) (*tables, error) {
	t := &tables{begin: "BEGIN", prepares: s.pool.Config().ConnConfig.DefaultQueryExecMode == pgx.QueryExecModeCacheStatement}
	var idleLimit string
	err := s.pool.QueryRow(ctx, inSchema(s.schema, readFormat)).Scan(&t.version, &t.schema, &idleLimit)
	if idleLimit == "0" {
		t.begin += "; " + limitIdling
	}
	return t, err
}

// create refuses to begin a second record where the search path may only have missed the first,
// as it does for a new role that has a schema of its own. Every message would be applied again.
func (s *Sink) create(ctx context.Context, group string) (*tables, error) {
	if s.schema != "" {
		return s.define(ctx, s.schema)
	}
	rows, _ := s.pool.Query(ctx, readRecords) // the rows have its error
	records, err := pgx.CollectRows(rows, pgx.RowToStructByPos[struct{ Schema, Table string }])
	if err != nil {
		return nil, err
	}
	if t, err := s.find(ctx); err == nil { // a replica has made them meanwhile
		return t, nil
	}
	for _, record := range records {
		hasGroup := true
		query := "SELECT EXISTS (SELECT FROM " + pgx.Identifier{record.Schema, record.Table}.Sanitize() + " WHERE consumer_group = $1)"
		err := s.pool.QueryRow(ctx, query, group).Scan(&hasGroup)
		if err != nil && !hasCode(err, insufficientPrivilege) {
			return nil, err
		}
		if hasGroup {
			return nil, kqbatch.Fatal(fmt.Errorf("the search path finds no record, but schema %q has one that may be this group's; name that schema, or a new one, with WithSchema", record.Schema))
		}
	}
	return s.define(ctx, "")
}

// define makes or migrates the tables. It takes a lock, because IF NOT EXISTS alone fails when replicas race.
func (s *Sink) define(ctx context.Context, schema string) (*tables, error) {
	err := pgx.BeginTxFunc(ctx, s.pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, limitIdling+"; "+lockCreation)
		missing := false
		if err == nil && schema != "" { // even IF NOT EXISTS would need the right to create schemas
			err = tx.QueryRow(ctx, "SELECT NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1)", schema).Scan(&missing)
		}
		if err == nil && missing {
			_, err = tx.Exec(ctx, "CREATE SCHEMA "+pgx.Identifier{schema}.Sanitize())
		}
		if err == nil {
			_, err = tx.Exec(ctx, SQL(schema))
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return s.find(ctx)
}
