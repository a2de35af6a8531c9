//go:build unix

package main

import (
	"context"
	"database/sql"
	"os"
	"os/exec"
	"strconv"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqtest"
	"github.com/kqbatch/kqbatch/test/rig"
)

func TestMain(m *testing.M) {
	if os.Getenv(rig.AsCommand) != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

func dsn(server *rig.Server) string { return "root@tcp(" + server.Addr + ")/test" }

func connect(t *testing.T, server *rig.Server) *sink {
	db, err := sql.Open("mysql", dsn(server))
	require.NoError(t, err)
	t.Cleanup(func() { _ = db.Close() })
	s := &sink{db}
	require.NoError(t, s.createTables(t.Context()))
	return s
}

func (s *sink) count(t *testing.T, query string) (n int) {
	require.NoError(t, s.db.QueryRowContext(t.Context(), query).Scan(&n))
	return n
}

func TestEachMessageIsThereOnceAfterKills(t *testing.T) {
	server := rig.Serve(t, rig.MariaDB)
	cluster := rig.New(t)
	topic := cluster.Topic(4)
	const messages = 20_000
	rig.Ordeal{
		Topic: topic, Group: topic, Messages: messages, Kills: 6, Sink: server, SinkKills: 1,
		Value: func(i int) []byte { return []byte("'); DROP TABLE events; -- " + strconv.Itoa(i)) },
		Command: func(instance string) *exec.Cmd {
			cmd := exec.Command(os.Args[0], "-brokers", cluster.Addrs[0], "-topic", topic, "-group", topic, "-instance", instance)
			cmd.Env = []string{"DATABASE_DSN=" + dsn(server)}
			return cmd
		},
	}.Run(t, cluster)
	s := connect(t, server)
	assert.Equal(t, messages, s.count(t, "SELECT count(*) FROM events"))
	assert.Equal(t, messages, s.count(t, "SELECT count(DISTINCT event_key) FROM events"))
}

func TestARepeatIsIgnoredAndAPrunedBatchIsRefused(t *testing.T) {
	s := connect(t, rig.Serve(t, rig.MariaDB))
	cfg := kqbatch.Config{Repeatable: true}
	msgs := []kafka.Message{{Value: []byte("a")}, {Key: []byte("deleted")}}

	fourAtOnce := kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
		var calls errgroup.Group
		for range 4 {
			calls.Go(func() error { return s.ProcessBatch(ctx, msgs) })
		}
		return calls.Wait()
	})
	require.NoError(t, kqtest.Run(t, cfg, fourAtOnce, msgs).Err)
	assert.Equal(t, 2, s.count(t, "SELECT count(*) FROM events"))
	assert.Equal(t, 1, s.count(t, "SELECT count(*) FROM events WHERE event_value IS NULL"))

	prunedAfterward := kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
		defer func() { assert.NoError(t, s.prune(t.Context(), time.Now().Add(time.Second))) }()
		return s.ProcessBatch(ctx, msgs)
	})
	require.ErrorContains(t, kqtest.Run(t, cfg, prunedAfterward, msgs).Err, "older than the ids that are kept")
	assert.Equal(t, 4, s.count(t, "SELECT count(*) FROM events"))
	assert.Zero(t, s.count(t, "SELECT count(*) FROM batches"))

	require.ErrorContains(t, kqtest.Run(t, kqbatch.Config{}, s, msgs).Err, "needs Config.Repeatable")
}
