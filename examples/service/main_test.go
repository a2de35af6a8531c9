package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"go.opentelemetry.io/otel"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/kqbatch/kqbatch/test/rig"
)

func TestAHungBatchShowsInEveryEndpointAndClears(t *testing.T) {
	cluster := rig.New(t)
	topic := cluster.Topic(1)
	for range 5 {
		cluster.Produce(&kgo.Record{Topic: topic})
	}
	listen, err := rig.FreeAddrs(1)
	require.NoError(t, err)
	vars := map[string]string{"KAFKA_BROKERS": strings.Join(cluster.Addrs, ", "), "KAFKA_TOPICS": topic, "KAFKA_GROUP": rig.Name(), "STALL_TIMEOUT": "2s", "LISTEN": listen[0]}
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
	stop()
	assert.NoError(t, <-result)
}

func TestBadSettingsAreNamed(t *testing.T) {
	for name, value := range map[string]string{"KAFKA_TLS": "maybe", "KAFKA_SASL": "scram_sha_512", "KAFKA_PASSWORD": "hunter2\x07", "STALL_TIMEOUT": "5", "KAFKA_GROUP": ""} {
		t.Setenv(name, value)
	}
	_, err := settingsFromEnv()
	for _, want := range []string{"KAFKA_TLS", "KAFKA_PASSWORD", "STALL_TIMEOUT", "KAFKA_GROUP"} {
		require.ErrorContains(t, err, want)
	}
	assert.NotContains(t, err.Error(), "hunter2")
}
