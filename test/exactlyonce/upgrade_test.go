//go:build unix

package exactlyonce

import (
	"encoding/base64"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqpg"
	"github.com/kqbatch/kqbatch/test/rig"
)

// manualSQL returns the manual's block of SQL that begins with prefix.
func manualSQL(t *testing.T, prefix string) string {
	page, err := os.ReadFile("../../docs/exactly-once.md")
	require.NoError(t, err)
	block := regexp.MustCompile("(?s)```sql\n(" + regexp.QuoteMeta(prefix) + ".*?)```").FindSubmatch(page)
	require.NotNil(t, block, prefix)
	return string(block[1])
}

// released starts the last release's billing example, which sums the values of each key.
func (w *world) released(binary string) (stop func() string) {
	var output strings.Builder
	cmd := exec.Command(binary)
	cmd.Stderr = &output
	cmd.Env = []string{"DATABASE_URL=" + w.url, "BILLING_BROKERS=" + w.Addrs[0], "BILLING_TOPIC=" + w.cfg.Topic, "BILLING_GROUP=" + w.cfg.Group}
	require.NoError(w.t, cmd.Start())
	stop = func() string {
		_ = cmd.Process.Signal(syscall.SIGTERM) // it may have ended
		_ = cmd.Wait()
		return output.String()
	}
	w.t.Cleanup(func() { stop() })
	return stop
}

func (w *world) billed() []string { return w.texts("SELECT sum(cents)::text FROM balances") }

// sum returns that of the values from from up to to.
func sum(from, to int) []string { return []string{fmt.Sprint((from + to - 1) * (to - from) / 2)} }

func TestTheTablesOfTheLastRelease(t *testing.T) {
	binary := rig.BuildReleased(t, "./examples/billing")

	t.Run("a replay applies nothing twice, and neither does a rollback", func(t *testing.T) {
		w := newWorld(t, rig.New(t))
		stop := w.released(binary)
		w.produce(500)
		w.caughtUp()
		stop()
		want := w.produce(100)
		w.reset(0)
		require.NoError(t, w.toEnd(w.sink(insert)))
		assert.ElementsMatch(t, want, w.written())

		w.exec(manualSQL(t, "BEGIN"))
		w.produce(100)
		w.reset(0)
		stop = w.released(binary)
		w.caughtUp()
		stop()
		assert.Equal(t, sum(0, 700), w.texts("SELECT ((SELECT sum(cents) FROM balances) + sum(value::integer))::text FROM written"))
		w.reset(0)
		require.NoError(t, w.toEnd(w.sink(insert)))
		assert.ElementsMatch(t, want, w.written())
	})

	t.Run("a process that is running stays exact beside the migration", func(t *testing.T) {
		w := newWorld(t, rig.New(t))
		stop := w.released(binary)
		w.produce(100)
		w.caughtUp()
		require.NoError(t, w.sink(insert).Forget(t.Context(), "another", "topic", 0, 0)) // which migrates
		w.produce(100)
		w.caughtUp()
		assert.Equal(t, []string{"{[0,200)}"}, w.record())

		w.exec(`INSERT INTO kqpg_claims SELECT consumer_group, topic, topic_id, partition, leader_epoch, '{[200,300)}' FROM kqpg_applied`)
		w.produce(100)
		rig.Until(t, "it has been refused", func() bool {
			return w.texts("SELECT (xact_rollback > 5)::text FROM pg_stat_database WHERE datname = current_database()")[0] == "true"
		})
		stop()
		assert.Equal(t, sum(0, 200), w.billed())
	})

	t.Run("a letter from a stretch that it has filled in is applied", func(t *testing.T) {
		w := newWorld(t, rig.New(t))
		want, dead := w.produce(10), w.Topic(1)
		w.giveUpOnAll(dead)
		stop := w.released(binary)
		w.produce(10)
		w.caughtUp()
		stop()
		w.exec("UPDATE kqpg_applied SET offsets = offsets + '{[0,10)}'") // as it would have, had its record begun sooner
		w.cfg.Topic, w.cfg.Group = dead, rig.Name()
		require.NoError(t, w.toEnd(kqbatch.Redrive(w.sink(insert))))
		assert.ElementsMatch(t, want, w.written())
	})
}

func TestTheRecordIsCarriedOverToACopyOfTheCluster(t *testing.T) {
	w := newWorld(t, rig.New(t))
	w.produce(100)
	require.NoError(t, w.toEnd(w.sink(insert)))

	w.Cluster, w.next = rig.NewFake(t), 0
	require.NoError(t, rig.CreateTopic(t.Context(), w.Admin, w.cfg.Topic, 1))
	want := w.produce(150)
	id := w.Fake.TopicInfo(w.cfg.Topic).TopicID
	w.exec(strings.NewReplacer("'billing'", "'"+w.cfg.Group+"'", "'charges'", "'"+w.cfg.Topic+"'", "NEW-TOPIC-ID", base64.RawURLEncoding.EncodeToString(id[:])).
		Replace(manualSQL(t, "INSERT")))
	require.NoError(t, w.toEnd(w.sink(insert)))
	assert.ElementsMatch(t, want, w.written())
}

func TestTheMigrationRefusesToCopyFromASnapshot(t *testing.T) {
	w := newWorld(t, rig.New(t), "&default_transaction_isolation=serializable")
	w.exec("CREATE TABLE kqpg_format AS SELECT 1 AS version")
	_, err := w.pool.Exec(t.Context(), kqpg.SQL(""))
	assert.ErrorContains(t, err, "BEGIN ISOLATION LEVEL READ COMMITTED")
}
