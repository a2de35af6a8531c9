package kqclickhouse

import (
	"context"
	"errors"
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

// A past is what is known of the earlier inserts of a batch.
type past struct {
	forgetful *table // one that may have forgotten the token, or nil
	// counted says that rows is all that the table has of the batch. Without it, 0 means nothing.
	counted bool
	rows    uint64
}

// pastOf returns the zero value for a batch that is sure to be new.
func (s *Sink) pastOf(ctx context.Context, l *layout, batch kqbatch.BatchInfo) (p past, err error) {
	age := time.Since(batch.Time)
	if !batch.Repeat && age < frozenTime {
		return p, nil
	}
	for i, t := range l.tables {
		remembers, err := s.remembers(ctx, t, age+clockSlack)
		if err != nil {
			return p, serverError("counting the blocks of "+t.String(), err)
		}
		if !remembers {
			p.forgetful = &l.tables[i]
		}
	}
	if l.idColumn != "" && (batch.Repeat || p.forgetful != nil) {
		p.rows, p.counted, err = s.count(ctx, l, batch)
	}
	return p, err
}

// requireSafe returns nil if a batch that the table is not known to have may be sent.
func (p past) requireSafe(ctx context.Context, batch kqbatch.BatchInfo) error {
	switch {
	case p.forgetful == nil, p.counted:
		return nil
	case batch.Repeat:
		return cannotTell(*p.forgetful, batch)
	}
	select { // if this process is still the owner then, nobody else has had the batch
	case <-time.After(wakeTime):
	case <-ctx.Done():
	}
	return ctx.Err()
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

// count returns the rows that the table has of a batch, under either of its tokens. That is not sure
// to be all if the table has been altered since the batch was cut: the column may be newer than the rows.
func (s *Sink) count(ctx context.Context, l *layout, batch kqbatch.BatchInfo) (rows uint64, all bool, err error) {
	own := l.tables[0]
	var unalteredFor int64
	query := fmt.Sprintf("SELECT count() FROM %v WHERE %s IN (?, ?)", own, quote(l.idColumn))
	err = errors.Join(
		s.conn.QueryRow(ctx, query, batch.ID, secondToken(batch)).Scan(&rows),
		s.conn.QueryRow(ctx, "SELECT toInt64(now() - metadata_modification_time) FROM system.tables WHERE database = ? AND name = ?", own.database, own.table).Scan(&unalteredFor))
	if err != nil {
		return 0, false, serverError("counting the rows of a batch", err)
	}
	return rows, rows > 0 || time.Duration(unalteredFor-1)*time.Second > time.Since(batch.Time), nil
}

func secondToken(batch kqbatch.BatchInfo) string { return batch.ID + "-again" }

// confirm checks that a repeat which may have been ignored is in the table. One that is not replicated
// stores a token just before the rows, so a crash between the two leaves it ignoring a batch that it does not have.
func (s *Sink) confirm(ctx context.Context, l *layout, batch kqbatch.BatchInfo, msgs []kafka.Message, rows uint64) error {
	if l.idColumn == "" || l.tables[0].replicated || l.expires {
		return nil
	}
	landed, all, err := s.count(ctx, l, batch)
	if err != nil || !all {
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

// whole reports whether so many of a batch's rows show that it has been inserted. Under a TTL, some may be gone again.
func (l *layout) whole(landed, rows uint64) bool {
	return landed >= rows || landed > 0 && (!l.partitioned || l.expires)
}

// requireWhole stops the consumer if only some of a batch's partitions have landed, and no token can complete it.
func (l *layout) requireWhole(batch kqbatch.BatchInfo, landed, rows uint64) error {
	if l.whole(landed, rows) {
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
