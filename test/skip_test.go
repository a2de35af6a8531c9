package test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/spans"
	"github.com/kqbatch/kqbatch/test/check"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/tap"
)

func (w *world) metadata() string {
	fetched, err := w.Admin.FetchOffsets(context.Background(), w.cfg.Group)
	if !errors.Is(err, kerr.GroupIDNotFound) {
		assert.NoError(w.t, err)
	}
	return fetched[w.cfg.Topic][0].Metadata
}

// rangesReach waits until the stored ranges are these.
func (w *world) rangesReach(want ...spans.Span) {
	w.t.Helper()
	w.until("the ranges are stored", func() bool {
		payload, _ := resume.Decode(w.cfg.Topic, 0, w.metadata())
		return slices.Equal(payload.Settled, want)
	})
}

// seedRanges stores metadata as an earlier owner would have, with offsets 10 to 19 settled.
func (w *world) seedRanges(change func(*resume.Payload)) string {
	payload := resume.Payload{LeaderEpoch: w.Read(w.cfg.Topic)[0].LeaderEpoch, Settled: spans.Set{{From: 10, To: 20}}}
	change(&payload)
	for offset := range int64(10) {
		w.history.Settled([]check.Ref{{Partition: check.Partition{Topic: w.cfg.Topic}, Offset: 10 + offset}}, false)
	}
	return resume.Encode(w.cfg.Topic, 0, payload)
}

func TestEveryDoubtAboutRangesEndsInAReplay(t *testing.T) {
	t.Parallel()
	same, keep := func(*resume.Payload) {}, func(s string) string { return s }
	for name, tc := range map[string]struct {
		payload  func(*resume.Payload)
		text     func(string) string
		ordering kqbatch.Ordering
		reason   string
	}{
		"no doubt":            {same, keep, 0, ""},
		"a stronger Ordering": {func(p *resume.Payload) { p.Order = resume.ByPartition }, keep, kqbatch.ByKey, ""},
		"foreign":             {same, func(string) string { return "member-1" }, 0, "another client"},
		"damaged":             {same, func(s string) string { return s[:len(s)-2] }, 0, "damaged"},
		"a later version":     {same, func(s string) string { return strings.Replace(s, ":1:", ":2:", 1) }, 0, "version is unknown"},
		"another base":        {func(p *resume.Payload) { p.Base = 5 }, keep, 0, "written for offset 5"},
		"a weaker Ordering":   {same, keep, kqbatch.ByKey, "weaker Ordering"},
		"a shorter log":       {func(p *resume.Payload) { p.Settled[0].To = 31 }, keep, 0, "truncated"},
		"a rewritten log":     {func(p *resume.Payload) { p.LeaderEpoch += 3 }, keep, 0, "truncated"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 1)
			w.cfg.SkipFinished, w.cfg.Ordering = true, tc.ordering
			w.produce(0, 30)
			w.seed(0, tc.text(w.seedRanges(tc.payload)))
			w.start(succeed)
			w.caughtUp()
			if tc.reason == "" {
				assert.Zero(t, w.report().Repeated)
				assert.Zero(t, w.logs.count("ignoring commit metadata"))
				return
			}
			assert.Equal(t, 10, w.report().Repeated)
			assert.Equal(t, 1, w.logs.count("ignoring commit metadata"))
			assert.Equal(t, 1, w.logs.count(tc.reason))
		})
	}
}

func TestAnOutOfRangeResetVoidsTheRanges(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.SkipFinished = true
	w.Produce(w.records(0, 5)...)
	w.produce(0, 25)
	w.seed(0, w.seedRanges(func(*resume.Payload) {}))
	w.deleteBelow(5)
	w.start(succeed)
	w.caughtUp()
	assert.Equal(t, 10, w.report().Repeated)
}

func TestAMemberWithTheOptionOffErasesRangesBeforeItReplays(t *testing.T) {
	w := newWorld(t, 1)
	w.produce(0, 30)
	w.seed(0, w.seedRanges(func(*resume.Payload) {}))
	w.start(func(context.Context, batch) error {
		assert.Empty(t, w.metadata())
		return nil
	})
	w.caughtUp()
	assert.Equal(t, 10, w.report().Repeated)
}

func TestRangesAreCarriedForwardUntilTheOffsetPassesThem(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.SkipFinished, w.rules.Graceful = true, true
	w.produce(0, 60)
	stuck := func(on ...int64) process {
		return func(_ context.Context, msgs batch) error {
			if slices.Contains(on, msgs[0].Offset) {
				return errSink
			}
			return nil
		}
	}
	w.cfg.MaxRetry, w.cfg.Processors = kqbatch.RetryForever, 8
	m := w.start(stuck(0, 20, 40))
	w.rangesReach(spans.Span{From: 10, To: 20}, spans.Span{From: 30, To: 40}, spans.Span{From: 50, To: 60})
	m.stop()
	m = w.start(stuck(20))
	w.rangesReach(spans.Span{From: 30, To: 60})
	assert.EqualValues(t, 20, w.committed())
	m.stop()
	w.start(succeed)
	w.caughtUp()
	assert.Empty(t, w.metadata())
}

func TestRefusedMetadataDoesNotFailTheCommit(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.SkipFinished = true
	f, release := holding(0)
	m := w.start(f)
	m.owns(1)
	before := m.Count(kmsg.OffsetCommit)
	m.Inject(func(key kmsg.Key) tap.Fault {
		if key == kmsg.OffsetCommit && m.Count(key) == before+1 {
			return tap.Fault{Refuse: kerr.OffsetMetadataTooLarge.Code}
		}
		return tap.Fault{}
	})
	w.produce(0, 30)
	w.logged("refuses the commit metadata")
	w.holds("no ranges are sent", 200*time.Millisecond, func() bool { return w.metadata() == "" })
	release()
	w.caughtUp()
	assert.Zero(t, w.logs.count("commit failed"))
}

func TestRangesShrinkToWhatTheBrokerAllows(t *testing.T) {
	t.Parallel()
	w := worldOn(t, rig.NewFake(t), 1)
	w.cfg.SkipFinished, w.cfg.MaxRetry, w.cfg.ChunkSize = true, kqbatch.RetryForever, 8000
	w.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.OffsetCommit}, Err: kerr.OffsetMetadataTooLarge, Count: -1, When: func(r kmsg.Request) bool {
		return len(*r.(*kmsg.OffsetCommitRequest).Topics[0].Partitions[0].Metadata) > 1024
	}})
	w.produce(0, 8000)
	m := w.start(w.refusing(func(m kafka.Message) error { return map[int64]error{0: errSink}[m.Offset%2] }),
		kqbatch.WithFlushInterval(time.Hour), kqbatch.WithBackoff(func(int, error) time.Duration { return time.Hour }))
	w.until("nearly 1,024 bytes are stored", func() bool { return len(w.metadata()) > 1000 })
	m.stop()
	assert.Zero(t, w.logs.count("commit failed"))
}

// Offsets 0, 2 and 4 are one hung key's; the checkers see any replay of the others.
func TestRangesServeInterleavedKeys(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.SkipFinished, w.cfg.Ordering, w.cfg.ChunkSize, w.cfg.MaxRetry = true, kqbatch.ByKey, 1, kqbatch.RetryForever
	w.rules.Graceful, w.rules.Fenced = true, true
	w.keyed("abacab")
	m := w.start(func(_ context.Context, msgs batch) error {
		if string(msgs[0].Key) == "a" {
			return errSink
		}
		return nil
	})
	w.rangesReach(spans.Span{From: 1, To: 2}, spans.Span{From: 3, To: 4}, spans.Span{From: 5, To: 6})
	m.stop()
	w.start(succeed)
	w.caughtUp()
}

func TestAnOperatorsResetToTheSameOffsetVoidsTheRanges(t *testing.T) {
	rig.NeedReal(t)
	w := newWorld(t, 1)
	w.cfg.SkipFinished = true
	w.produce(0, 30)
	w.seed(0, w.seedRanges(func(*resume.Payload) {}))
	tool, err := rig.Tool("consumer.group.ConsumerGroupCommand", "--bootstrap-server", w.Addrs[0], "--group", w.cfg.Group, "--topic", w.cfg.Topic,
		"--reset-offsets", "--to-datetime", "2020-01-01T00:00:00.000", "--execute")
	require.NoError(t, err)
	require.NoError(t, tool.Run())
	w.start(succeed)
	w.caughtUp()
	assert.Equal(t, 10, w.report().Repeated)
}

func TestABrokerTakesTheLongestMetadata(t *testing.T) {
	w := newWorld(t, 1)
	w.seed(0, strings.Repeat("x", resume.MaxLen))
	assert.Len(t, w.metadata(), resume.MaxLen)
}
