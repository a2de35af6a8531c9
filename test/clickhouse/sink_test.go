//go:build unix

package clickhouse

import (
	"context"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2"
	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"
	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqclickhouse"
	"github.com/kqbatch/kqbatch/kqtest"
	"github.com/kqbatch/kqbatch/test/rig"
)

const (
	idColumn = ", batch_id String MATERIALIZED getSetting('insert_deduplication_token')"
	window   = " SETTINGS non_replicated_deduplication_window = "
)

// A database is one test's own.
type database struct {
	driver.Conn
	t    *testing.T
	name string
}

// sql replaces "db." with the database's name.
func (d database) sql(text string) string { return strings.ReplaceAll(text, "db.", d.name+".") }

func (d database) exec(statements ...string) {
	for _, statement := range statements {
		assert.NoError(d.t, d.Exec(d.t.Context(), d.sql(statement)))
	}
}

func (d database) count(table string) int {
	var n uint64
	require.NoError(d.t, d.QueryRow(d.t.Context(), d.sql("SELECT count() FROM "+table)).Scan(&n))
	return int(n)
}

// appendOffsets does what the driver's own examples do with a batch.
func appendOffsets(_ context.Context, block driver.Batch, msgs []kafka.Message) error {
	defer block.Close()
	for _, m := range msgs {
		if err := block.Append(m.Offset); err != nil {
			return err
		}
		_ = block.Flush()
	}
	return block.Send()
}

func (d database) sink(table string) *kqclickhouse.Sink {
	return kqclickhouse.New(d, d.sql(table), appendOffsets)
}

// run gives a processor one batch of ten messages, which kqtest repeats.
func (d database) run(p kqbatch.BatchProcessor) kqtest.Result {
	return kqtest.Run(d.t, kqbatch.Config{Repeatable: true, ProcessTimeout: time.Minute}, p, make([]kafka.Message, 10))
}

// runWith does something between the first call and its repeat.
func (d database) runWith(s *kqclickhouse.Sink, between func()) error {
	return d.run(kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
		if batch, _ := kqbatch.BatchOf(ctx); batch.Repeat {
			between()
		}
		return s.ProcessBatch(ctx, msgs)
	})).Err
}

func (d database) crowdOut() {
	for i := range 12 {
		d.exec("INSERT INTO db.t SETTINGS async_insert = 0 VALUES (" + strconv.Itoa(100+i) + ")")
	}
}

// mend runs the statements that an error gives.
func (d database) mend(err error) {
	require.Error(d.t, err)
	statements := regexp.MustCompile(`run: (.*)`).FindAllStringSubmatch(err.Error(), -1)
	require.NotEmpty(d.t, statements, "%v", err)
	for _, statement := range statements {
		d.exec(statement[1])
	}
}

var tests = map[string]func(*testing.T, database){
	"a table and its views are refused until their errors are followed": func(t *testing.T, d database) {
		d.exec("CREATE TABLE db.`my-events` (n Int64) ENGINE = MergeTree ORDER BY n",
			"CREATE TABLE db.`odd name` (n Int64) ENGINE = MergeTree ORDER BY n",
			"CREATE MATERIALIZED VIEW db.first TO db.`odd name` AS SELECT n FROM db.`my-events`",
			"CREATE MATERIALIZED VIEW db.second ENGINE = MergeTree ORDER BY rows AS SELECT count() AS rows FROM db.`odd name`")
		d.mend(d.run(d.sink(" db.`my-events` ")).Err)
		assert.Zero(t, d.count("db.`my-events`"))

		for range 2 { // the second batch has the same rows under another id
			require.NoError(t, d.run(d.sink("db.my-events")).Err)
		}
		assert.Equal(t, []int{20, 20, 2}, []int{d.count("db.`my-events`"), d.count("db.`odd name`"), d.count("db.second")})
	},
	"a partition key from the clock is refused": func(t *testing.T, d database) {
		d.exec("CREATE TABLE db.t (n Int64, at DateTime MATERIALIZED now(), day Date MATERIALIZED toDate(at)) ENGINE = MergeTree PARTITION BY day ORDER BY n" + window + "100")
		assert.ErrorContains(t, d.run(d.sink("db.t")).Err, "is partitioned by `day`")

		d.exec("CREATE TABLE db.u (n Int64) ENGINE = MergeTree ORDER BY n"+window+"100",
			"CREATE TABLE db.w (n Int64, at DateTime) ENGINE = MergeTree PARTITION BY toDate(at) ORDER BY n"+window+"100",
			"CREATE MATERIALIZED VIEW db.v TO db.w AS SELECT n, toDateTime(now64(3, 'UTC'), 'UTC') AS at FROM db.u")
		assert.ErrorContains(t, d.run(d.sink("db.u")).Err, "MODIFY QUERY")
		d.exec("ALTER TABLE db.v MODIFY QUERY SELECT n, toDateTime(n) AS at FROM db.u")
		assert.NoError(t, d.run(d.sink("db.u")).Err)
	},
	"a wrong set-up names its cause": func(t *testing.T, d database) {
		d.exec("CREATE TABLE db.m (n Int64) ENGINE = Memory")
		for table, want := range map[string]string{"db.m": "engine Memory", "missing": "no table `default`.`missing`", "t; DROP TABLE m": `want "name"`, "a.b.c": `want "name"`} {
			assert.ErrorContains(t, d.run(d.sink(table)).Err, want)
		}
		assert.ErrorContains(t, kqtest.Run(t, kqbatch.Config{}, d.sink("db.m"), make([]kafka.Message, 1)).Err, "set Config.Repeatable")
	},
	"a repeat that may be forgotten stops the consumer": func(t *testing.T, d database) {
		d.exec("CREATE TABLE db.t (n Int64) ENGINE = MergeTree ORDER BY n" + window + "10")
		assert.ErrorContains(t, d.runWith(d.sink("db.t"), d.crowdOut), "may have forgotten its token")
		assert.Equal(t, 10, d.count("db.t WHERE n < 100"))
	},
	"with a column for the id, it is counted instead": func(t *testing.T, d database) {
		d.exec("CREATE TABLE db.t (n Int64" + idColumn + ") ENGINE = MergeTree ORDER BY n" + window + "10")
		require.NoError(t, d.runWith(d.sink("db.t"), d.crowdOut))
		assert.Equal(t, 10, d.count("db.t WHERE n < 100"))
	},
	"a batch that has landed in part is never taken for whole": func(t *testing.T, d database) {
		d.exec("CREATE TABLE db.t (n Int64" + idColumn + ") ENGINE = MergeTree PARTITION BY n % 2 ORDER BY n" + window + "10")
		err := d.runWith(d.sink("db.t"), func() {
			d.exec("DELETE FROM db.t WHERE n % 2 = 0")
			d.crowdOut()
		})
		require.ErrorContains(t, err, "has 5 of the 10 rows")
		d.mend(err)
		assert.Zero(t, d.count("db.t WHERE n < 100"))
	},
	"a token without its rows does not lose the batch": func(t *testing.T, d database) {
		d.exec("CREATE TABLE db.t (n Int64" + idColumn + ") ENGINE = MergeTree ORDER BY n" + window + "100")
		time.Sleep(3 * time.Second) // or the column might be newer than the batch
		require.NoError(t, d.runWith(d.sink("db.t"), func() { d.exec("DELETE FROM db.t WHERE true") }))
		assert.Equal(t, 10, d.count("db.t"))
	},
	"a column that may not have the batch's id is not trusted": func(t *testing.T, d database) {
		d.exec("CREATE TABLE db.t (n Int64, sum String MATERIALIZED hex(MD5(getSetting('insert_deduplication_token')))) ENGINE = MergeTree ORDER BY n" + window + "100")
		time.Sleep(3 * time.Second)
		require.NoError(t, d.run(d.sink("db.t")).Err)
		require.NoError(t, d.run(kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
			if batch, _ := kqbatch.BatchOf(ctx); batch.Repeat {
				d.exec("ALTER TABLE db.t ADD COLUMN" + idColumn[1:])
			}
			return d.sink("db.t").ProcessBatch(ctx, msgs)
		})).Err)
		assert.Equal(t, 20, d.count("db.t"))
	},
	"a frozen owner's first call is checked too": func(t *testing.T, d database) {
		d.exec("CREATE TABLE db.t (n Int64" + idColumn + ") ENGINE = MergeTree ORDER BY n" + window + "10")
		s := d.sink("db.t")
		d.run(kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
			if batch, _ := kqbatch.BatchOf(ctx); !batch.Repeat {
				assert.NoError(t, s.ProcessBatch(ctx, msgs))
				d.crowdOut()
				time.Sleep(2 * time.Second)
				assert.NoError(t, s.ProcessBatch(ctx, msgs))
			}
			return nil
		}))
		assert.Equal(t, 10, d.count("db.t WHERE n < 100"))
	},
	"a call that names a message sends nothing": func(t *testing.T, d database) {
		d.exec("CREATE TABLE db.t (n Int64) ENGINE = MergeTree ORDER BY n" + window + "100")
		result := d.run(kqclickhouse.New(d, d.sql("db.t"), func(_ context.Context, block driver.Batch, msgs []kafka.Message) error {
			var failed kqbatch.BatchError
			for _, m := range msgs {
				if m.Offset == 3 {
					failed.Add(m, kqbatch.Permanent(assert.AnError))
				}
				failed.Add(m, block.Append(m.Offset))
			}
			return &failed
		}))
		assert.Len(t, result.Failed, 1)
		assert.Equal(t, []int{9, 0}, []int{d.count("db.t"), d.count("db.t WHERE n = 3")})
	},
	"a row that is refused blames no other, and is not quoted": func(t *testing.T, d database) {
		d.exec("CREATE TABLE db.t (kind Enum8('good' = 1)) ENGINE = MergeTree ORDER BY kind" + window + "100")
		result := d.run(kqclickhouse.New(d, d.sql("db.t"), func(_ context.Context, block driver.Batch, msgs []kafka.Message) error {
			var failed kqbatch.BatchError
			for _, m := range msgs {
				failed.Add(m, kqbatch.Permanent(block.Append(map[bool]string{true: "secret", false: "good"}[m.Offset%4 == 3])))
			}
			return failed.Err()
		}))
		require.Len(t, result.Failed, 2)
		assert.EqualError(t, result.Failed[0].Err, `kqclickhouse: the column "kind" does not take the row's value`)
		assert.Equal(t, 8, d.count("db.t"))
	},
	"too many parts pause the consumer, and no error quotes a row": func(t *testing.T, d database) {
		d.exec("CREATE TABLE db.t (n Int64) ENGINE = MergeTree ORDER BY n"+window+"100, parts_to_throw_insert = 1", "SYSTEM STOP MERGES db.t",
			"INSERT INTO db.t SETTINGS async_insert = 0 VALUES (1)",
			"CREATE TABLE db.c (n Int64, CONSTRAINT small CHECK n < 7) ENGINE = MergeTree ORDER BY n"+window+"100")
		errorOf := func(table string) (err error) {
			d.run(kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
				err = d.sink(table).ProcessBatch(ctx, msgs)
				return nil
			}))
			return err
		}
		assert.IsType(t, kqbatch.Throttled(nil, 0), errorOf("db.t"))
		refused := errorOf("db.c")
		var exception *clickhouse.Exception
		require.ErrorAs(t, refused, &exception)
		assert.Contains(t, exception.Message, "n = 7")
		assert.NotContains(t, refused.Error(), "n = 7")
		assert.False(t, kqbatch.IsPermanent(refused))
	},
}

func TestTheSink(t *testing.T) {
	server := rig.Serve(t, rig.ClickHouse)
	conn, err := clickhouse.Open(&clickhouse.Options{Protocol: clickhouse.HTTP, Addr: []string{server.Addr}})
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	databases := 0
	for name, test := range tests {
		databases++
		own := fmt.Sprint("test", databases)
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := database{conn, t, own}
			d.exec("CREATE DATABASE " + d.name)
			test(t, d)
		})
	}
}
