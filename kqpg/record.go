package kqpg

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/kqbatch/kqbatch"
)

// Why a message is applied once. Its offset is claimed in the transaction that applies it, and a
// claim fails if its row has the offset already. The claim comes last and travels with the COMMIT,
// so the row's lock is held for no round trip, and a frozen process does not hold it. Reading the
// row beforehand only saves work.
//
// A claim also fills in the row below what Kafka has committed, where nothing is left to apply.
// So gaps close, and a former owner is still refused. A union takes time for each range,
// and under ByKey a row has hundreds, so the row is in only one.
const (
	read = `SELECT offsets * $6 FROM {schema}kqpg_applied
WHERE (consumer_group, topic, topic_id, partition, leader_epoch) = ($1, $2, $3, $4, $5)`

	claim = `INSERT INTO {schema}kqpg_applied AS a VALUES ($1, $2, $3, $4, $5, $6)
ON CONFLICT (consumer_group, topic, topic_id, partition, leader_epoch) DO UPDATE
SET offsets = CASE WHEN NOT a.offsets && excluded.offsets
	THEN a.offsets + (excluded.offsets + int8multirange(int8range(least(lower(a.offsets), $7), $7))) END`

	forget = `UPDATE {schema}kqpg_applied SET offsets = offsets - int8multirange(int8range($4, NULL))
WHERE (consumer_group, topic, partition) = ($1, $2, $3)`
)

// The codes of PostgreSQL's errors.
const (
	notNullViolation     = "23502" // how a claim fails
	transactionAborted   = "25P02"
	serializationFailure = "40001"
	deadlockDetected     = "40P01"
	undefinedTable       = "42P01"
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
	return errors.Is(err, errClash) || hasCode(err, serializationFailure, deadlockDetected)
}

// A log is the key of a row: the messages that one leader wrote to one partition.
type log struct {
	group, topic string
	id           [16]byte
	partition    int
	epoch        int32
}

func (e entry) log() log { return log{e.Group, e.Topic, e.TopicID, e.Partition, e.LeaderEpoch} }

func (l log) args(more ...any) []any {
	return append([]any{l.group, l.topic, pgtype.UUID{Bytes: l.id, Valid: true}, l.partition, l.epoch}, more...)
}

func (l log) compare(m log) int {
	return cmp.Or(strings.Compare(l.topic, m.topic), bytes.Compare(l.id[:], m.id[:]), cmp.Compare(l.partition, m.partition), cmp.Compare(l.epoch, m.epoch))
}

func byLog(entries []entry) map[log][]entry {
	logs := map[log][]entry{}
	for _, e := range entries {
		logs[e.log()] = append(logs[e.log()], e)
	}
	return logs
}

type offsets = pgtype.Multirange[pgtype.Range[int64]]

// rangesOf returns the literal of the entries' offsets.
func rangesOf(entries []entry) string {
	var text []byte
	for from, to := 0, 1; from < len(entries); from, to = to, to+1 {
		for to < len(entries) && entries[to].Offset == entries[to-1].Offset+1 {
			to++
		}
		text = fmt.Appendf(text, ",[%d,%d]", entries[from].Offset, entries[to-1].Offset)
	}
	return "{" + string(text[1:]) + "}"
}

// once calls write, in a transaction that records them, with those of entries that are not recorded.
func (s *Sink) once(ctx context.Context, entries []entry, write func(pgx.Tx, []entry) error) error {
	begin, err := s.prepare(ctx)
	if err != nil {
		return err
	}
	for try := 1; ; try++ {
		err := s.pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) (err error) {
			if entries, err = s.unrecorded(ctx, conn, entries); err != nil || len(entries) == 0 {
				return err
			}
			return s.transact(ctx, conn.Conn(), begin, entries, write)
		})
		switch {
		case !conflicted(err):
			return err
		case try == maxTries: // not as the function has marked it: no message is at fault
			return fmt.Errorf("kqpg: %d transactions in a row have met a conflict, the last: %s", try, err.Error())
		}
		select {
		case <-time.After(pause(try, err)):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (s *Sink) unrecorded(ctx context.Context, conn *pgxpool.Conn, entries []entry) ([]entry, error) {
	var (
		batch    pgx.Batch
		recorded = map[log]offsets{}
	)
	for l, ofLog := range byLog(entries) {
		batch.Queue(s.sql(read), l.args(rangesOf(ofLog))...).Query(func(rows pgx.Rows) error {
			var set offsets
			_, err := pgx.ForEachRow(rows, []any{&set}, func() error { recorded[l] = set; return nil })
			return err
		})
	}
	if err := conn.SendBatch(ctx, &batch).Close(); err != nil {
		return entries, fmt.Errorf("kqpg: reading the record: %w", err)
	}
	return s.leaveOut(entries, func(e entry) bool {
		set := recorded[e.log()] // PostgreSQL gives its ranges in order, each as [Lower, Upper)
		i, _ := slices.BinarySearchFunc(set, e.Offset+1, func(r pgtype.Range[int64], end int64) int { return cmp.Compare(r.Upper, end) })
		return i < len(set) && set[i].Lower <= e.Offset
	}), nil
}

func (s *Sink) transact(ctx context.Context, conn *pgx.Conn, begin string, entries []entry, write func(pgx.Tx, []entry) error) error {
	tx, err := conn.BeginTx(ctx, pgx.TxOptions{BeginQuery: begin})
	if err != nil {
		return fmt.Errorf("kqpg: beginning a transaction: %w", err)
	}
	const idle = 'I'
	defer func() {
		if conn.PgConn().TxStatus() != idle {
			_ = tx.Rollback(ctx) // if it fails, the connection is closed, which does the same
		}
	}()
	if err := write(borrowed{tx}, entries); err != nil {
		return err
	}
	if conn.PgConn().TxStatus() == idle {
		return kqbatch.Fatal(errEnded)
	}
	var batch pgx.Batch
	logs := byLog(entries)
	for _, l := range slices.SortedFunc(maps.Keys(logs), log.compare) { // in one order, so that claims do not deadlock
		batch.Queue(s.sql(claim), l.args(rangesOf(logs[l]), logs[l][0].Committed)...)
	}
	batch.Queue("COMMIT")
	err = conn.SendBatch(ctx, &batch).Close()
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok && pgErr.Code == notNullViolation && pgErr.TableName == "kqpg_applied" {
		return errClash
	}
	if err != nil {
		return fmt.Errorf("kqpg: committing: %w", err)
	}
	return nil
}

// A borrowed transaction cannot be ended: what it has written would go unrecorded.
type borrowed struct{ pgx.Tx }

func (borrowed) Commit(context.Context) error   { return kqbatch.Fatal(errEnded) }
func (borrowed) Rollback(context.Context) error { return kqbatch.Fatal(errEnded) }

// Forget takes the offsets of a partition from one on out of the record, so that their messages are
// applied again. For a replay, call PauseTopic, Seek, Forget and ResumeTopic, in that order. It
// leaves the table of dead letters as it is.
func (s *Sink) Forget(ctx context.Context, group, topic string, partition int, from int64) error {
	if _, err := s.prepare(ctx); err != nil {
		return err
	}
	if _, err := s.pool.Exec(ctx, s.sql(forget), strings.TrimSpace(group), strings.TrimSpace(topic), partition, from); err != nil {
		return fmt.Errorf("kqpg: forgetting: %w", err)
	}
	return nil
}
