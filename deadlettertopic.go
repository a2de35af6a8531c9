package kqbatch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/letter"
	"github.com/kqbatch/kqbatch/internal/produce"
)

// policyAge is how long a cleanup policy that keeps every letter is trusted.
const policyAge = 10 * time.Second

// A deadLetterTopic stores failures in Kafka.
type deadLetterTopic struct {
	name   string
	client *cluster.Client
	sender *produce.Sender
	named  []string // the topics that the consumer reads by name

	checkedAt atomic.Pointer[time.Time]
}

// store returns the indexes of the failures that it has stored and, unless that is all of them, why.
func (t *deadLetterTopic) store(ctx context.Context, failures []Failure) ([]int, error) {
	if err := t.checkPolicy(ctx); err != nil {
		return nil, err
	}
	var (
		letters []kafka.Message
		indexes []int // of their failures
		loopErr error
	)
	for i, f := range failures {
		if t.loops(f.Message) {
			loopErr = fmt.Errorf("dead letters go round in a loop: topic %q has one that has been in %q already; change TopicPattern so that it matches no dead-letter topic", f.Message.Topic, t.name)
			continue
		}
		from, _ := SourceOf(ctx, f.Message) // every message of a batch has one
		l := letter.Letter{Message: f.Message, Error: f.Err.Error(), Attempts: f.Attempts, Group: from.Group, TopicID: from.TopicID, Epoch: from.LeaderEpoch}
		letters = append(letters, l.Encode())
		indexes = append(indexes, i)
	}
	if len(letters) == 0 {
		return nil, loopErr
	}
	errs := t.sender.Send(ctx, letters)
	var stored []int
	for i, err := range errs {
		if err == nil {
			stored = append(stored, indexes[i])
		}
	}
	sendErr := sendError(t.name, errs)
	if len(stored) == 0 {
		return nil, sendErr
	}
	if err := t.checkPolicy(ctx); err != nil { // the send may have created the topic
		return nil, err
	}
	return stored, errors.Join(loopErr, sendErr)
}

// loops reports whether m has come back from this topic through another consumer's, which only the
// pattern has us read. Storing it would send it round again, for ever.
func (t *deadLetterTopic) loops(m kafka.Message) bool {
	return letter.FailedFrom(m, t.name) && !slices.Contains(t.named, m.Topic)
}

// checkPolicy refuses a topic that is compacted, which would keep only the last letter of each key.
func (t *deadLetterTopic) checkPolicy(ctx context.Context) error {
	if at := t.checkedAt.Load(); at != nil && time.Since(*at) < policyAge {
		return nil
	}
	policy, err := t.client.TopicSetting(ctx, t.name, "cleanup.policy")
	code, answered := errors.AsType[kafka.Error](err)
	switch {
	case errors.Is(err, kafka.UnknownTopicOrPartition):
		return nil // the send creates it, or reports it
	case answered && !code.Temporary(), errors.Is(err, cluster.ErrUnsupported):
		// The login may not read it, or the broker has no such thing.
	case err != nil:
		return fmt.Errorf("reading the cleanup.policy of topic %q: %w", t.name, err)
	case strings.Contains(policy, "compact"):
		return fmt.Errorf("topic %q has cleanup.policy=%s, which would erase all but the last dead letter of each key; set it to delete", t.name, policy)
	}
	t.checkedAt.Store(new(time.Now()))
	return nil
}
