//go:build unix

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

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

// documents returns those of a topic's indexes, by id.
func documents(t *testing.T, url, topic string) map[string]string {
	var found struct {
		Hits struct {
			Hits []struct {
				ID     string          `json:"_id"`
				Source json.RawMessage `json:"_source"`
			}
		}
	}
	for _, path := range []string{"/_refresh", "/" + topic + "-*/_search?size=10000"} {
		response, err := http.Post(url+path, "application/json", nil)
		require.NoError(t, err)
		require.NoError(t, json.NewDecoder(response.Body).Decode(&found))
		require.NoError(t, response.Body.Close())
	}
	byID := map[string]string{}
	for _, hit := range found.Hits.Hits {
		byID[hit.ID] = string(hit.Source)
	}
	return byID
}

func keyed(key, value string) kafka.Message {
	return kafka.Message{Key: []byte(key), Value: []byte(value)}
}

func TestOnOpenSearch(t *testing.T) {
	server := rig.Serve(t, rig.OpenSearch)
	url := "http://" + server.Addr

	t.Run("old messages that come again change nothing", func(t *testing.T) {
		s := &sink{url}
		msgs := []kafka.Message{
			keyed("kept", `{"n":1}`), keyed("deleted", `{"n":1}`), keyed("kept", "{\n\"n\": 2}"), {Key: []byte("deleted")}, {Key: []byte("never there")},
			keyed("\"}}\n", `{"n":3}`), {Value: []byte(`{"n":4}`)},
			keyed("bad", `{"n":"secret"}`), keyed("bad", "{"), keyed("bad", "7"), keyed(strings.Repeat("k", 513), "{}"),
		}
		replayed := false
		result := kqtest.Run(t, kqbatch.Config{Topic: "Orders", ProcessTimeout: time.Minute}, kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
			err := s.ProcessBatch(ctx, msgs)
			replayed = s.ProcessBatch(ctx, msgs[:2]) == nil
			return err
		}), msgs)
		assert.True(t, replayed)
		require.Len(t, result.Failed, 4)
		assert.NotContains(t, result.Failed[0].Err.Error(), "secret")
		assert.Equal(t, map[string]string{"kept": `{"n":2}`, "\"}}\n": `{"n":3}`, "0/0/6": `{"n":4}`}, documents(t, url, "orders"))
	})

	t.Run("the index equals the topic after kills", func(t *testing.T) {
		cluster := rig.New(t)
		topic := cluster.Topic(4)
		require.NoError(t, rig.CreateTopic(t.Context(), cluster.Admin, topic+".dead", 1))
		const messages = 6000
		value := func(i int) []byte { return fmt.Appendf(nil, `{"n":%d}`, i) }
		rig.Ordeal{Topic: topic, Group: topic, Messages: messages, Kills: 3, Value: value, Command: func(instance string) *exec.Cmd {
			return exec.Command(os.Args[0], "-brokers", cluster.Addrs[0], "-topic", topic, "-group", topic, "-instance", instance, "-url", url)
		}}.Run(t, cluster)
		want := map[string]string{}
		for i := range messages {
			want[fmt.Sprint(i)] = string(value(i))
		}
		assert.Equal(t, want, documents(t, url, topic))
	})
}

func TestA429CostsNoAttempt(t *testing.T) {
	var requests atomic.Int64
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		switch requests.Add(1) {
		case 1:
			w.WriteHeader(http.StatusTooManyRequests)
		case 2:
			_, _ = io.WriteString(w, `{"items": [{"index": {"status": 429}}]}`)
		default:
			_, _ = io.WriteString(w, `{"items": [{"index": {"status": 201}}]}`)
		}
	}))
	defer server.Close()
	result := kqtest.Run(t, kqbatch.Config{}, &sink{server.URL}, []kafka.Message{keyed("a", "{}")})
	assert.Len(t, result.Calls, 3)
	assert.Empty(t, result.Failed)
}

func TestAnotherLogHasAnotherIndexOrHigherVersions(t *testing.T) {
	old := targetOf(kqbatch.Source{Offset: 900, LeaderEpoch: 1}, []byte("k"))
	assert.NotEqual(t, old.Index, targetOf(kqbatch.Source{TopicID: [16]byte{1}}, []byte("k")).Index)
	assert.Greater(t, targetOf(kqbatch.Source{Offset: 800, LeaderEpoch: 2}, []byte("k")).Version, old.Version)
}

func TestRetryAfterMayBeADateAndIsCapped(t *testing.T) {
	soon := time.Now().Add(40 * time.Second).UTC().Format(http.TimeFormat)
	assert.InDelta(t, 30, wait(soon).Seconds(), 10)
	assert.Equal(t, maxRetryAfter, wait("86400"))
	assert.Zero(t, wait("soon"))
}
