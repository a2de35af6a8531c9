package kqpg

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
)

// A partition is one that a group reads, of one life of its topic.
type partition struct {
	group, topic string
	topicID      [16]byte
	number       int
}

func (p partition) args(more ...any) []any {
	return append([]any{p.group, p.topic, fmt.Sprintf("%x", p.topicID), p.number}, more...)
}

// A log is the messages that one leader wrote to a partition. Within it, an offset is used once.
type log struct {
	partition
	epoch int32
}

func (l log) args(more ...any) []any { return append(l.partition.args(l.epoch), more...) }

// claims is offsets by their log.
type claims map[log]offsets

// An entry is a message of a call, and its index there.
type entry struct {
	kqbatch.Source // where it was read
	index          int
	// origin is where a redriven letter was first read, in the group that it failed in. It is recorded
	// there too, so that a letter which was stored twice is applied once.
	origin *kqbatch.Source
}

func logOf(s *kqbatch.Source) log {
	return log{partition{s.Group, s.Topic, s.TopicID, s.Partition}, s.LeaderEpoch}
}

func coverOf(s *kqbatch.Source) span { return span{s.Offset - s.GapBefore, s.Offset + 1 + s.GapAfter} }

func identified(s *kqbatch.Source) bool { return s.TopicID != [16]byte{} && s.LeaderEpoch >= 0 }

func locate(ctx context.Context, msgs []kafka.Message) ([]entry, error) {
	entries := make([]entry, len(msgs))
	for i, m := range msgs {
		source, ok := kqbatch.SourceOf(ctx, m)
		if !ok {
			return nil, kqbatch.Fatal(errors.New("kqpg: a message has no Source; pass on the context, topic, partition and offset that kqbatch or kqtest gave"))
		}
		e := &entries[i]
		*e = entry{Source: source, index: i}
		if source.Letter != nil {
			e.Source = *source.Letter
			e.origin = originOf(&source)
		}
		if !identified(&e.Source) {
			return nil, kqbatch.Fatal(errors.New("kqpg: the broker gives no topic id or no leader epoch, so a reused offset could not be told from a repeat; it needs Kafka 3.1 or later"))
		}
	}
	return entries, nil
}

// originOf returns nil for a letter of an earlier release, which does not say.
func originOf(redriven *kqbatch.Source) *kqbatch.Source {
	if !identified(redriven) || redriven.FailedIn == "" {
		return nil
	}
	origin := *redriven
	origin.Group = redriven.FailedIn
	return &origin
}

// runsOf yields the entries in a row that were read from one log. Most calls have one such run.
func runsOf(entries []entry) iter.Seq2[log, []entry] {
	return func(yield func(log, []entry) bool) {
		for from, to := 0, 0; from < len(entries); from = to {
			l := logOf(&entries[from].Source)
			for to < len(entries) && logOf(&entries[to].Source) == l {
				to++
			}
			if !yield(l, entries[from:to]) {
				return
			}
		}
	}
}

// claimsOf returns the offsets of entries, with the gaps beside them.
func claimsOf(entries []entry) claims {
	all := map[log][]span{}
	for l, run := range runsOf(entries) {
		spans := slices.Grow(all[l], len(run))
		for i := range run {
			spans = append(spans, coverOf(&run[i].Source))
		}
		all[l] = spans
	}
	for i := range entries {
		if origin := entries[i].origin; origin != nil {
			all[logOf(origin)] = append(all[logOf(origin)], coverOf(origin))
		}
	}
	c := claims{}
	for l, spans := range all {
		c[l] = merged(spans)
	}
	return c
}

func (c claims) has(s *kqbatch.Source) bool { return s != nil && c[logOf(s)].contains(s.Offset) }

func pick(msgs []kafka.Message, entries []entry) []kafka.Message {
	picked := make([]kafka.Message, len(entries))
	for i, e := range entries {
		picked[i] = msgs[e.index]
	}
	return picked
}
