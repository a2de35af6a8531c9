package kqbatch

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/call"
	"github.com/kqbatch/kqbatch/internal/letter"
)

// Redrive returns a processor for a dead-letter topic, which shows each record to p as the
// message that it was: with its first topic, partition, offset, time and headers, and the
// same from SourceOf. p answers as it always does.
//
// With groups, p gets only the letters that those consumer groups gave up on. The others are logged and
// committed past, so give each choice of groups a reader group of its own. With none, letters of two
// groups in one run are Fatal, because one group's failure may be what the other has already written.
// A letter that names no group, as earlier releases wrote them, is always passed on.
//
// A letter that was stored twice comes twice, in separate calls, or once if both are in one Repeatable batch. A call's messages are in the
// order in which they failed, not in that of their offsets. A letter that has no kqbatch-dlq-time
// keeps the time of its failure. A record that is no dead letter fails permanently, and p does not see it.
func Redrive(p BatchProcessor, groups ...string) BatchProcessor {
	if isNil(p) {
		return nil // for Start to report
	}
	r := &redriver{processor: p}
	for _, group := range groups {
		group = strings.TrimSpace(group)
		if group != "" {
			r.groups = append(r.groups, group)
		}
	}
	return r
}

// redriven is a letter, and where it is in the dead-letter topic.
type redriven struct {
	letter.Letter
	readAt place
}

type redriver struct {
	processor  BatchProcessor
	groups     []string
	firstGroup atomic.Pointer[string] // that a letter has named
}

func (d *redriver) ProcessBatch(ctx context.Context, records []kafka.Message) error {
	var r relay[redriven]
	seen := map[place]redriven{}
	err := r.convert(ctx, records, func(stored kafka.Message) (redriven, error) {
		decoded, err := letter.Decode(stored)
		l := redriven{decoded, placeOf(stored)}
		if err != nil {
			return l, Permanent(fmt.Errorf("the record is no dead letter: %w", err))
		}
		if err := d.checkGroup(ctx, l.Group); err != nil {
			return l, err
		}
		if first, twice := seen[placeOf(l.Message)]; twice {
			return l, secondLetter(ctx, first, l)
		}
		seen[placeOf(l.Message)] = l
		return l, nil
	})
	if err != nil {
		return err
	}
	if r.withholds(ctx) {
		return r.failed.Err()
	}
	msgs := make([]kafka.Message, len(r.values))
	letters := make(map[place]redriven, len(r.values))
	for i, l := range r.values {
		msgs[i] = l.Message
		letters[placeOf(l.Message)] = l
	}
	ctx = context.WithValue(ctx, lettersKey{}, letters)
	return r.answer(d.processor.ProcessBatch(ctx, slices.Clone(msgs)), msgs)
}

// secondLetter says what becomes of a letter with the place of an earlier one in its call. A BatchError
// could not tell the two apart, so it waits for a call of its own. Under Repeatable there is none.
func secondLetter(ctx context.Context, first, second redriven) error {
	switch {
	case !isRepeatable(ctx):
		return ErrNotAttempted
	case first.TopicID == second.TopicID && first.Epoch == second.Epoch && bytes.Equal(first.Message.Value, second.Message.Value):
		return errNotWanted
	}
	return Permanent(fmt.Errorf("the batch has another message that was read at %v", placeOf(second.Message)))
}

// checkGroup returns nil if the letters of group are to be passed on.
func (d *redriver) checkGroup(ctx context.Context, group string) error {
	switch {
	case group == "", slices.Contains(d.groups, group):
		return nil
	case len(d.groups) > 0:
		if c, ok := call.From(ctx); ok {
			c.Log.Seldom("Redrive is passing over the letters of another group; to redrive those, use another reader group", "failed_in", group, "wanted", d.groups)
		}
		return errNotWanted
	}
	d.firstGroup.CompareAndSwap(nil, &group)
	if first := *d.firstGroup.Load(); first != group {
		return Fatal(fmt.Errorf("the topic has dead letters of the groups %.100q and %.100q; tell Redrive whose to pass on", first, group))
	}
	return nil
}

type lettersKey struct{}

// lettersOf returns the letters of a call that Redrive has made, by the first place of their
// messages. It is nil for any other call.
func lettersOf(ctx context.Context) map[place]redriven {
	letters, _ := ctx.Value(lettersKey{}).(map[place]redriven)
	return letters
}
