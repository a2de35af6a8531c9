package kqpg

import (
	"context"
	"sync"

	"github.com/jackc/pgx/v5"
)

// foldEvery is how many claims of a busy log are folded at once.
const foldEvery = 32

// foldClaims replaces a log's open rows by their union, and waits for nobody. It changes no offset, so
// it need not be durable. Each message that is never recorded leaves a hole: once those below
// Kafka's commit ($6) take 2 kB, they are sealed in a row of their own, or each fold would cost more.
const foldClaims = `WITH taken AS (
	DELETE FROM {schema}kqpg_claims WHERE id = ANY (ARRAY(
		SELECT id FROM {schema}kqpg_claims
		WHERE (consumer_group, topic, topic_id, partition, leader_epoch, state) = ($1::text, $2::text, $3::uuid, $4::integer, $5::integer, 'open')
		FOR UPDATE SKIP LOCKED))
	RETURNING offsets
), whole AS MATERIALIZED (
	SELECT range_agg(part) AS offsets FROM taken, unnest(offsets) AS part
), split AS MATERIALIZED (
	SELECT offsets, CASE WHEN pg_column_size(old) > 2000 THEN old ELSE '{}' END AS sealed
	FROM whole, LATERAL (SELECT offsets * int8multirange(int8range(NULL, $6::bigint))) AS below(old)
)
INSERT INTO {schema}kqpg_claims
SELECT $1::text, $2::text, $3::uuid, $4::integer, $5::integer, part, state
FROM split, LATERAL (VALUES (offsets - sealed, 'open'), (sealed, 'sealed')) AS parts(part, state) WHERE NOT isempty(part)`

// folds decides when a log is folded: after foldEvery claims, and when its last transaction ends.
type folds struct {
	mu   sync.Mutex
	logs map[log]unfolded
}

type unfolded struct{ running, claims int }

func (f *folds) begin(wanted claims) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.logs == nil {
		f.logs = map[log]unfolded{}
	}
	for l := range wanted {
		u := f.logs[l]
		u.running++
		f.logs[l] = u
	}
}

// end returns the logs that the caller is to fold.
func (f *folds) end(wanted claims, committed bool) (due []log) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for l := range wanted {
		u := f.logs[l]
		u.running--
		if committed {
			u.claims++
		}
		if committed && (u.running == 0 || u.claims >= foldEvery) {
			due = append(due, l)
			u.claims = 0
		}
		f.logs[l] = u
		if u.running == 0 {
			delete(f.logs, l)
		}
	}
	return due
}

// fold only logs a failure, because the messages are applied, and the next fold takes these rows too.
func (a *attempt) fold(ctx context.Context, logs []log, entries []entry) {
	if len(logs) == 0 {
		return
	}
	var batch pgx.Batch
	batch.Queue(beginOurs)
	batch.Queue("SET LOCAL synchronous_commit = off")
	for _, l := range logs {
		batch.Queue(a.tables.sql(foldClaims), l.args(committedOf(l, entries))...)
	}
	batch.Queue("COMMIT")
	err := a.conn.SendBatch(ctx, &batch).Close()
	if err != nil && ctx.Err() == nil && !conflicted(err) {
		a.log.Warn("kqpg: cannot fold the record, which grows meanwhile", "error", err)
	}
}
