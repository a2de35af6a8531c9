//go:build unix

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqtest"
	"github.com/kqbatch/kqbatch/test/rig"
)

func TestMain(m *testing.M) {
	if os.Getenv("RUN_AS_COMMAND") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

// event is mostly an upsert, with text that would break a query built from strings.
func event(dice *rand.Rand, topic string) *kgo.Record {
	id := dice.IntN(300)
	r := &kgo.Record{Topic: topic, Partition: int32(id % 4), Key: fmt.Appendf(nil, `o'brien"%d`, id)}
	a := account{Name: fmt.Sprint(`'); DROP TABLE accounts; -- {\`, dice.Int()), Balance: dice.Int64N(1000)}
	switch n := dice.IntN(1000); {
	case n < 100:
		return r
	case n < 102:
		r.Value = []byte([]string{"not JSON", "{}"}[n%2])
		return r
	case n < 104:
		a.Balance = -1
	case n < 105:
		a.Name = "\x00"
	}
	r.Value, _ = json.Marshal(a)
	return r
}

// replay applies the records one at a time.
func replay(records []*kgo.Record) (table map[string]account, bad map[string]bool) {
	table, bad = map[string]account{}, map[string]bool{}
	for _, r := range records {
		var a account
		switch {
		case r.Value == nil:
			delete(table, string(r.Key))
		case json.Unmarshal(r.Value, &a) != nil || a.Balance < 0 || a.Name == "" || a.Name == "\x00":
			bad[fmt.Sprint(r.Partition, "/", r.Offset)] = true
		default:
			table[string(r.Key)] = a
		}
	}
	return table, bad
}

func readTable(t *testing.T, url string) map[string]account {
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	defer conn.Close(t.Context())
	var (
		table = map[string]account{}
		id    string
		a     account
	)
	rows, _ := conn.Query(t.Context(), "SELECT id, name, balance FROM accounts")
	_, err = pgx.ForEachRow(rows, []any{&id, &a.Name, &a.Balance}, func() error { table[id] = a; return nil })
	require.NoError(t, err)
	return table
}

func TestARedrivenLetterReplacesOnlyWhatIsOlder(t *testing.T) {
	rig.NeedReal(t)
	cluster, db := rig.New(t), rig.StartPostgres(t)
	pool, err := pgxpool.New(t.Context(), db.URL)
	require.NoError(t, err)
	defer pool.Close()
	_, err = pool.Exec(t.Context(), schema)
	require.NoError(t, err)
	topic, dead := cluster.Topic(1), cluster.Topic(1)
	consume := func(cfg kqbatch.Config, p kqbatch.BatchProcessor) {
		cfg.Workers, cfg.StopAtEnd, cfg.Offset = 1, true, "first"
		require.NoError(t, kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: cluster.Addrs}), cfg, p).Run(t.Context()))
	}
	write := func(p kqbatch.BatchProcessor, key string, value []byte) {
		cluster.Produce(&kgo.Record{Topic: topic, Key: []byte(key), Value: value})
		consume(kqbatch.Config{Topic: topic, Group: topic, DeadLetterTopic: dead}, p)
	}
	refuse := kqbatch.ProcessorFunc(func(context.Context, []kafka.Message) error { return assert.AnError })
	old, newer := []byte(`{"name":"old","balance":1}`), []byte(`{"name":"new","balance":2}`)

	write(refuse, "updated", old)
	write(&sink{pool}, "updated", newer)
	write(refuse, "deleted", old)
	write(&sink{pool}, "deleted", nil)
	write(&sink{pool}, "mended", old)
	write(refuse, "mended", newer)
	for _, r := range cluster.Read(dead) { // each again, as earlier releases wrote it
		cluster.Produce(&kgo.Record{Topic: dead, Key: r.Key, Value: r.Value, Headers: r.Headers[:7]})
	}
	write(refuse, "moved", old)
	topic = cluster.Topic(1) // which has another id, as if it were created again
	write(&sink{pool}, "moved", newer)

	consume(kqbatch.Config{Topic: dead, Group: dead}, kqbatch.Redrive(&sink{pool}, string(cluster.Read(dead)[0].Headers[7].Value)))
	assert.Equal(t, map[string]account{"updated": {"new", 2}, "mended": {"new", 2}, "moved": {"new", 2}}, readTable(t, db.URL))
}

func TestTheTableEqualsASerialReplayAfterKillsAndADatabaseCrash(t *testing.T) {
	rig.NeedReal(t)
	cluster, db, group := rig.New(t), rig.StartPostgres(t), rig.Name()
	topic := cluster.Topic(4)
	require.NoError(t, rig.CreateTopic(t.Context(), cluster.Admin, topic+".dead", 1))

	stopLoad := make(chan struct{})
	var load sync.WaitGroup
	endLoad := sync.OnceFunc(func() { close(stopLoad); load.Wait() })
	defer endLoad()
	load.Go(func() {
		dice := rand.New(rand.NewPCG(1, 1))
		for range 5000 {
			records := make([]*kgo.Record, 50)
			for i := range records {
				records[i] = event(dice, topic)
			}
			cluster.Produce(records...)
			select {
			case <-stopLoad:
				return
			case <-time.After(30 * time.Millisecond):
			}
		}
	})
	start := func() (kill func()) {
		cmd := exec.Command(os.Args[0], "-brokers", strings.Join(cluster.Addrs, ","), "-topic", topic, "-group", group, "-session-timeout", "6s")
		cmd.Env, cmd.Stderr = append(os.Environ(), "RUN_AS_COMMAND=1", "DATABASE_URL="+db.URL), t.Output()
		require.NoError(t, cmd.Start())
		kill = sync.OnceFunc(func() { _ = cmd.Process.Kill(); _ = cmd.Wait() })
		t.Cleanup(kill)
		return kill
	}
	progresses := func() {
		before := cluster.Committed(group, topic)[0]
		rig.Until(t, "the commit moves", func() bool { return cluster.Committed(group, topic)[0] > before })
	}
	for round := range 3 {
		kill := start()
		progresses()
		if round == 1 {
			require.NoError(t, db.Crash())
			time.Sleep(2 * time.Second)
			require.NoError(t, db.Start())
			progresses()
		}
		kill()
	}
	start()
	endLoad()
	ends := cluster.Ends(topic)
	rig.Until(t, "the lag is 0", func() bool { return maps.Equal(ends, cluster.Committed(group, topic)) })

	records := cluster.Read(topic)
	want, bad := replay(records)
	require.NotEmpty(t, want)
	assert.Equal(t, want, readTable(t, db.URL))
	dead := cluster.Read(topic + ".dead")
	require.NotEmpty(t, dead)
	for _, r := range dead { // a bad event that a later one in its batch replaces is never seen
		assert.Contains(t, bad, string(r.Headers[2].Value)+"/"+string(r.Headers[3].Value))
	}
	t.Logf("%d events, %d rows, %d bad events, %d dead letters", len(records), len(want), len(bad), len(dead))

	// Old events that come again, as those of a former owner may, change nothing.
	pool, err := pgxpool.New(t.Context(), db.URL)
	require.NoError(t, err)
	defer pool.Close()
	cfg := kqbatch.Config{Topic: topic, Group: rig.Name(), Offset: "first", StopAtEnd: true, Workers: 1}
	require.NoError(t, kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: cluster.Addrs}), cfg, kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
		if msgs[0].Offset == 0 {
			_ = (&sink{pool}).ProcessBatch(ctx, msgs[:min(len(msgs), 20)]) // some are bad
		}
		return nil
	})).Run(t.Context()))
	assert.Equal(t, want, readTable(t, db.URL))

	// Those of a topic that is created again do, from offset 0 on. Each run of kqtest has a topic of its own.
	id := slices.Min(slices.Collect(maps.Keys(want)))
	require.Empty(t, kqtest.Run(t, cfg, &sink{pool}, []kafka.Message{{Key: []byte(id), Value: []byte(`{"name":"new","balance":1}`)}}).Failed)
	assert.Equal(t, account{"new", 1}, readTable(t, db.URL)[id])
}
