package kqbatch

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var noop = ProcessorFunc(func(context.Context, []kafka.Message) error { return nil })

func TestZeroFieldsTakeTheirDefaults(t *testing.T) {
	want := Config{
		Topics: []string{}, Offset: "last", Workers: 3, ChunkSize: 200, FlushInterval: 1, Processors: 10, RetryInterval: 3,
		MinBytes: 1024, MaxBytes: 10485760, CommitWindow: 320, BufferBytes: 64 << 20,
		DrainTimeout: 20 * time.Second, SessionTimeout: 30 * time.Second, StallTimeout: 5 * time.Minute,
	}
	assert.Equal(t, want, Config{}.resolved())
	want.ErrorConcurrency = 10
	assert.Equal(t, want, DefaultConfig().resolved())
}

func TestDerivedDefaultsFollowTheirSource(t *testing.T) {
	cfg := DefaultConfig()
	cfg.Processors, cfg.ProcessTimeout, cfg.MaxBytes, cfg.MinBytes = 4, time.Minute, 100, 0
	got := cfg.resolved()
	assert.Equal(t, 128, got.CommitWindow)
	assert.Equal(t, time.Minute, got.DrainTimeout)
	assert.Equal(t, 100, got.MinBytes)
}

func TestValuesAsPeopleTypeThem(t *testing.T) {
	cfg := Config{Topic: " orders\n", Topics: []string{"b ", "", "orders"}, Group: " billing ", Offset: " FIRST "}
	require.NoError(t, cfg.Validate())
	got := cfg.resolved()
	assert.Equal(t, []string{"b", "orders"}, got.Topics)
	assert.Equal(t, []string{"billing", "first"}, []string{got.Group, got.Offset})

	k := NewKafka(KafkaConfig{Brokers: []string{" a , b:1,", "::1", "[::1]", "[::1]:2", ":3", "10.0.0.1"}})
	assert.Empty(t, k.invalid)
	assert.Equal(t, []string{"a:9092", "b:1", "[::1]:9092", "[::1]:9092", "[::1]:2", "localhost:3", "10.0.0.1:9092"}, k.cfg.Brokers)
	for _, bad := range []string{"PLAINTEXT://a:9092", "a:", "a:port", "a:70000", "a b", "a:1;b:2", "kafka://me:hunter2@a", "me:hunter2,x@a:9092", "9092", "Endpoint=sb://a/;SharedAccessKey=hunter2"} {
		err := NewKafka(KafkaConfig{Brokers: []string{bad}}).invalid.err()
		require.ErrorContains(t, err, "want host:port", bad)
		assert.NotContains(t, err.Error(), "hunter2")
	}
	both := KafkaConfig{Brokers: []string{"a"}, SASL: plain.Mechanism{}, OAuthToken: func(context.Context) (string, error) { return "", nil }}
	assert.ErrorContains(t, NewKafka(both).invalid.err(), "SASL and OAuthToken are both set")
}

func TestALoginThatShowsItsSecretNeedsTLSOrLoopback(t *testing.T) {
	token := func(context.Context) (string, error) { return "", nil }
	for want, cfg := range map[string]KafkaConfig{
		"a PLAIN login would send its secret to kafka.invalid:9092 unencrypted": {Brokers: []string{"localhost, kafka.invalid"}, SASL: plain.Mechanism{}},
		"OAUTHBEARER": {Brokers: []string{"kafka.invalid"}, OAuthToken: token},
	} {
		require.ErrorContains(t, NewKafka(cfg).invalid.err(), want)
		encrypted, allowed, local := cfg, cfg, cfg
		encrypted.TLS, allowed.AllowPlaintextLogin, local.Brokers = &tls.Config{}, true, []string{"LocalHost, 127.0.0.2, ::1"}
		for _, cfg := range []KafkaConfig{encrypted, allowed, local} {
			assert.Empty(t, NewKafka(cfg).invalid)
		}
	}
}

func TestPrintingTheSettingsShowsNoPassword(t *testing.T) {
	cfg := KafkaConfig{Brokers: []string{"me:hunter2@a", "localhost"}, SASL: plain.Mechanism{Username: "me", Password: "hunter2"}}
	k := NewKafka(cfg)
	var out bytes.Buffer
	for _, v := range []any{cfg, &cfg, k, *k, struct{ Kafka KafkaConfig }{cfg}} {
		fmt.Fprintf(&out, "%v %+[1]v %#[1]v %[1]s %[1]d\n", v)
		slog.New(slog.NewTextHandler(&out, nil)).Info("", "kafka", v)
		slog.New(slog.NewJSONHandler(&out, nil)).Info("", "kafka", v)
	}
	fmt.Fprintf(&out, "%+v", struct{ kafka Kafka }{*k})
	assert.NotContains(t, out.String(), "hunter2")
	assert.Contains(t, out.String(), "{Brokers:[localhost:9092] ClientID:kqbatch TLS:false Login:PLAIN Rack:}")
}

func TestValidateNamesEachFaultAndItsFix(t *testing.T) {
	err := Config{
		Topic: "a,b", Topics: []string{strings.Repeat("x", 250)}, Offset: "earliest", InstanceID: "pod 1", Ordering: 9, MaxRetry: -2,
		Workers: 5000, ChunkSize: -5, MinBytes: 9, MaxBytes: 8, FlushInterval: int(time.Second), RetryInterval: -1,
		DrainTimeout: 30, SessionTimeout: -time.Second, ProcessTimeout: math.MaxInt64,
	}.Validate()
	wants := []string{
		`Topic is "a,b"; want one topic name`, "an entry of Topics is", "Group is empty", `Offset is "earliest"; want "first", "last", "none"`,
		`InstanceID is "pod 1"`, "Ordering is 9", "MaxRetry is -2", "Workers is 5000; want at most 1024",
		"kqbatch: ChunkSize is -5; want a positive count, or 0 for 200", "MinBytes is 9; want no more than MaxBytes",
		"FlushInterval is 1000000000, which looks like a time.Duration", "RetryInterval is -1",
		"DrainTimeout is 30ns; want a Duration of 1ms or more, such as 30 * time.Second", "SessionTimeout is -1s", "ProcessTimeout is",
	}
	for _, want := range wants {
		require.ErrorContains(t, err, want)
	}
	assert.Len(t, strings.Split(err.Error(), "\n"), len(wants))
}

func TestStartReportsAndLogsEveryFaultAtOnce(t *testing.T) {
	var log bytes.Buffer
	c := New(NewKafka(KafkaConfig{}), Config{Topic: "t"}, ProcessorFunc(nil), nil, WithLogger(slog.New(slog.NewTextHandler(&log, nil))),
		WithBufferLen(-1), WithFlushInterval(5), WithBisect(-1), WithDeadLetterTopic("t"), WithDeadLetter(func(context.Context, []Failure) error { return nil }))
	err := c.Run(context.Background())
	for _, want := range []string{"Group is empty", "Brokers is empty", "processor is nil", "WithBufferLen is -1", "WithFlushInterval is 5ns", "WithBisect is -1", "both set", "which this consumer reads"} {
		require.ErrorContains(t, err, want)
		assert.Contains(t, log.String(), want)
	}
	require.ErrorIs(t, c.Healthy(), ErrNotJoined)
	require.NoError(t, c.Stop(context.Background()))
	c.Pause()
	assert.Empty(t, c.Stats().Workers)

	assert.ErrorContains(t, New(nil, Config{}, nil).invalid, "*Kafka is nil")
	p := NewKafka(KafkaConfig{}).NewProducer("")
	assert.ErrorContains(t, p.Send(context.Background(), kafka.Message{}), "Brokers is empty")
	assert.ErrorContains(t, p.Close(), "the producer's topic")
}

func TestStopBeforeStartIsSafeAndFinal(t *testing.T) {
	c := New(NewKafka(KafkaConfig{Brokers: []string{"127.0.0.1:1"}}), Config{Topic: "t", Group: "g"}, noop)
	require.NoError(t, c.Stop(context.Background()))
	require.NoError(t, c.Stop(context.Background()))
	assert.ErrorContains(t, c.Start(context.Background()), "already been started or stopped")
}

func TestExponentialBackoffDoublesWithJitterUpToItsLimit(t *testing.T) {
	backoff := ExponentialBackoff(time.Second, 10*time.Second)
	for attempt, ceiling := range map[int]time.Duration{1: time.Second, 2: 2 * time.Second, 4: 8 * time.Second, 5: 10 * time.Second, math.MaxInt: 10 * time.Second} {
		seen := map[time.Duration]bool{}
		for range 50 {
			pause := backoff(attempt, nil)
			require.True(t, ceiling/2 <= pause && pause <= ceiling, "attempt %d: %v", attempt, pause)
			seen[pause] = true
		}
		assert.Greater(t, len(seen), 1)
	}
	assert.Positive(t, ExponentialBackoff(0, -1)(3, nil))
}
