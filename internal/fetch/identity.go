package fetch

import (
	"context"
	"errors"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/spans"
)

// A position belongs to one topic id and one leader epoch. Each fetch carries the
// id, and the epoch of the leader that has confirmed the position, so a broker
// refuses it once either has changed. This file finds out what that change was.

// futureEpochTime is how long a position's epoch is ahead of the leader's before
// the log is taken to be another, and not the metadata to be behind.
const futureEpochTime = 5 * time.Second

var errFutureEpoch = errors.New("the position has a later leader epoch than the partition")

// unconfirmed reports whether p's leader has yet to confirm its position.
func (p *partition) unconfirmed() bool {
	epoch := p.epochs.Before(p.fetchAt)
	return epoch != record.NoEpoch && p.leader.Epoch != record.NoEpoch && epoch != p.leader.Epoch && p.confirmed != p.leader.Epoch
}

// endWithReset ends p's stream: the worker is to begin again at offset at most, and is
// told so whatever room it has. The caller holds f.mu.
func (f *Fetcher) endWithReset(p *partition, offset int64, epoch int32) {
	p.trim(-1, 0)
	p.replaced = true
	f.push(p, queued{reset: &record.Block{Partition: p.id, TopicID: p.topicID, Span: spans.Span{From: offset, To: offset}, LeaderEpoch: epoch, Reset: true}})
}

// checkTopic replaces the stream of a partition whose topic has been re-created.
// The caller holds f.mu.
func (f *Fetcher) checkTopic(p *partition) {
	if topic := f.metadata[p.id.Topic]; p.stream != 0 && !p.replaced && topic.Replaces(p.topicID) && int(p.id.ID) < len(topic.Leaders) {
		f.logLater(p, "the topic has been deleted and created again; reading the new one from its beginning")
		p.topicID = topic.ID
		p.end = -1
		f.endWithReset(p, 0, record.NoEpoch)
	}
}

// validate asks a leader where the epoch of each position in q ends in its log,
// and rewinds the partitions that are past that.
func (f *Fetcher) validate(ctx context.Context, broker int32, q *query) (failure error) {
	request := &kmsg.OffsetForLeaderEpochRequest{ReplicaID: -1}
	topics := map[string][]kmsg.OffsetForLeaderEpochRequestTopicPartition{}
	for _, a := range q.asked {
		id := a.partition.id
		topics[id.Topic] = append(topics[id.Topic], kmsg.OffsetForLeaderEpochRequestTopicPartition{Partition: id.ID, CurrentLeaderEpoch: a.leader.Epoch, LeaderEpoch: a.epoch})
	}
	for topic, partitions := range topics {
		request.Topics = append(request.Topics, kmsg.OffsetForLeaderEpochRequestTopic{Topic: topic, Partitions: partitions})
	}
	answers := map[record.Partition]kmsg.OffsetForLeaderEpochResponseTopicPartition{}
	response, requestErr := cluster.Do[*kmsg.OffsetForLeaderEpochResponse](ctx, f.pool[q.connection], cluster.Call{Broker: broker, Request: request})
	if requestErr == nil {
		for _, t := range response.Topics {
			for _, p := range t.Partitions {
				answers[record.Partition{Topic: t.Topic, ID: p.Partition}] = p
			}
		}
	}

	f.mu.Lock()
	defer f.unlockAndLog()
	for _, a := range q.asked {
		p := a.partition
		if !f.unchanged(&a) {
			continue
		}
		answer, answered := answers[p.id]
		err := requestErr
		switch {
		case errors.Is(err, cluster.ErrUnsupported):
			p.confirmed = p.leader.Epoch
			err = nil
		case err == nil && !answered:
			err = kafka.UnknownTopicOrPartition
		case err == nil:
			err = f.confirm(p, answer)
		}
		if err != nil {
			failure = p.failure(err)
			p.fetchFault.Observe(time.Now(), err)
			f.backOff(p, p.backoff.Next())
		}
	}
	return failure
}

// confirm applies a leader's answer. The caller holds f.mu.
func (f *Fetcher) confirm(p *partition, answer kmsg.OffsetForLeaderEpochResponseTopicPartition) error {
	if answer.ErrorCode != 0 {
		return cluster.Err(answer.ErrorCode)
	}
	if p.epochs.Before(p.fetchAt) > p.leader.Epoch {
		if !errors.Is(p.fetchFault.Err, errFutureEpoch) {
			p.fetchFault.Observe(time.Now(), nil)
		}
		if p.fetchFault.Err == nil || time.Since(p.fetchFault.Since) < futureEpochTime {
			return errFutureEpoch
		}
		f.logLater(p, "the position belongs to another log of this name; reading this one from its beginning")
		f.endWithReset(p, 0, record.NoEpoch)
		return nil
	}
	p.confirmed = p.leader.Epoch
	// The answer is for the last epoch that both logs have, and they part where it ends in either.
	diverges := min(answer.EndOffset, p.epochs.After(answer.LeaderEpoch))
	if answer.EndOffset >= 0 && diverges < p.fetchAt {
		f.logLater(p, "the log has been truncated; reading again from where it diverges", "resume_at", diverges)
		f.endWithReset(p, diverges, min(answer.LeaderEpoch, p.epochs.Before(diverges)))
	}
	return nil
}

// logLater keeps an error line until the lock is released. The caller holds f.mu.
func (f *Fetcher) logLater(p *partition, msg string, args ...any) {
	args = append([]any{"topic", p.id.Topic, "partition", p.id.ID, "offset", p.fetchAt}, args...)
	f.afterUnlock = append(f.afterUnlock, func() { f.log.Error(msg, args...) })
}

func (f *Fetcher) unlockAndLog() {
	afterUnlock := f.afterUnlock
	f.afterUnlock = nil
	f.mu.Unlock()
	for _, logLater := range afterUnlock {
		logLater()
	}
}
