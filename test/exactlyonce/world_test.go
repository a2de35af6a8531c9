//go:build unix

package exactlyonce

import (
	"context"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"maps"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqpg"
	"github.com/kqbatch/kqbatch/test/rig"
)

var server *rig.Postgres

func TestMain(m *testing.M) {
	if !rig.Real() { // `make test` needs no PostgreSQL
		return
	}
	err := flag.Set("test.parallel", "6")
	if err == nil {
		server, err = rig.NewPostgres()
	}
	if err != nil {
		log.Fatal(err)
	}
	code := m.Run()
	server.Close()
	os.Exit(code)
}

type (
	batch = []kafka.Message
	apply = func(context.Context, pgx.Tx, batch) error
)

// A world is a database in which each message's value adds a row, and a topic.
type world struct {
	*rig.Cluster
	t    *testing.T
	url  string
	pool *pgxpool.Pool
	cfg  kqbatch.Config
	log  *slog.Logger
	next int // value
}

func newWorld(t *testing.T, cluster *rig.Cluster, settings ...string) *world {
	t.Parallel()
	name := sqlName()
	admin, err := pgx.Connect(t.Context(), server.URL)
	require.NoError(t, err)
	defer admin.Close(t.Context())
	_, err = admin.Exec(t.Context(), "CREATE DATABASE "+name)
	require.NoError(t, err)
	return worldAt(t, cluster, strings.Replace(server.URL, "/postgres?", "/"+name+"?", 1)+strings.Join(settings, ""))
}

func sqlName() string { return strings.ReplaceAll(rig.Name(), "-", "_") }

func connect(t *testing.T, url string) *pgxpool.Pool {
	pool, err := pgxpool.New(t.Context(), url+"&pool_max_conns=20")
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

func worldAt(t *testing.T, cluster *rig.Cluster, url string) *world {
	w := &world{Cluster: cluster, t: t, url: url, pool: connect(t, url)}
	w.log = slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelError}))
	w.exec("CREATE TABLE written (n serial, value text)")
	w.cfg = kqbatch.Config{
		Topic: w.Topic(1), Group: rig.Name(), Offset: "first", OrderedCommit: true, MinBytes: 1, Workers: 1, Processors: 8, ChunkSize: 10, MaxRetry: kqbatch.RetryForever,
	}
	return w
}

func (w *world) exec(sql string) {
	_, err := w.pool.Exec(w.t.Context(), sql)
	require.NoError(w.t, err)
}

func (w *world) texts(sql string) []string {
	rows, _ := w.pool.Query(w.t.Context(), sql)
	texts, err := pgx.CollectRows(rows, pgx.RowTo[string])
	require.NoError(w.t, err)
	return texts
}

func (w *world) written() []string { return w.texts("SELECT value FROM written ORDER BY n") }

// produce returns the values of n new messages, which have seven keys among them.
func (w *world) produce(n int) (values []string) {
	var records []*kgo.Record
	for range n {
		values, w.next = append(values, fmt.Sprint(w.next)), w.next+1
		records = append(records, &kgo.Record{Topic: w.cfg.Topic, Key: fmt.Append(nil, w.next*w.next%13), Value: fmt.Append(nil, w.next-1)})
	}
	w.Produce(records...)
	return values
}

func insert(ctx context.Context, tx pgx.Tx, msgs batch) error {
	var values []string
	for _, m := range msgs {
		values = append(values, string(m.Value))
	}
	_, err := tx.Exec(ctx, "INSERT INTO written (value) SELECT unnest($1::text[])", values)
	return err
}

func (w *world) sink(f apply, opts ...kqpg.Option) *kqpg.Sink {
	return kqpg.New(w.pool, func(ctx context.Context, tx pgx.Tx, msgs batch) error {
		if len(msgs) == 0 {
			w.t.Error("the function was given no messages")
		}
		return f(ctx, tx, msgs)
	}, append([]kqpg.Option{kqpg.WithLogger(w.log)}, opts...)...)
}

func (w *world) consumer(p kqbatch.BatchProcessor, opts ...kqbatch.Option) *kqbatch.Consumer {
	c := kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.Addrs}), w.cfg, p, append(opts, kqbatch.WithLogger(w.log),
		kqbatch.WithFlushInterval(20*time.Millisecond), kqbatch.WithBackoff(kqbatch.ExponentialBackoff(10*time.Millisecond, 100*time.Millisecond)))...)
	w.t.Cleanup(func() { _ = c.Stop(w.t.Context()) }) // which has ended
	return c
}

func (w *world) start(p kqbatch.BatchProcessor, opts ...kqbatch.Option) *kqbatch.Consumer {
	c := w.consumer(p, opts...)
	require.NoError(w.t, c.Start(context.Background()))
	return c
}

// toEnd runs a consumer until the group has committed all that is there.
func (w *world) toEnd(p kqbatch.BatchProcessor, opts ...kqbatch.Option) error {
	w.cfg.StopAtEnd = true
	defer func() { w.cfg.StopAtEnd = false }()
	ctx, cancel := context.WithTimeout(w.t.Context(), rig.Patience)
	defer cancel()
	return w.consumer(p, opts...).Run(ctx)
}

// reset stores an offset for the stopped group, as an operator would.
func (w *world) reset(offset int64) {
	var offsets kadm.Offsets
	offsets.AddOffset(w.cfg.Topic, 0, offset, -1)
	require.NoError(w.t, w.Admin.CommitAllOffsets(w.t.Context(), w.cfg.Group, offsets))
}

func (w *world) caughtUp() {
	w.t.Helper()
	rig.Until(w.t, "the lag is 0", func() bool { // a transaction's marker is written after its end is answered
		return maps.Equal(w.Ends(w.cfg.Topic), w.Committed(w.cfg.Group, w.cfg.Topic))
	})
}
