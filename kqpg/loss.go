package kqpg

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5"

	"github.com/kqbatch/kqbatch"
)

// A failover to a standby that lags, or a restore, takes back transactions that Kafka's commit has
// passed. The record goes back with them, so reading those messages again applies exactly what is
// missing. This file notices that it is needed. A sink remembers what each server has acknowledged,
// and looks for that when it meets another. What it misses goes into kqpg_lost, so that a restart
// does not simply go on.

// maxRemembered bounds the spans that a sink remembers of one log. The newest are lost first.
const maxRemembered = 4096

const (
	// readEndBelow gives the end of what a partition has recorded below an offset.
	readEndBelow = `SELECT max(upper(offsets * int8multirange(int8range(NULL, $5::bigint)))) FROM {schema}kqpg_claims
WHERE (consumer_group, topic, topic_id, partition) = ($1::text, $2::text, $3::uuid, $4::integer)`
	readTop = `SELECT max(upper(offsets)) FROM {schema}kqpg_claims
WHERE (consumer_group, topic, topic_id, partition) = ($1::text, $2::text, $3::uuid, $4::integer)`
	noteLost = `INSERT INTO {schema}kqpg_lost AS lost VALUES ($1, $2, $3::uuid, $4, $5)
ON CONFLICT (consumer_group, topic, topic_id, partition) DO UPDATE SET seek_to = least(lost.seek_to, excluded.seek_to)`
	readLost = `SELECT seek_to FROM {schema}kqpg_lost
WHERE (consumer_group, topic, topic_id, partition) = ($1::text, $2::text, $3::uuid, $4::integer)`
	clearLost = `DELETE FROM {schema}kqpg_lost
WHERE (consumer_group, topic, topic_id, partition, seek_to) = ($1::text, $2::text, $3::uuid, $4::integer, $5::bigint)`
)

// acknowledged is the offsets that a sink has settled, by the server that had them.
type acknowledged struct {
	mu       sync.Mutex
	byServer map[string]claims
	met      sync.Map // partitions
}

// add remembers the part of c that is where entries were read.
func (k *acknowledged) add(server string, c claims, entries []entry) {
	read := claims{}
	for l := range runsOf(entries) {
		read[l] = c[l]
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.merge(server, read)
}

func (k *acknowledged) merge(server string, c claims) {
	if k.byServer == nil {
		k.byServer = map[string]claims{}
	}
	if k.byServer[server] == nil {
		k.byServer[server] = claims{}
	}
	for l, set := range c {
		all := k.byServer[server][l].union(set)
		k.byServer[server][l] = all[max(len(all)-maxRemembered, 0):]
	}
}

// elsewhere returns what servers other than this one have acknowledged.
func (k *acknowledged) elsewhere(server string) claims {
	k.mu.Lock()
	defer k.mu.Unlock()
	all := claims{}
	for other, c := range k.byServer {
		if other == server {
			continue
		}
		for l, set := range c {
			all[l] = all[l].union(set)
		}
	}
	return all
}

// checked notes that of the offsets in sought, server has found. The others are in kqpg_lost.
func (k *acknowledged) checked(server string, sought, found claims) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for other, c := range k.byServer {
		if other == server {
			continue
		}
		for l := range c {
			c[l] = c[l].minus(sought[l])
		}
		maps.DeleteFunc(c, func(_ log, set offsets) bool { return len(set) == 0 })
		if len(c) == 0 {
			delete(k.byServer, other)
		}
	}
	k.merge(server, found)
}

func (k *acknowledged) remove(chosen func(log) bool, set offsets) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, c := range k.byServer {
		for l := range c {
			if chosen(l) {
				c[l] = c[l].minus(set)
			}
		}
	}
}

// checkForLoss returns a Fatal error if the database has lost what Kafka will not deliver again.
func (a *attempt) checkForLoss(ctx context.Context, entries []entry) error {
	if sought := a.acknowledged.elsewhere(a.view.server); len(sought) > 0 {
		if err := a.verify(ctx, sought); err != nil {
			return err
		}
	}
	for l, run := range runsOf(entries) {
		if err := a.checkKnownLoss(ctx, l.partition, run); err != nil {
			return err
		}
		if _, met := a.acknowledged.met.LoadOrStore(l.partition, true); !met {
			a.warnOfGap(ctx, l.partition, run[0].Committed)
		}
	}
	return nil
}

// verify looks for the offsets that other servers have acknowledged.
func (a *attempt) verify(ctx context.Context, sought claims) error {
	found, err := a.read(ctx, sought)
	if err != nil {
		return err
	}
	lost := map[partition]int64{}
	for l, set := range sought {
		missing := set.minus(found.recorded[l])
		if len(missing) == 0 {
			continue
		}
		seekTo := missing[0].from
		var recordedTo *int64 // the loss may reach back into what another process had applied
		if err := a.queryRow(ctx, readEndBelow, l.partition.args(seekTo), &recordedTo); err != nil {
			return err
		}
		if recordedTo != nil {
			seekTo = *recordedTo
		}
		if other, known := lost[l.partition]; !known || seekTo < other {
			lost[l.partition] = seekTo
		}
	}
	for p, seekTo := range lost {
		if err := a.queryRow(ctx, noteLost, p.args(seekTo)); err != nil {
			return errors.Join(lossError(lost), err)
		}
	}
	a.acknowledged.checked(found.server, sought, found.recorded)
	if len(lost) > 0 {
		return lossError(lost)
	}
	return nil
}

// checkKnownLoss refuses a partition that is in kqpg_lost, until it is read from there again.
func (a *attempt) checkKnownLoss(ctx context.Context, p partition, entries []entry) error {
	if !a.view.anyLost {
		return nil
	}
	var seekTo *int64
	if err := a.queryRow(ctx, readLost, p.args(), &seekTo); err != nil || seekTo == nil {
		return err
	}
	for _, e := range entries {
		switch cover := coverOf(&e.Source); {
		case cover.from <= *seekTo && *seekTo < cover.to:
			return a.queryRow(ctx, clearLost, p.args(*seekTo))
		case e.Committed > *seekTo:
			return lossError(map[partition]int64{p: *seekTo})
		}
	}
	return nil
}

// warnOfGap is for a loss while no sink ran. That looks the same as a seek, so it stops nothing.
func (a *attempt) warnOfGap(ctx context.Context, p partition, committed int64) {
	const marker = 1
	var top *int64
	if err := a.queryRow(ctx, readTop, p.args(), &top); err == nil && top != nil && *top+marker < committed {
		a.log.Warn("kqpg: Kafka's commit is past the end of the record; unless a seek or an error handler passed those messages, the database has lost them: seek back",
			"group", p.group, "topic", p.topic, "partition", p.number, "record_end", *top, "committed", committed)
	}
}

func lossError(lost map[partition]int64) error {
	var seeks []string
	for p, seekTo := range lost {
		seeks = append(seeks, fmt.Sprintf("topic %q, partition %d to offset %d", p.topic, p.number, seekTo))
	}
	slices.Sort(seeks)
	return kqbatch.Fatal(fmt.Errorf("kqpg: the database has lost transactions that it had committed, as in a failover or a restore; "+
		"reset the whole group to before the oldest that can be lost, and at least seek %s; "+
		"the table kqpg_lost lists the partitions that are known, and if those messages cannot come again, delete its rows", strings.Join(seeks[:min(len(seeks), 10)], "; ")))
}

// queryRow runs one statement of our own. It leaves into alone if there is no row.
func (a *attempt) queryRow(ctx context.Context, sql string, args []any, into ...any) error {
	var batch pgx.Batch
	batch.Queue(beginOurs)
	batch.Queue(a.tables.sql(sql), args...).Query(func(rows pgx.Rows) error {
		_, err := pgx.ForEachRow(rows, into, func() error { return nil })
		return err
	})
	batch.Queue("COMMIT")
	if err := a.conn.SendBatch(ctx, &batch).Close(); err != nil {
		return fmt.Errorf("kqpg: checking for lost transactions: %w", err)
	}
	return nil
}
