//go:build unix

package main

import (
	"errors"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/kqbatch/kqbatch/test/rig"
)

// number runs a statement on the primary, and returns 0 if it has no result.
func (s *storm) number(sql string) (n int64) {
	conn := s.connect()
	defer conn.Close(s.t.Context())
	if err := conn.QueryRow(s.t.Context(), sql).Scan(&n); !errors.Is(err, pgx.ErrNoRows) {
		require.NoError(s.t, err)
	}
	return n
}

// failOver loses the standby while the consumers are at work, and then the primary. So the new
// primary lacks the last transactions, which under asynchronous replication were acknowledged.
func (s *storm) failOver(produce func()) {
	const total = "SELECT coalesce(sum(cents), 0)::bigint FROM balances"
	before := s.Committed(s.group, s.topic)
	written := s.number("SELECT (pg_current_wal_flush_lsn() - '0/0')::bigint")
	rig.Until(s.t, "the standby has what is committed", func() bool {
		return s.number("SELECT (flush_lsn - '0/0')::bigint FROM pg_stat_replication WHERE flush_lsn IS NOT NULL") >= written
	})
	require.NoError(s.t, s.standby.Crash())
	produce()
	s.progresses()
	s.takenBack += s.number(total)
	require.NoError(s.t, errors.Join(s.db.Crash(), s.standby.Start(), s.standby.Promote()))
	s.db, s.standby = s.standby, s.db
	s.takenBack -= s.number(total)
	require.NoError(s.t, s.standby.Follow(s.db))
	if !s.synchronous {
		time.Sleep(session) // in which the consumers may notice, or go on
		s.recoverFrom(before)
	}
}

// recoverFrom takes the steps of docs/exactly-once.md.
func (s *storm) recoverFrom(before map[int32]int64) {
	for _, member := range s.members {
		_ = member.Process.Signal(syscall.SIGTERM) // it may have stopped itself
		_ = member.Wait()
	}
	var offsets kadm.Offsets
	for partition, offset := range before {
		offsets.AddOffset(s.topic, partition, offset, -1)
	}
	rig.Until(s.t, "the group is reset", func() bool { return s.Admin.CommitAllOffsets(s.t.Context(), s.group, offsets) == nil })
	for slot := range s.members {
		s.start(slot)
	}
}
