package kqtest

import (
	"context"
	"encoding/json"
	"sync"
	"testing"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch"
)

// A table has the values that a sink has written.
type table struct {
	careless bool // it ignores the id

	mu    sync.Mutex
	rows  []string
	calls []kqbatch.BatchInfo
	ids   map[string]bool
}

func (s *table) insert(ctx context.Context, rows ...string) {
	info, _ := kqbatch.BatchOf(ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls = append(s.calls, info)
	if s.careless || !s.ids[info.ID] {
		s.rows = append(s.rows, rows...)
	}
	if s.ids == nil {
		s.ids = map[string]bool{}
	}
	s.ids[info.ID] = true
}

func (s *table) ProcessBatch(ctx context.Context, msgs []kafka.Message) error {
	var rows []string
	for _, m := range msgs {
		rows = append(rows, string(m.Value))
	}
	s.insert(ctx, rows...)
	return nil
}

var repeatable = kqbatch.Config{Repeatable: true}

func TestASinkThatIgnoresTheIDHasEachMessageTwice(t *testing.T) {
	careful, careless := &table{}, &table{careless: true}
	require.NoError(t, Run(t, repeatable, careful, values("a", "b")).Err)
	require.NoError(t, Run(t, repeatable, careless, values("a", "b")).Err)
	assert.Equal(t, []string{"a", "b"}, careful.rows)
	assert.Equal(t, []string{"a", "b", "a", "b"}, careless.rows)

	first := careful.calls[0]
	assert.Regexp(t, `^[a-z0-9-]{1,64}$`, first.ID)
	assert.Equal(t, kqbatch.BatchInfo{ID: first.ID, Topic: "test", To: 2, Time: first.Time}, first)
	first.Repeat = true
	assert.Equal(t, first, careful.calls[1])
	assert.NotEqual(t, first.ID, careless.calls[0].ID)
}

func TestThereIsNoBatchWithoutRepeatable(t *testing.T) {
	Run(t, kqbatch.Config{}, kqbatch.ProcessorFunc(func(ctx context.Context, _ []kafka.Message) error {
		_, ok := kqbatch.BatchOf(ctx)
		assert.False(t, ok)
		return nil
	}), values("a"))
}

func TestAnOrdinaryFailureRunsTheRangeAgainWhateverMaxRetryIs(t *testing.T) {
	s := &table{}
	result := Run(t, repeatable, kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
		_ = s.ProcessBatch(ctx, msgs)
		if len(s.calls) <= 3 {
			return errSink
		}
		return nil
	}), values("a", "b"))
	assert.Empty(t, result.Failed)
	assert.Equal(t, []string{"a", "b"}, s.rows)
	assert.Len(t, s.ids, 1)
}

func TestAPermanentErrorThatNamesNoMessageGivesUpTheRange(t *testing.T) {
	result := Run(t, repeatable, answering(func() error { return kqbatch.Permanent(errSink) }), values("a", "b", "c"))
	assert.Len(t, result.Calls, 1)
	assert.Equal(t, []int64{0, 1, 2}, failed(result))
}

func TestDecodeGivesUpOnItsBadMessagesBeforeItWritesAny(t *testing.T) {
	for _, ordering := range []kqbatch.Ordering{kqbatch.Unordered, kqbatch.ByPartition} {
		s := &table{}
		buried := 0
		result := Run(t, kqbatch.Config{Repeatable: true, Ordering: ordering},
			kqbatch.Decode(json.Unmarshal, func(ctx context.Context, decoded []kqbatch.Decoded[string]) error {
				assert.Equal(t, 2, buried)
				assert.Len(t, decoded, 2)
				s.insert(ctx, decoded[0].Value, decoded[len(decoded)-1].Value)
				return nil
			}), values(`"a"`, "{", `"b"`, "}"),
			kqbatch.WithDeadLetter(func(_ context.Context, failures []kqbatch.Failure) error {
				buried += len(failures)
				return nil
			}))
		assert.Equal(t, []int64{1, 3}, failed(result))
		assert.Equal(t, []string{"a", "b"}, s.rows)
	}
}

func TestRepeatableRefusesWhatSplitsARange(t *testing.T) {
	dead := kqbatch.WithDeadLetterTopic("dead")
	assert.ErrorContains(t, Run(t, kqbatch.Config{Repeatable: true, Ordering: kqbatch.ByKey}, &table{}, nil).Err, "ByKey")
	assert.ErrorContains(t, Run(t, kqbatch.Config{Repeatable: true, CrashLimit: 2}, &table{}, nil, dead).Err, "CrashLimit")
	assert.ErrorContains(t, Run(t, repeatable, &table{}, nil, kqbatch.WithBisect(5)).Err, "WithBisect")
	assert.NoError(t, Run(t, repeatable, &table{}, nil, kqbatch.WithBisect(0)).Err)
}
