//go:build unix

package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqpg"
	"github.com/kqbatch/kqbatch/test/rig"
)

var (
	messages = flag.Int("messages", 60_000, "charges in each run")
	kills    = flag.Int("kills", 8, "SIGKILLs in each run; each four bring a freeze, a graceful replacement and a cut, and each eight a crash of the database and a failover")
)

const (
	session    = 2 * time.Second
	partitions = 6
)

func TestMain(m *testing.M) {
	switch os.Getenv("RUN_AS") {
	case "":
		os.Exit(m.Run())
	case "unrecorded":
		log.Print(run(context.Background(), unrecorded))
	default:
		main()
	}
}

// unrecorded makes the same writes, and keeps no record of them.
func unrecorded(_ *kqpg.Sink, pool *pgxpool.Pool) kqbatch.BatchProcessor {
	return kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
		var (
			failed kqbatch.BatchError
			good   []kafka.Message
		)
		for _, m := range msgs {
			if _, err := strconv.Atoi(string(m.Value)); err != nil {
				failed.Add(m, kqbatch.Permanent(err))
			} else {
				good = append(good, m)
			}
		}
		if err := pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error { return charge(ctx, tx, good) }); err != nil {
			return err
		}
		return failed.Err()
	})
}

// A books is what the topic comes to.
type books struct {
	balances map[string]int64
	dead     int
}

// A storm is three consumers, and all that goes wrong around them.
type storm struct {
	*rig.Cluster
	t            *testing.T
	db, standby  *rig.Postgres
	synchronous  bool
	takenBack    int64 // cents, by failovers
	topic, group string
	env          []string
	members      [3]*exec.Cmd
}

func (s *storm) start(slot int) {
	cmd := exec.Command(os.Args[0])
	cmd.Env = s.env
	require.NoError(s.t, cmd.Start())
	s.members[slot] = cmd
	s.t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
}

func (s *storm) replace(slot int, signal os.Signal) {
	_, _ = s.members[slot].Process.Signal(signal), s.members[slot].Wait() // it may have met a database that was down, and gone
	s.start(slot)
}

func (s *storm) connect() *pgx.Conn {
	conn, err := pgx.Connect(s.t.Context(), s.db.URL)
	require.NoError(s.t, err)
	return conn
}

// progresses waits until the group is at work: a kill would show little otherwise.
func (s *storm) progresses() {
	before := s.Committed(s.group, s.topic)
	for end := time.Now().Add(3 * session); time.Now().Before(end) && maps.Equal(before, s.Committed(s.group, s.topic)); {
		time.Sleep(5 * time.Millisecond)
	}
}

// strike is round number i. produce gives the consumers a backlog.
func (s *storm) strike(i int, produce func()) {
	slot, other := i%3, (i+1)%3
	if i%8 == 4 {
		s.failOver(produce)
	} else {
		produce()
	}
	s.progresses()
	switch i % 8 {
	case 1, 5:
		require.NoError(s.t, s.members[other].Process.Signal(syscall.SIGSTOP))
		defer func() {
			time.Sleep(session)
			require.NoError(s.t, s.members[other].Process.Signal(syscall.SIGCONT))
		}()
	case 2, 6:
		defer s.replace(other, syscall.SIGTERM)
	case 3, 7:
		conn := s.connect()
		defer conn.Close(s.t.Context())
		_, err := conn.Exec(s.t.Context(), "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()")
		require.NoError(s.t, err)
	case 0:
		require.NoError(s.t, s.db.Crash())
		require.NoError(s.t, s.db.Start())
	}
	s.replace(slot, os.Kill)
	time.Sleep(session)
}

func weather(t *testing.T, as, ordering string, synchronous bool) (want, got books) {
	s := &storm{Cluster: rig.New(t), t: t, db: rig.StartPostgres(t), synchronous: synchronous, group: rig.Name()}
	if synchronous {
		s.number("ALTER SYSTEM SET synchronous_standby_names = '*'")
		s.number("SELECT pg_reload_conf()::integer")
	}
	s.standby = rig.StartStandby(t, s.db)
	s.topic = s.Topic(partitions)
	s.env = append(os.Environ(), "RUN_AS="+as, "DATABASE_URL="+rig.EitherURL(s.db, s.standby), "BILLING_BROKERS="+strings.Join(s.Addrs, ","), "BILLING_TOPIC="+s.topic,
		"BILLING_GROUP="+s.group, "BILLING_ORDERING="+ordering, "BILLING_SESSION_TIMEOUT="+session.String(), "BILLING_CHUNK_SIZE=50")
	for slot := range s.members {
		s.start(slot)
	}
	rig.Until(t, "the group has begun", func() bool { return len(s.Committed(s.group, s.topic)) == partitions })
	want, dice := books{balances: map[string]int64{}}, rand.New(rand.NewPCG(1, 1))
	for i := range *kills {
		s.strike(i, func() {
			records := make([]*kgo.Record, *messages / *kills)
			for i := range records {
				account, cents := dice.IntN(5000), 1+dice.Int64N(1000)
				r := &kgo.Record{Topic: s.topic, Partition: int32(account % partitions), Key: fmt.Append(nil, account), Value: fmt.Append(nil, cents)}
				records[i] = r
				if dice.IntN(2000) == 0 {
					r.Value, want.dead = []byte("free"), want.dead+1
				} else {
					want.balances[string(r.Key)] += cents
				}
			}
			s.Produce(records...)
		})
	}
	ends := s.Ends(s.topic)
	rig.Until(t, "the lag is 0", func() bool { return maps.Equal(ends, s.Committed(s.group, s.topic)) })

	if !synchronous {
		t.Logf("failovers took back %d cents", s.takenBack)
		assert.Positive(t, s.takenBack, "no failover lost anything, so the recovery shows nothing")
	}

	conn := s.connect()
	defer conn.Close(t.Context())
	var (
		account []byte
		cents   int64
	)
	got.balances = map[string]int64{}
	rows, _ := conn.Query(t.Context(), "SELECT account, cents::bigint FROM balances")
	_, err := pgx.ForEachRow(rows, []any{&account, &cents}, func() error { got.balances[string(account)] = cents; return nil })
	require.NoError(t, err)
	require.NoError(t, conn.QueryRow(t.Context(), "SELECT count(*) FROM kqpg_dead_letters").Scan(&got.dead))
	return want, got
}

// `make exactly-once` runs this at full size.
func TestBalancesAreExactThroughEveryFault(t *testing.T) {
	rig.NeedReal(t)
	var runs sync.WaitGroup // side by side, whatever -parallel is: they mostly wait
	defer runs.Wait()
	for _, run := range []struct{ as, ordering, replication string }{
		{"recorded", "unordered", "synchronous"}, {"recorded", "by_key", "synchronous"}, {"recorded", "by_key", "asynchronous"}, {"unrecorded", "unordered", "synchronous"},
	} {
		runs.Go(func() {
			t.Run(run.as+", "+run.ordering+", "+run.replication, func(t *testing.T) {
				want, got := weather(t, run.as, run.ordering, run.replication == "synchronous")
				wrong := 0
				for account, cents := range want.balances {
					if got.balances[account] != cents {
						wrong++
					}
				}
				t.Logf("%d charges, %d kills: %d of %d balances are wrong; %d dead letters for %d bad charges", *messages, *kills, wrong, len(want.balances), got.dead, want.dead)
				if run.as == "unrecorded" {
					assert.Positive(t, wrong, "the faults repeated nothing, so the other runs show nothing")
					return
				}
				assert.Zero(t, wrong)
				assert.Equal(t, want.dead, got.dead)
			})
		})
	}
}
