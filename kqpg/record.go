package kqpg

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
)

// Our own statements run in READ COMMITTED, whatever the default is. At a higher level they would
// take part in the serialization of the function's transactions, and fail those.
const beginOurs = "BEGIN ISOLATION LEVEL READ COMMITTED"

const (
	// The server's text changes with a restart, a failover and a restore.
	readStatus = `SELECT concat_ws('/', extract(epoch FROM pg_postmaster_start_time()), current_database(), pg_relation_filenode(tableoid)),
	version, current_setting('role'), pg_is_in_recovery(), EXISTS (SELECT FROM {schema}kqpg_lost) FROM {schema}kqpg_format`

	// The hash is that of the column log.
	readClaims = `SELECT offsets * $6::int8multirange, state = 'inherited' FROM {schema}kqpg_claims
WHERE log @> (hashtextextended($2::text || '/' || $1::text, uuid_hash_extended($3::uuid, ($4::integer::bigint << 32) + $5::integer)) >> 1)
AND offsets && $6::int8multirange AND (consumer_group, topic, topic_id, partition, leader_epoch) IS NOT DISTINCT FROM ($1::text, $2::text, $3::uuid, $4::integer, $5::integer)`

	// The lock keeps a fold from moving offsets out of the update's sight.
	lockClaims = "LOCK {schema}kqpg_claims IN SHARE ROW EXCLUSIVE MODE"
	forget     = `UPDATE {schema}kqpg_claims SET offsets = offsets - int8multirange(int8range($4, NULL))
WHERE (consumer_group, topic, partition) = ($1, $2, $3) AND upper(offsets) > $4`
)

var (
	errTablesChanged = errors.New("kqpg: the tables have been replaced")
	errStandby       = errors.New("kqpg: the server is a standby; connect to the primary")
)

// A view is what an attempt has read before its transaction.
type view struct {
	server    string
	role      string
	anyLost   bool
	recorded  claims // of the offsets that were asked about
	inherited claims // the part of recorded that version 1 wrote
}

// read returns what the record has of wanted.
func (a *attempt) read(ctx context.Context, wanted claims) (view, error) {
	var (
		v       = view{recorded: claims{}, inherited: claims{}}
		found   int
		standby bool
		batch   pgx.Batch
	)
	batch.Queue(beginOurs)
	batch.Queue(a.tables.sql(readStatus)).QueryRow(func(row pgx.Row) error { return row.Scan(&v.server, &found, &v.role, &standby, &v.anyLost) })
	for l, set := range wanted {
		batch.Queue(a.tables.sql(readClaims), l.args(set.literal())...).Query(func(rows pgx.Rows) error {
			var (
				ranges    multirange
				inherited bool
			)
			_, err := pgx.ForEachRow(rows, []any{&ranges, &inherited}, func() error {
				v.recorded[l] = v.recorded[l].union(offsetsOf(ranges))
				if inherited {
					v.inherited[l] = v.inherited[l].union(offsetsOf(ranges))
				}
				return nil
			})
			return err
		})
	}
	batch.Queue("COMMIT")
	err := a.conn.SendBatch(ctx, &batch).Close()
	switch {
	case hasCode(err, undefinedTable), err == nil && found != version:
		a.prepared.CompareAndSwap(a.tables, nil)
		return v, errTablesChanged
	case err != nil:
		return v, fmt.Errorf("kqpg: reading the record: %w", err)
	case standby:
		return v, errStandby
	}
	return v, nil
}

// unrecorded returns the entries that are yet to be applied. After an error, that is all of them.
func (a *attempt) unrecorded(ctx context.Context, entries []entry) (fresh []entry, err error) {
	a.view, err = a.read(ctx, claimsOf(entries))
	if err == nil {
		err = a.checkForLoss(ctx, entries)
	}
	if err == nil {
		err = a.checkForTwin(ctx, entries)
	}
	if err != nil {
		return entries, err
	}
	if len(a.view.recorded) == 0 {
		return entries, nil
	}
	var repeats []entry
	for _, e := range entries {
		if a.view.inherited.has(e.origin) { // which may only have passed over it
			e.origin = nil
		}
		if a.view.recorded.has(&e.Source) || a.view.recorded.has(e.origin) {
			repeats = append(repeats, e)
		} else {
			fresh = append(fresh, e)
		}
	}
	if err := a.leaveOut(ctx, repeats); err != nil {
		return entries, err
	}
	return fresh, nil
}

// leaveOut settles entries that are recorded. A claim can be seen before it is durable: its commit
// may have been cut off while it waited for a standby. So this commits an empty claim, which
// PostgreSQL acknowledges only once all that came before it is as safe.
func (a *attempt) leaveOut(ctx context.Context, repeats []entry) error {
	if len(repeats) == 0 {
		return nil
	}
	first := &repeats[0].Source
	if err := a.transact(ctx, repeats, claims{logOf(first): nil}, func(pgx.Tx) error { return nil }); err != nil {
		return err
	}
	a.acknowledged.add(a.view.server, a.view.recorded, repeats)
	total := a.skipped.Add(int64(len(repeats)))
	now := time.Now().Unix()
	last := a.loggedAt.Load()
	if now-last >= 10 && a.loggedAt.CompareAndSwap(last, now) {
		a.log.Warn("kqpg: leaving out messages that are recorded already; that is normal after a crash, and a replay needs Forget",
			"group", first.Group, "topic", first.Topic, "partition", first.Partition, "offset", first.Offset, "skipped", total)
	}
	return nil
}

// Forget takes the offsets of a partition from one on out of the record, so that their messages are
// applied again. For a replay, call PauseTopic, Seek, Forget and ResumeTopic, in that order. It
// leaves the table of dead letters as it is.
func (s *Sink) Forget(ctx context.Context, group, topic string, partition int, from int64) error {
	group = strings.TrimSpace(group)
	topic = strings.TrimSpace(topic)
	t, err := s.prepare(ctx, group)
	if err != nil {
		return err
	}
	var batch pgx.Batch
	batch.Queue(beginOurs)
	batch.Queue(t.sql(lockClaims))
	batch.Queue(t.sql(forget), group, topic, partition, from)
	batch.Queue("COMMIT")
	if err := s.pool.SendBatch(ctx, &batch).Close(); err != nil {
		return fmt.Errorf("kqpg: forgetting: %w", err)
	}
	s.acknowledged.remove(func(l log) bool { return l.group == group && l.topic == topic && l.number == partition }, offsets{{from, math.MaxInt64}})
	return nil
}

func committedOf(l log, entries []entry) int64 {
	i := slices.IndexFunc(entries, func(e entry) bool { return logOf(&e.Source) == l })
	if i < 0 { // the origin of a letter, which was committed long ago
		return math.MaxInt64
	}
	return entries[i].Committed
}
