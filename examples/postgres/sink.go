package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
)

// ByKey keeps a key in order within one consumer. But a replay takes the key back
// to older events, and a call that was cut short can land after the next owner's.
// So each row keeps the place of the event that wrote it, and only a later one replaces it.
// A deleted row stays, marked, or an old event would bring it back.
//
// A truncated log reuses offsets under a higher leader epoch, and a topic that is created
// again under another id. Ids have no order, so an event with another one counts, unless it
// is a redriven dead letter and older by its time. An old dead letter has only its offset.
// Offsets compare only within a partition: do not add partitions to the topic.
const schema = `
CREATE TABLE IF NOT EXISTS account_versions (
	id           text PRIMARY KEY,
	name         text NOT NULL,
	balance      bigint NOT NULL CHECK (balance >= 0),
	deleted      boolean NOT NULL,
	kafka_offset bigint NOT NULL
);
ALTER TABLE account_versions ADD COLUMN IF NOT EXISTS leader_epoch integer, ADD COLUMN IF NOT EXISTS topic_id bytea,
	ADD COLUMN IF NOT EXISTS kafka_time timestamptz;
CREATE OR REPLACE VIEW accounts AS SELECT id, name, balance FROM account_versions WHERE NOT deleted`

// One statement cannot change a row twice, so it takes each key's newest event.
// An older one in the same batch is never checked, and so is never a dead letter.
// Sorted rows keep two overlapping owners from deadlocking.
const apply = `
INSERT INTO account_versions AS v
SELECT DISTINCT ON (id) * FROM unnest($1::text[], $2::text[], $3::bigint[], $4::boolean[], $5::bigint[], $6::integer[], $7::bytea[], $8::timestamptz[])
	AS event(id, name, balance, deleted, kafka_offset, leader_epoch, topic_id, kafka_time)
ORDER BY id, kafka_offset DESC
ON CONFLICT (id) DO UPDATE
SET name = excluded.name, balance = excluded.balance, deleted = excluded.deleted,
	kafka_offset = excluded.kafka_offset, kafka_time = excluded.kafka_time,
	leader_epoch = coalesce(excluded.leader_epoch, v.leader_epoch), topic_id = coalesce(excluded.topic_id, v.topic_id)
WHERE CASE
	WHEN excluded.topic_id IS NULL OR v.topic_id IS NULL THEN v.kafka_offset < excluded.kafka_offset
	WHEN v.topic_id = excluded.topic_id THEN (v.leader_epoch, v.kafka_offset) < (excluded.leader_epoch, excluded.kafka_offset)
	ELSE NOT $9 OR v.kafka_time < excluded.kafka_time
END`

type account struct {
	Name    string `json:"name"`
	Balance int64  `json:"balance"`
}

// parse gives the zero account for a deletion.
func parse(value []byte) (a account, ok bool) {
	var fields struct {
		Name    *string
		Balance *int64
	}
	if json.Unmarshal(value, &fields) != nil || fields.Name == nil || fields.Balance == nil {
		return a, value == nil
	}
	return account{*fields.Name, *fields.Balance}, true
}

type sink struct{ pool *pgxpool.Pool }

func (s *sink) ProcessBatch(ctx context.Context, msgs []kafka.Message) error {
	source, _ := kqbatch.SourceOf(ctx, msgs[0]) // every message of a call has one
	if source.Letter == nil {
		return s.write(ctx, msgs, false)
	}
	var failed kqbatch.BatchError
	for i, m := range msgs { // dead letters come from any log and in any order, so each meets the guard alone
		failed.Add(m, s.write(ctx, msgs[i:i+1], true))
	}
	return failed.Err()
}

func (s *sink) write(ctx context.Context, msgs []kafka.Message, redriven bool) error {
	var (
		failed            kqbatch.BatchError
		ids, names        []string
		balances, offsets []int64
		deleted           []bool
		epochs            []*int32
		topicIDs          [][]byte
		times             []time.Time
	)
	for _, m := range msgs {
		a, ok := parse(m.Value)
		if m.Key == nil || !ok {
			failed.Add(m, kqbatch.Permanent(errors.New("want a key, and JSON with a name and a balance, or a nil value")))
			continue
		}
		ids = append(ids, string(m.Key))
		names = append(names, a.Name)
		balances = append(balances, a.Balance)
		deleted = append(deleted, m.Value == nil)
		offsets = append(offsets, m.Offset)
		times = append(times, m.Time)
		topicID, epoch := logOf(ctx, m)
		topicIDs = append(topicIDs, topicID)
		epochs = append(epochs, epoch)
	}
	if _, err := s.pool.Exec(ctx, apply, ids, names, balances, deleted, offsets, epochs, topicIDs, times, redriven); err != nil {
		return classify(err)
	}
	return failed.Err()
}

// logOf returns the log that m was first read from, or NULLs if that is not known.
func logOf(ctx context.Context, m kafka.Message) (topicID []byte, epoch *int32) {
	source, _ := kqbatch.SourceOf(ctx, m)
	if source.TopicID == [16]byte{} {
		return nil, nil
	}
	return source.TopicID[:], &source.LeaderEpoch
}

// classify marks the errors that some row has caused: classes 22 (data), 23
// (constraints) and 54 (a key too long to index). Bisection then finds the row.
// PostgreSQL's own text can quote the data, so only its code is passed on.
func classify(err error) error {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		for _, class := range []string{"22", "23", "54"} {
			if strings.HasPrefix(pgErr.Code, class) {
				return kqbatch.Permanent(fmt.Errorf("the database refuses the row: SQLSTATE %s %s", pgErr.Code, pgErr.ConstraintName))
			}
		}
	}
	return err
}
