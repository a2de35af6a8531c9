package kqpg

import (
	"context"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
)

const bury = `INSERT INTO {schema}kqpg_dead_letters
	(consumer_group, topic, topic_id, partition, leader_epoch, kafka_offset, key, value, header_keys, header_values, kafka_time, error, attempts)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)`

// DeadLetter is for kqbatch.WithDeadLetter. It stores failures in the table kqpg_dead_letters, and
// records their offsets in the same transaction. So each message is applied or dead, once: one
// that turns out to be recorded, as after a commit whose answer was lost, is not stored.
func (s *Sink) DeadLetter(ctx context.Context, failures []kqbatch.Failure) error {
	msgs := make([]kafka.Message, len(failures))
	for i, f := range failures {
		msgs[i] = f.Message
	}
	entries, err := locate(ctx, msgs)
	if err != nil {
		return err
	}
	if err := s.checkFailedLater(ctx, entries); err != nil {
		return err
	}
	return redact(s.once(ctx, entries, func(tx pgx.Tx, t *tables, fresh []entry) error {
		var batch pgx.Batch
		for _, e := range fresh {
			f := failures[e.index]
			m := msgs[e.index]
			keys := make([][]byte, len(m.Headers))
			values := make([][]byte, len(m.Headers))
			for i, h := range m.Headers {
				keys[i] = append([]byte{}, h.Key...)
				values[i] = h.Value
			}
			// What PostgreSQL cannot hold must not keep the message from being stored.
			at := pgtype.Timestamptz{Time: m.Time, Valid: !m.Time.IsZero() && m.Time.Year() <= 9999}
			text := strings.ToValidUTF8(strings.ReplaceAll(f.Err.Error(), "\x00", "\uFFFD"), "\uFFFD")
			batch.Queue(t.sql(bury), logOf(&e.Source).args(e.Offset, m.Key, m.Value, keys, values, at, text, f.Attempts)...)
		}
		if err := tx.SendBatch(ctx, &batch).Close(); err != nil {
			return fmt.Errorf("kqpg: storing dead letters: %w", err)
		}
		return nil
	}))
}
