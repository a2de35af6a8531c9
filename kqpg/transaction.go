package kqpg

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/kqbatch/kqbatch"
)

// Why a message is applied once. The transaction that applies it also inserts a claim: a row with
// its offset. An exclusion constraint refuses a claim that overlaps another. PostgreSQL checks that
// against the latest rows at every isolation level, and makes only overlapping claims wait. So other
// transactions do not meet, and a frozen former owner is refused.
//
// The claim comes last and travels with the COMMIT, so a frozen process never holds one open.
// Reading the record beforehand only saves work.
const (
	// Deferred constraints are checked first, as the function's role, so that their errors are told from ours.
	checkConstraints = "SET CONSTRAINTS ALL IMMEDIATE"
	// The function may have changed the role. With synchronous_commit off, a commit is not durable.
	restoreSettings = `SELECT set_config('role', $1, true),
	set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)`
	insertClaim = "INSERT INTO {schema}kqpg_claims VALUES ($1, $2, $3, $4, $5, $6)"
)

// claimFormats is that of each of insertClaim's parameters.
var claimFormats = []int16{pgx.TextFormatCode, pgx.TextFormatCode, pgx.BinaryFormatCode, pgx.TextFormatCode, pgx.TextFormatCode, pgx.BinaryFormatCode}

// The codes of PostgreSQL's errors.
const (
	exclusionViolation    = "23P01"
	transactionAborted    = "25P02"
	serializationFailure  = "40001"
	deadlockDetected      = "40P01"
	insufficientPrivilege = "42501"
	undefinedTable        = "42P01"
)

// maxTries bounds the transactions of one call. After that the consumer's own retries take over.
const maxTries = 30

var (
	errClash = errors.New("kqpg: another transaction has recorded some of the messages")
	errEnded = errors.New("kqpg: the function must not end its transaction; return an error to roll it back")
	pause    = kqbatch.ExponentialBackoff(2*time.Millisecond, 200*time.Millisecond)
)

func hasCode(err error, codes ...string) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && slices.Contains(codes, pgErr.Code)
}

func conflicted(err error) bool {
	return errors.Is(err, errClash) || errors.Is(err, errTablesChanged) || hasCode(err, serializationFailure, deadlockDetected)
}

// A writer makes the changes for messages that are not recorded.
type writer func(pgx.Tx, *tables, []entry) error

// An attempt is one connection's try at some entries.
type attempt struct {
	*Sink
	tables *tables
	conn   *pgx.Conn
	view   view

	statements map[string]*pgconn.StatementDescription
}

// once calls write, in a transaction that records them, with those of entries that are not recorded.
func (s *Sink) once(ctx context.Context, entries []entry, write writer) error {
	if len(entries) == 0 {
		return nil
	}
	for try := 1; ; try++ {
		t, err := s.prepare(ctx, entries[0].Group)
		if err != nil {
			return err
		}
		err = s.pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) (err error) {
			a := &attempt{Sink: s, tables: t, conn: conn.Conn()}
			entries, err = a.unrecorded(ctx, entries)
			if err != nil || len(entries) == 0 {
				return err
			}
			wanted := claimsOf(entries)
			for l, set := range wanted {
				wanted[l] = set.minus(a.view.recorded[l]) // another owner may have given a gap to another message
			}
			return a.transact(ctx, entries, wanted, func(tx pgx.Tx) error { return write(tx, t, entries) })
		})
		switch {
		case !conflicted(err):
			return err
		case try == maxTries: // not as the function has marked it: no message is at fault
			return fmt.Errorf("kqpg: %d transactions in a row have met a conflict, the last: %s", try, redact(err).Error())
		}
		select {
		case <-time.After(pause(try, err)):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// transact commits the changes of write with the claims, and then tidies the record.
func (a *attempt) transact(ctx context.Context, entries []entry, wanted claims, write func(pgx.Tx) error) error {
	committed := false
	a.folds.begin(wanted)
	defer func() { a.fold(ctx, a.folds.end(wanted, committed), entries) }() // write may panic
	if err := a.commitWith(ctx, wanted, write); err != nil {
		return err
	}
	committed = true
	a.acknowledged.add(a.view.server, wanted, entries)
	return nil
}

// commitWith returns nil once PostgreSQL has acknowledged the changes of write, and the claims.
func (a *attempt) commitWith(ctx context.Context, wanted claims, write func(pgx.Tx) error) error {
	if err := a.prepareCommit(ctx); err != nil {
		return err
	}
	tx, err := a.conn.BeginTx(ctx, pgx.TxOptions{BeginQuery: a.tables.begin})
	if err != nil {
		return fmt.Errorf("kqpg: beginning a transaction: %w", err)
	}
	defer func() {
		if a.inTransaction() {
			_ = tx.Rollback(ctx) // if it fails, the connection is closed, which does the same
		}
	}()
	if err := write(borrowed{tx}); err != nil {
		return err
	}
	if !a.inTransaction() {
		return kqbatch.Fatal(errEnded)
	}
	return a.commit(ctx, wanted)
}

func (a *attempt) inTransaction() bool { return a.conn.PgConn().TxStatus() != 'I' }

// prepareCommit prepares the statements of commit, if the pool prepares statements at all. Left to
// itself, pgx would do that inside the transaction, where the function may have changed the role.
func (a *attempt) prepareCommit(ctx context.Context) error {
	if !a.tables.prepares {
		return nil
	}
	a.statements = map[string]*pgconn.StatementDescription{}
	for _, sql := range []string{restoreSettings, a.tables.sql(insertClaim)} {
		statement, err := a.conn.Prepare(ctx, sql, sql) // once for each connection
		if err != nil {
			return fmt.Errorf("kqpg: preparing the commit: %w", err)
		}
		a.statements[sql] = statement
	}
	return nil
}

func (a *attempt) commit(ctx context.Context, wanted claims) error {
	var batch pgconn.Batch
	queue := func(sql string, formats []int16, values ...[]byte) {
		if statement := a.statements[sql]; statement != nil {
			batch.ExecPrepared(statement.Name, values, formats, nil)
		} else {
			batch.ExecParams(sql, values, nil, formats, nil)
		}
	}
	queue(checkConstraints, nil)
	queue(restoreSettings, nil, []byte(a.view.role))
	for l, set := range wanted {
		queue(a.tables.sql(insertClaim), claimFormats, []byte(l.group), []byte(l.topic), l.topicID[:], fmt.Append(nil, l.number), fmt.Append(nil, l.epoch), set.binary())
	}
	queue("COMMIT", nil)
	results, err := a.conn.PgConn().ExecBatch(ctx, &batch).ReadAll()
	checkFailed := len(results) == 0 || results[0].Err != nil
	pgErr, refused := errors.AsType[*pgconn.PgError](err)
	switch {
	case err == nil:
		return ctx.Err() // a commit that is cancelled while it waits for a standby reports success
	case refused && pgErr.Code == exclusionViolation && pgErr.ConstraintName == "kqpg_once":
		return errClash
	case refused && checkFailed && aboutTheData(pgErr.Code):
		return kqbatch.Permanent(fmt.Errorf("kqpg: a deferred constraint has failed: %w", err))
	}
	return fmt.Errorf("kqpg: committing: %w", err)
}

// serverClasses are the classes of errors that no row causes: of the connection, the transaction,
// the schema, the rights or the server. A trigger may raise any other for a row.
var serverClasses = []string{"08", "0A", "25", "28", "3D", "3F", "40", "42", "53", "54", "55", "57", "58", "72", "F0", "HV", "XX"}

func aboutTheData(code string) bool {
	return !slices.ContainsFunc(serverClasses, func(class string) bool { return strings.HasPrefix(code, class) })
}

// A borrowed transaction cannot be ended: what it has written would go unrecorded.
type borrowed struct{ pgx.Tx }

func (borrowed) Commit(context.Context) error   { return kqbatch.Fatal(errEnded) }
func (borrowed) Rollback(context.Context) error { return kqbatch.Fatal(errEnded) }
