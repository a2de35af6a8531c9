//go:build unix

package main

import (
	"encoding/json"
	"flag"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/avro"

	"github.com/kqbatch/kqbatch/test/rig"
)

var (
	messages = flag.Int("messages", 30_000, "messages to produce")
	kills    = flag.Int("kills", 5, "consumer SIGKILLs; the sink gets a fifth as many")
)

func TestMain(m *testing.M) {
	if os.Getenv(rig.AsCommand) != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

// writerSchema has a field that the consumer does not know.
const writerSchema = `{"type": "record", "name": "Event", "fields": [{"name": "user", "type": "string"}, {"name": "extra", "type": "int"}, {"name": "id", "type": "long"}]}`

// newRegistry has schema 7, and is down for every third request.
func newRegistry(t *testing.T) string {
	var requests atomic.Int64
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case requests.Add(1)%3 == 1:
			w.WriteHeader(http.StatusServiceUnavailable)
		case r.URL.Path == "/schemas/ids/7":
			_ = json.NewEncoder(w).Encode(map[string]string{"schema": writerSchema})
		default:
			w.WriteHeader(http.StatusNotFound)
			_, _ = io.WriteString(w, `{"error_code": 40403}`)
		}
	}))
	t.Cleanup(server.Close)
	return server.URL
}

func TestEachEventIsThereOnceAfterKills(t *testing.T) {
	server := rig.Serve(t, rig.ClickHouse)
	cluster, registryURL, schema := rig.New(t), newRegistry(t), avro.MustParse(writerSchema)
	topic, dead := cluster.Topic(6), cluster.Topic(1)
	const badEvery = 5000
	rig.Ordeal{
		Topic: topic, Group: topic, Messages: *messages, Kills: *kills, Freeze: 9 * time.Second, Sink: server, SinkKills: *kills / 5,
		Value: func(i int) []byte {
			if i%badEvery == 0 {
				return [][]byte{[]byte("text"), {0, 0, 0, 0, 8, 0}, {0, 0, 0, 0, 7, 99}}[i/badEvery%3]
			}
			value, err := schema.AppendEncode([]byte{0, 0, 0, 0, 7}, map[string]any{"user": "o'brien", "extra": 1, "id": i})
			assert.NoError(t, err)
			return value
		},
		Command: func(instance string) *exec.Cmd {
			cmd := exec.Command(os.Args[0])
			cmd.Env = []string{"APP_BROKERS=" + cluster.Addrs[0], "APP_TOPIC=" + topic, "APP_GROUP=" + topic, "APP_DEAD_LETTER_TOPIC=" + dead, "APP_REGISTRY=" + registryURL,
				"APP_CLICKHOUSE=http://" + server.Addr, "APP_INSTANCE_ID=" + instance, "APP_CHUNK_SIZE=1000", "APP_SESSION_TIMEOUT=6s", "APP_RETRY_INTERVAL=1"}
			return cmd
		},
	}.Run(t, cluster)

	conn, err := clickhouse.Open(&clickhouse.Options{Protocol: clickhouse.HTTP, Addr: []string{server.Addr}})
	require.NoError(t, err)
	defer conn.Close()
	var rows, distinct, batches uint64
	require.NoError(t, conn.QueryRow(t.Context(), `SELECT count(), uniqExact(id), uniqExact(batch_id) FROM events WHERE user = 'o\'brien'`).Scan(&rows, &distinct, &batches))
	letters := map[string]bool{}
	for _, r := range cluster.Read(dead) {
		letters[string(r.Key)] = true
	}
	t.Logf("%d rows of %d events in %d batches, and %d dead letters", rows, distinct, batches, len(letters))
	bad := (*messages + badEvery - 1) / badEvery
	assert.Equal(t, []int{*messages - bad, *messages - bad, bad}, []int{int(rows), int(distinct), len(letters)})
}
