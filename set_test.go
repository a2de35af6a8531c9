package kqbatch

import (
	"bytes"
	"context"
	"log/slog"
	"reflect"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSetTakesValuesAsPeopleTypeThem(t *testing.T) {
	var cfg Config
	for name, value := range map[string]string{
		"max_retry": "forever", "orderedCommit": " On", "PROCESS-TIMEOUT": "1m 30s", "ordering": "by_key", "batch_by": "PerPartition",
		"rebalance": "server-side", "topics": `[a, "b" c]`, "offset": "Earliest", "buffer_bytes": "1.5 GiB", "max_bytes": "1e+07",
		"flush_interval": "2m", "retry_interval": "5", "chunk_size": "10_000", "topic_pattern": ` events\..* `, "min_bytes": "20MB",
	} {
		require.NoError(t, cfg.Set(name, value))
	}
	assert.Equal(t, Config{
		MaxRetry: RetryForever, OrderedCommit: true, ProcessTimeout: 90 * time.Second, Ordering: ByKey, BatchBy: PerPartition,
		Rebalance: ServerSide, Topics: []string{"a", "b", "c"}, Offset: "first", BufferBytes: 3 << 29, MaxBytes: 1e7,
		FlushInterval: 120, RetryInterval: 5, ChunkSize: 10_000, TopicPattern: `events\..*`, MinBytes: 20e6,
	}, cfg)
	require.NoError(t, cfg.Set("max_retry", ""))
	assert.Zero(t, cfg.MaxRetry)
	require.NoError(t, cfg.Set("max_retry", "-1"))
	assert.Equal(t, RetryForever, cfg.MaxRetry)
}

func TestSetReadsAValueAsItWasMeant(t *testing.T) {
	for _, tc := range []struct {
		name, value string
		want        Config
	}{
		{"chunk_bytes", "4.1MB", Config{ChunkBytes: 4_100_000}},
		{"chunk_bytes", "0.001KiB", Config{ChunkBytes: 1}},
		{"chunk_size", `"010" # for now`, Config{ChunkSize: 10}},
		{"adaptive", "enabled", Config{Adaptive: true}},
		{"group", " 0123#a\r", Config{Group: "0123#a"}},
		{"group", "$Default", Config{Group: "$Default"}},
		{"topic_pattern", `'events\..*' # all of them`, Config{TopicPattern: `events\..*`}},
		{"topics", `"a", "b" # c`, Config{Topics: []string{"a", "b"}}},
		{"read_committed", "false", Config{ReadUncommitted: true}},
		{"isolation.level", "READ_UNCOMMITTED", Config{ReadUncommitted: true}},
		{"read_committed", "true", Config{}},
	} {
		var cfg Config
		require.NoError(t, cfg.Set(tc.name, tc.value))
		assert.Equal(t, tc.want, cfg, tc.value)
	}
}

func TestLoadEnvRefusesAnotherNameForAFieldUnlessTheyAgree(t *testing.T) {
	for name, tc := range map[string]struct{ value, field, same string }{
		"APP_GROUP_ID":                {"indexer", "Group", "indexer"},
		"APP_KAFKA_GROUP_ID":          {"indexer", "Group", "indexer"},
		"APP_CONSUMER_GROUP":          {"indexer", "Group", "indexer"},
		"APP_AUTO_OFFSET_RESET":       {"earliest", "Offset", "first"},
		"APP_RETRIES":                 {"5", "MaxRetry", "5"},
		"APP_PROCESS_TIMEOUT_SECONDS": {"15", "ProcessTimeout", "15s"},
		"APP_SESSION_TIMEOUT_MS":      {"6000", "SessionTimeout", "6s"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv(name, tc.value)
			var cfg Config
			err := cfg.LoadEnv("APP")
			require.ErrorContains(t, err, name)
			require.ErrorContains(t, err, "the nearest is "+tc.field)
			require.NoError(t, cfg.Set(tc.field, tc.same))
			require.NoError(t, cfg.LoadEnv("APP"))
		})
	}
	t.Setenv("\ufeffAPP_DEAD_LETTER_TOPIC", "dead")
	t.Setenv("APP_ISOLATION_LEVEL", "read_uncommitted")
	var cfg Config
	require.NoError(t, cfg.LoadEnv("APP"))
	assert.Equal(t, Config{DeadLetterTopic: "dead", ReadUncommitted: true}, cfg)
}

func TestEveryFieldCanBeSet(t *testing.T) {
	for _, name := range fieldNames() {
		var cfg Config
		for _, value := range []string{"1", "1s", "first", "by_key", "per_topic", "cooperative"} {
			_ = cfg.Set(name, value) // one of them suits it
		}
		assert.False(t, reflect.ValueOf(cfg).FieldByName(name).IsZero(), name)
	}
}

func TestSetNamesWhatIsWrongAndTheNearestRight(t *testing.T) {
	for _, tc := range [][3]string{
		{"max_retries", "3", `"max_retries" is no setting; the nearest is MaxRetry`},
		{"ordering", "bykye", `Ordering is "bykye"; the nearest is "by_key"`},
		{"adaptive", "ture", "want true or false"},
		{"group", `"indexer"`, "want the name alone"},
		{"group", "indexer # production", "want the name alone"},
		{"group", "${GROUP}", "want the name alone"},
		{"group", "$GROUP", "want the name alone"},
		{"group", "indexer\u200b", `"indexer\u200b"`},
		{"group.id", "indexer", "the nearest is Group"},
		{"topic_pattern", `"events\\..*"`, "no topic's name has"},
		{"topic_pattern", `a, b`, "no topic's name has"},
		{"chunk_size", "10.000", "may mark thousands or a fraction"},
		{"chunk_size", "10,000", "may mark thousands or a fraction"},
		{"chunk_bytes", "1.500 MB", "may mark thousands or a fraction"},
		{"isolation_level", "serializable", "read_committed, read_uncommitted"},
		{"drain_timeout", "30", "want a number with a unit"},
		{"flush_interval", "500ms", "WithFlushInterval can be finer"},
		{"workers", "-1", "Workers is -1; want a positive count"},
		{"workers", "NaN", "want a whole number"},
		{"max_retry", "always", `or "forever"`},
		{"buffer_bytes", "64 megs", "such as 64MiB"},
		{"topic", "a,b", "want one topic name"},
		{"topic_pattern", "*.events", "want a Go regular expression"},
	} {
		cfg := DefaultConfig()
		require.ErrorContains(t, cfg.Set(tc[0], tc[1]), tc[2])
		assert.Equal(t, DefaultConfig(), cfg)
	}
}

func TestLoadEnvIgnoresOtherVariablesButNotNearMisses(t *testing.T) {
	for name, value := range map[string]string{"APP_MAX_RETRY": "-1", "APP_GROUP": "", "APP_BROKERS": "a", "APP_PORT": "1", "APP_TLS": "on", "APPLE_WORKERS": "9"} {
		t.Setenv(name, value)
	}
	for _, prefix := range []string{"APP", "APP_"} {
		cfg := Config{Group: "g"}
		require.NoError(t, cfg.LoadEnv(prefix))
		assert.Equal(t, Config{Group: "g", MaxRetry: RetryForever}, cfg)
	}
	for name, value := range map[string]string{"APP_MAX_RETRIES": "3", "APP_WORKER": "2", "APP_PROCESORS": "hunter2", "APP_CHUNK_SIZE": "many"} {
		t.Setenv(name, value)
	}
	var cfg Config
	err := cfg.LoadEnv("APP")
	for _, want := range []string{"APP_MAX_RETRIES", "the nearest is Workers", "the nearest is Processors", "APP_CHUNK_SIZE"} {
		require.ErrorContains(t, err, want)
	}
	assert.NotContains(t, err.Error(), "hunter2")
	assert.Zero(t, cfg)
	assert.ErrorContains(t, cfg.LoadEnv(""), "no prefix")
}

func TestAnIntervalThatLooksLikeMillisecondsIsWarnedOf(t *testing.T) {
	var log bytes.Buffer
	c := New(NewKafka(KafkaConfig{Brokers: []string{"127.0.0.1:1"}}), Config{Topic: "t", Group: "g", FlushInterval: 500}, noop, WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
	require.NoError(t, c.Start(t.Context()))
	require.NoError(t, c.Stop(context.Background()))
	assert.Contains(t, log.String(), "FlushInterval is 500 seconds")
}

func TestAPatternMatchesWholeNames(t *testing.T) {
	matches := Config{TopicPattern: `a|ab|events\..*`, DeadLetterTopic: "events.dead"}.matcher()
	for topic, want := range map[string]bool{"a": true, "ab": true, "abc": false, "events.x": true, "my.events.x": false, "events.dead": false} {
		assert.Equal(t, want, matches(topic), topic)
	}
}
