//go:build unix

package exactlyonce

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqpg"
	"github.com/kqbatch/kqbatch/kqtest"
	"github.com/kqbatch/kqbatch/test/rig"
)

func TestAMessageThatFailsADeferredConstraintIsFound(t *testing.T) {
	w := newWorld(t, rig.New(t))
	w.exec("ALTER TABLE written ADD UNIQUE (value) DEFERRABLE INITIALLY DEFERRED; INSERT INTO written (value) VALUES ('7')")
	want, sink := w.produce(20), w.sink(insert)
	require.NoError(t, w.toEnd(sink, kqbatch.WithDeadLetter(sink.DeadLetter)))
	assert.ElementsMatch(t, want, w.written())
	assert.Equal(t, []string{"7"}, w.texts("SELECT kafka_offset::text FROM kqpg_dead_letters"))
}

// The modes other than the first are those for PgBouncer.
func TestTheFunctionMayChangeItsRoleAndSearchPathInAnyQueryMode(t *testing.T) {
	for _, mode := range []string{"cache_statement", "cache_describe", "exec", "simple_protocol"} {
		t.Run(mode, func(t *testing.T) {
			w := newWorld(t, rig.New(t), "&default_query_exec_mode="+mode)
			role := sqlName()
			w.exec(fmt.Sprintf(`CREATE ROLE %s; CREATE SCHEMA tenant; ALTER TABLE written SET SCHEMA tenant; REVOKE ALL ON SCHEMA public FROM PUBLIC;
				GRANT USAGE ON SCHEMA tenant TO %[1]s; GRANT ALL ON tenant.written, tenant.written_n_seq TO %[1]s`, role))
			want := w.produce(50)[1:]
			sink := w.sink(func(ctx context.Context, tx pgx.Tx, msgs batch) error {
				if msgs[0].Offset == 0 {
					return errBad
				}
				_, err := tx.Exec(ctx, "SET LOCAL search_path = tenant; SET LOCAL ROLE "+role)
				return errors.Join(err, insert(ctx, tx, msgs))
			})
			for range 2 {
				require.NoError(t, w.toEnd(sink, kqbatch.WithDeadLetter(sink.DeadLetter)))
				w.reset(0)
			}
			assert.ElementsMatch(t, want, w.texts("SELECT value FROM tenant.written"))
			assert.Equal(t, []string{"{[0,50)}"}, w.record())
			require.NoError(t, sink.Forget(t.Context(), w.cfg.Group, w.cfg.Topic, 0, 40))
			assert.Equal(t, []string{"{[0,40)}"}, w.record())
		})
	}
}

func TestANewRoleDoesNotBeginASecondRecord(t *testing.T) {
	w := newWorld(t, rig.New(t))
	want := w.produce(100)
	as := func(role string, opts ...kqpg.Option) *kqpg.Sink {
		return kqpg.New(connect(t, strings.Replace(w.url, "postgres@", role+"@", 1)), insert, append(opts, kqpg.WithLogger(w.log))...)
	}
	first, second := sqlName(), sqlName()
	for _, role := range []string{first, second} {
		w.exec(fmt.Sprintf("CREATE ROLE %s LOGIN; CREATE SCHEMA AUTHORIZATION %[1]s; GRANT ALL ON written, written_n_seq TO %[1]s", role))
	}
	require.NoError(t, w.toEnd(as(first)))
	w.reset(0)
	require.ErrorContains(t, w.toEnd(as(second)), fmt.Sprintf("schema %q has one", first))
	require.ErrorContains(t, w.toEnd(as(second, kqpg.WithSchema(first))), "grant the rights")

	w.exec(strings.NewReplacer("kafka", first, "billing", second).Replace(manualSQL(t, "GRANT")))
	require.NoError(t, w.toEnd(as(second, kqpg.WithSchema(first))))
	assert.ElementsMatch(t, want, w.written())
}

func TestErrorsQuoteNoValue(t *testing.T) {
	const secret = "hunter2"
	for name, test := range map[string]struct {
		sql, want string
		wrap      func(error) error
	}{
		"the server's":      {"SELECT $1::text::integer", "SQLSTATE 22P02", nil},
		"as text":           {"SELECT $1::text::integer", "SQLSTATE 22P02", func(err error) error { return errors.New("charging: " + err.Error()) }},
		"a constraint":      {"INSERT INTO written (value) VALUES ($1)", `"short" (SQLSTATE 23514)`, nil},
		"the driver's":      {"SELECT $1::point", "", nil},
		"one with no value": {"SELECT $1 FROM absent", `relation "absent" does not exist`, nil},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, rig.NewFake(t))
			w.cfg.MaxRetry = 0
			w.exec("ALTER TABLE written ADD CONSTRAINT short CHECK (length(value) < 3)")
			result := kqtest.Run(t, w.cfg, w.sink(func(ctx context.Context, tx pgx.Tx, msgs batch) error {
				var value any = string(msgs[0].Value)
				if name == "the driver's" {
					value = struct{ Password any }{value}
				}
				_, err := tx.Exec(ctx, test.sql, value)
				if test.wrap != nil {
					return test.wrap(err)
				}
				return err
			}), batch{{Value: []byte(secret)}})
			require.Len(t, result.Failed, 1)
			err := result.Failed[0].Err
			assert.NotContains(t, err.Error(), secret)
			assert.Contains(t, err.Error(), test.want)
			assert.Equal(t, test.wrap == nil && test.want != "", errors.As(err, new(*pgconn.PgError)))
		})
	}
}

func TestADeferredTriggerMayRefuseAMessageWithItsOwnCode(t *testing.T) {
	w := newWorld(t, rig.New(t))
	w.exec(`CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE numeric_value_out_of_range; END $$;
		CREATE CONSTRAINT TRIGGER refuse AFTER INSERT ON written INITIALLY DEFERRED FOR EACH ROW WHEN (NEW.value = '3') EXECUTE FUNCTION refuse()`)
	w.produce(10)
	sink := w.sink(insert)
	require.NoError(t, w.toEnd(sink, kqbatch.WithDeadLetter(sink.DeadLetter)))
	assert.Equal(t, []string{"3"}, w.texts("SELECT kafka_offset::text FROM kqpg_dead_letters"))
}

func TestAMessageThatFailsAfterTheSinkIsNotDropped(t *testing.T) {
	w := newWorld(t, rig.New(t))
	w.produce(10)
	sink := w.sink(insert)
	err := w.toEnd(kqbatch.ProcessorFunc(func(ctx context.Context, msgs batch) error {
		assert.NoError(t, sink.ProcessBatch(ctx, msgs))
		return kqbatch.Permanent(errBad)
	}), kqbatch.WithDeadLetter(sink.DeadLetter))
	require.ErrorContains(t, err, "use the DeadLetter of the last sink")
	assert.Zero(t, w.Committed(w.cfg.Group, w.cfg.Topic)[0])
}
