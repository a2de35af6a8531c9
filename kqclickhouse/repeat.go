package kqclickhouse

import (
	"context"
	"fmt"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
)

const (
	// A batch that is no Repeat can still have been inserted, by the next owner of a process that was
	// frozen. That takes longer than frozenTime, and this process finds out within wakeTime.
	frozenTime = 2 * time.Second
	wakeTime   = 3 * time.Second
	// clockSlack covers the clocks of two consumers, and the whole seconds of ClickHouse's.
	clockSlack = 5 * time.Second
)

// landedAndForgotten returns how many rows the table has of a batch whose token it may have
// forgotten. It is 0 if the batch can be sent.
func (s *Sink) landedAndForgotten(ctx context.Context, l *layout, batch kqbatch.BatchInfo) (uint64, error) {
	age := time.Since(batch.Time)
	if !batch.Repeat && age < frozenTime {
		return 0, nil
	}
	for _, t := range l.tables {
		remembers, err := s.remembers(ctx, t, age+clockSlack)
		switch {
		case err != nil:
			return 0, serverError("counting the blocks of "+t.String(), err)
		case remembers:
			continue
		case l.idColumn != "":
			return s.count(ctx, l, batch)
		case batch.Repeat:
			return 0, cannotTell(t, batch)
		}
		select { // if it is still the owner then, nobody else has had the batch
		case <-time.After(wakeTime):
		case <-ctx.Done():
		}
		return 0, ctx.Err()
	}
	return 0, nil
}

// remembers reports whether a table is sure to have every token of the last while.
//
// Each block takes the next number: of its partition in a replicated table, and otherwise of the table.
// So no more have come than the highest number now, less the highest in a part that is older than that.
func (s *Sink) remembers(ctx context.Context, t table, last time.Duration) (bool, error) {
	if t.period > 0 && last >= t.period {
		return false, nil
	}
	counter := "''"
	if t.replicated {
		counter = "partition_id"
	}
	var blocks int64
	err := s.conn.QueryRow(ctx, `SELECT toInt64(sum(blocks)) FROM (
		SELECT max(max_block_number + 1) - maxIf(max_block_number + 1, modification_time < now() - ?) AS blocks
		FROM system.parts WHERE database = ? AND table = ? GROUP BY `+counter+`)`, int64(last.Seconds()), t.database, t.table).Scan(&blocks)
	return uint64(blocks) < t.window, err
}

// count returns the rows that the table has of a batch, under either of its tokens.
func (s *Sink) count(ctx context.Context, l *layout, batch kqbatch.BatchInfo) (rows uint64, err error) {
	query := fmt.Sprintf("SELECT count() FROM %v WHERE %s IN (?, ?)", l.tables[0], quote(l.idColumn))
	if err := s.conn.QueryRow(ctx, query, batch.ID, secondToken(batch)).Scan(&rows); err != nil {
		return 0, serverError("counting the rows of a batch", err)
	}
	return rows, nil
}

func secondToken(batch kqbatch.BatchInfo) string { return batch.ID + "-again" }

// confirm checks that a repeat which may have been ignored is in the table. One that is not replicated
// stores a token just before the rows, so a crash between the two leaves it ignoring a batch that it does not have.
func (s *Sink) confirm(ctx context.Context, l *layout, batch kqbatch.BatchInfo, msgs []kafka.Message, rows uint64) error {
	if l.idColumn == "" || l.tables[0].replicated || l.expires {
		return nil
	}
	landed, err := s.count(ctx, l, batch)
	if err != nil {
		return err
	}
	if landed > 0 {
		return l.requireWhole(batch, landed, rows)
	}
	block, err := s.build(ctx, l, secondToken(batch), msgs)
	if err != nil {
		return err
	}
	defer block.Close()
	if err := block.Send(); err != nil {
		return serverError("inserting", err)
	}
	return nil
}

// requireWhole stops the consumer if only some of a batch's partitions have landed, and no token can complete it.
func (l *layout) requireWhole(batch kqbatch.BatchInfo, landed, rows uint64) error {
	if landed >= rows {
		return nil
	}
	return kqbatch.Fatal(fmt.Errorf("kqclickhouse: %v has %d of the %d rows of %s; to have it inserted whole, run: DELETE FROM %[1]v WHERE startsWith(%[5]s, '%[6]s')",
		l.tables[0], landed, rows, describe(batch), quote(l.idColumn), batch.ID))
}

func cannotTell(t table, batch kqbatch.BatchInfo) error {
	return kqbatch.Fatal(fmt.Errorf("kqclickhouse: %s may be inserted already, and %v may have forgotten its token. Find how far the table has that partition, and reset the group to there. "+
		"A MergeTree table can tell by itself, for later batches, with: ADD COLUMN batch_id String MATERIALIZED %s", describe(batch), t, idExpression))
}

func describe(batch kqbatch.BatchInfo) string {
	return fmt.Sprintf("the batch of %s/%d offsets %d to %d", batch.Topic, batch.Partition, batch.From, batch.To-1)
}
