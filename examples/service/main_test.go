package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"go.opentelemetry.io/otel"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
)

func TestAHungBatchShowsInEveryEndpointAndClears(t *testing.T) {
	cluster := rig.New(t)
	topic := cluster.Topic(1)
	for range 5 {
		cluster.Produce(&kgo.Record{Topic: topic})
	}
	listen, err := rig.FreeAddrs(2)
	require.NoError(t, err)
	vars := map[string]string{"KAFKA_BROKERS": strings.Join(cluster.Addrs, ", "), "KAFKA_TOPICS": topic, "KAFKA_GROUP": rig.Name(), "KAFKA_STALL_TIMEOUT": "2s", "LISTEN": listen[0], "OPS_LISTEN": listen[1]}
	if secure := os.Getenv(rig.SecureVar); secure != "" {
		vars["KAFKA_BROKERS"], vars["KAFKA_CA_FILE"] = secure, os.Getenv(rig.CertVar)
		vars["KAFKA_SASL"], vars["KAFKA_USERNAME"], vars["KAFKA_PASSWORD"] = "plain", rig.User, rig.Password
	}
	for name, value := range vars {
		t.Setenv(name, value)
	}
	otel.SetTracerProvider(sdktrace.NewTracerProvider())
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	require.NoError(t, err)
	defer log.Close()

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	release, result := make(chan struct{}), make(chan error, 1)
	go func() {
		result <- run(ctx, slog.New(slog.NewTextHandler(log, nil)), func(ctx context.Context, _ []kafka.Message) error {
			assert.True(t, trace.SpanFromContext(ctx).IsRecording())
			<-release
			return nil
		})
	}()
	var scraped strings.Builder
	shows := func(path, pattern string) {
		t.Helper()
		rig.Until(t, path+" shows "+pattern, func() bool {
			if path == "log" {
				text, _ := os.ReadFile(log.Name())
				return regexp.MustCompile(pattern).Match(text)
			}
			response, err := http.Get("http://" + listen[0] + path)
			if err != nil {
				return false
			}
			defer response.Body.Close()
			body, _ := io.ReadAll(response.Body)
			if path == "/metrics" {
				scraped.Write(body)
			}
			return regexp.MustCompile(pattern).MatchString(fmt.Sprint(response.StatusCode, " ", string(body)))
		})
	}

	shows("/healthz", "^503 .*stalled.*"+topic+"/0 0-4")
	shows("/livez", "^503 ")
	shows("/stats", `"oldest":\{"offsets":\[\{"topic":"`+topic+`","partition":0,"first":0,"last":4`)
	shows("log", "stalled behind one batch.*"+topic+"/0 0-4")
	shows("/metrics", `kqbatch_head_age_seconds\{.*\} ([2-9]|\d\d)`)
	shows("/metrics", `kqbatch_window_utilization_ratio\{.*\} 0\.003125\n`)
	shows("/metrics", `kqbatch_partition_lag\{.*messaging_destination_name="`+topic+`",messaging_destination_partition_id="0"\} 5\n`)
	shows("/metrics", `kqbatch_partition_held_seconds\{.*kqbatch_reason="slow_call".*messaging_destination_partition_id="0"\} ([3-9]|\d\d)`)
	shows("/metrics", `kqbatch_pending_messages\{.*\} 5\n`)
	shows("/metrics", `kqbatch_partition_pending\{.*\} 5\n`)
	shows("/metrics", `kqbatch_partition_lag_time_seconds\{.*\} ([3-9]|\d\d)`)
	shows("/metrics", `kqbatch_healthy\{.*\} 0\n`)

	close(release)
	shows("/healthz", "^200 ")
	shows("/livez", "^200 ")
	shows("/stats", `"committed":5,"log_end":5,"lag":0`)
	shows("log", "the stalled batch has ended")
	shows("/metrics", `(kqbatch_head_age_seconds\{.*\} 0\n){3}`)
	shows("/metrics", `(kqbatch_window_utilization_ratio\{.*\} 0\n){3}`)
	shows("/metrics", `kqbatch_partition_lag\{.*\} 0\n`)
	shows("/metrics", `messaging_client_consumed_messages_total\{.*\} 5\n`)
	shows("/metrics", `messaging_process_duration_seconds_count\{.*\} 1\n`)
	shows("/metrics", `messaging_client_operation_duration_seconds_count\{.*messaging_operation_name="commit".*\} [1-9]`)
	shows("/metrics", `kqbatch_rebalances_total\{.*\} [1-9]`)
	post(t, listen[1], "/pause?topic="+topic)
	shows("/metrics", `kqbatch_partition_paused\{.*\} 1\n`)
	checkNames(t, scraped.String())
	stop()
	assert.NoError(t, <-result)
}

func TestBadSettingsAreNamed(t *testing.T) {
	for name, value := range map[string]string{"KAFKA_TLS": "maybe", "KAFKA_STALL_TIMEOUT": "5"} {
		t.Setenv(name, value)
	}
	err := run(t.Context(), slog.New(slog.DiscardHandler), nil)
	require.ErrorContains(t, err, "KAFKA_TLS")
	require.ErrorContains(t, err, "KAFKA_STALL_TIMEOUT")
}

func TestAnOperatorPausesAndSeeks(t *testing.T) {
	cluster, group := rig.New(t), rig.Name()
	topic := cluster.Topic(1)
	listen, err := rig.FreeAddrs(2)
	require.NoError(t, err)
	for name, value := range map[string]string{
		"KAFKA_BROKERS": cluster.Addrs[0], "KAFKA_TOPICS": topic, "KAFKA_GROUP": group, "KAFKA_WORKERS": "1", "KAFKA_MIN_BYTES": "1",
		"KAFKA_CHUNK_SIZE": "1", "KAFKA_DEAD_LETTER_TOPIC": cluster.Topic(1), "LISTEN": listen[0], "OPS_LISTEN": listen[1],
	} {
		t.Setenv(name, value)
	}
	var (
		mended  atomic.Bool
		written [4]atomic.Int64
	)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	result := make(chan error, 1)
	go func() {
		result <- run(ctx, slog.New(slog.DiscardHandler), func(_ context.Context, msgs []kafka.Message) error {
			if msgs[0].Offset == 0 && !mended.Load() {
				return kqbatch.Permanent(errors.New("a bug"))
			}
			written[msgs[0].Offset].Add(1)
			return nil
		})
	}()
	reaches := func(offset int64, times ...int64) {
		t.Helper()
		rig.Until(t, fmt.Sprint("the commit is at ", offset), func() bool { return cluster.Committed(group, topic)[0] == offset })
		assert.Equal(t, times, []int64{written[0].Load(), written[1].Load(), written[2].Load(), written[3].Load()})
	}
	cluster.Produce(&kgo.Record{Topic: topic}, &kgo.Record{Topic: topic})
	reaches(2, 0, 1, 0, 0)
	response, err := http.Get("http://" + listen[0] + "/metrics")
	require.NoError(t, err)
	defer response.Body.Close()
	metrics, _ := io.ReadAll(response.Body)
	assert.Regexp(t, `kqbatch_dead_letter_messages_total\{.*\} 1\n`, string(metrics))
	assert.Regexp(t, `kqbatch_failed_messages_total\{.*\} 1\n`, string(metrics))

	require.Equal(t, "ok", post(t, listen[1], "/pause?topic="+topic))
	cluster.Produce(&kgo.Record{Topic: topic}, &kgo.Record{Topic: topic})
	assert.Contains(t, post(t, listen[1], "/seek?partition=0&offset=9&topic="+topic), "want one from 0 to 4")
	require.Equal(t, "ok", post(t, listen[1], "/seek?partition=0&offset=3&topic="+topic))
	require.Equal(t, "ok", post(t, listen[1], "/resume?partition=0&topic="+topic))
	reaches(4, 0, 1, 0, 1)

	mended.Store(true)
	require.Equal(t, "ok", post(t, listen[1], "/seek?ago=1h"))
	reaches(4, 1, 2, 1, 2)
	stop()
	assert.NoError(t, <-result)
}

func post(t *testing.T, address, path string) string {
	response, err := http.Post("http://"+address+path, "", nil)
	require.NoError(t, err)
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return strings.TrimSpace(string(body))
}
