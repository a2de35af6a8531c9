package group

import (
	"cmp"
	"context"
	"errors"
	"math/bits"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/source"
)

var errUnanswered = errors.New("the coordinator did not answer for the partition")

// commitTries bounds how often one commit follows a change of generation.
const commitTries = 3

// Commit implements source.Session. A commit that crosses an incremental rebalance is
// sent again in the next generation, for the partitions that are still held.
func (s *session) Commit(ctx context.Context, positions []source.Position) []source.CommitResult {
	var (
		codes map[record.Partition]int16
		err   error
	)
	for range commitTries {
		g, round := s.standing()
		if codes, err = s.commit(ctx, g.generation, positions); !s.react(err, round) || !s.outlive(ctx, g.generation, round) {
			break
		}
	}
	results := make([]source.CommitResult, len(positions))
	for i, pos := range positions {
		if code, answered := codes[pos.Partition]; ofOnePartition(code) && s.m.client.Dropped(ctx, pos.Partition.Topic) {
			continue // there is nothing left to commit to
		} else if answered {
			results[i] = source.CommitResult{Err: cluster.Err(code), Refused: ofOnePartition(code)}
		} else {
			results[i].Err = cmp.Or(err, errUnanswered)
		}
	}
	return results
}

// outlive waits, for a heartbeat or two, until the member is settled in another
// generation or round. It reports whether it is.
func (s *session) outlive(ctx context.Context, generation int32, round int) bool {
	for patience := time.After(2 * time.Second); ; {
		s.mu.Lock()
		settled, regrant := s.rounds%2 == 0 && (s.grant.generation != generation || s.rounds != round), s.regrant
		s.mu.Unlock()
		if settled {
			return true
		}
		select {
		case <-regrant:
		case <-patience:
			return false
		case <-ctx.Done():
			return false
		case <-s.live.Done():
			return false
		}
	}
}

// ofOnePartition reports whether an error code says nothing about the group.
func ofOnePartition(code int16) bool {
	err := kafka.Error(code)
	return err == kafka.TopicAuthorizationFailed || err == kafka.UnknownTopicOrPartition || err == kafka.UnknownTopicID
}

// commitByName is a commit for topics that have no id.
type commitByName struct{ *kmsg.OffsetCommitRequest }

func (commitByName) MaxVersion() int16 { return 9 }

// commit returns the error code of each partition that was answered.
func (s *session) commit(ctx context.Context, generation int32, positions []source.Position) (map[record.Partition]int16, error) {
	select {
	case <-s.Lost():
		return nil, context.Cause(s.live)
	default:
	}
	var (
		m       = s.m
		request = &kmsg.OffsetCommitRequest{
			Group: m.cfg.Group, Generation: generation, MemberID: s.memberID, InstanceID: m.instance(), RetentionTimeMillis: -1,
		}
		call           = cluster.Call{Request: request}
		codes, names   = map[record.Partition]int16{}, map[record.TopicID]string{}
		layout         = m.client.Known()
		limit, longest = int(m.metadataLimit.Load()), 0
	)
	for _, pos := range positions {
		id := pos.Partition
		h, ok := s.claim(id)
		if !ok {
			continue
		}
		// A broker that takes commits by name would give it to the new log.
		if topic, known := layout[id.Topic]; !known || topic.Missing() || topic.Replaces(pos.TopicID) || !h.covers(pos.TopicID) {
			codes[id] = int16(kafka.UnknownTopicID)
			continue
		}
		if n := len(request.Topics); n == 0 || request.Topics[n-1].Topic != id.Topic || request.Topics[n-1].TopicID != pos.TopicID {
			request.Topics, names[pos.TopicID] = append(request.Topics, kmsg.OffsetCommitRequestTopic{Topic: id.Topic, TopicID: pos.TopicID}), id.Topic
		}
		metadata, topic := resume.Shrink(id.Topic, id.ID, pos.Metadata, limit), &request.Topics[len(request.Topics)-1]
		longest = max(longest, len(metadata))
		topic.Partitions = append(topic.Partitions, kmsg.OffsetCommitRequestTopicPartition{Partition: id.ID, Offset: pos.Offset, LeaderEpoch: pos.Epoch, Metadata: &metadata})
	}
	m.history.sending(positions, m.client.ClusterID())
	if _, named := names[record.TopicID{}]; named {
		call.Request = commitByName{request}
	} else if len(names) == 0 {
		return codes, nil
	}
	_, err := ask(ctx, m, m.commits, call, func(r *kmsg.OffsetCommitResponse) (ofGroup int16) {
		if r.Version > (commitByName{}).MaxVersion() {
			m.history.takenByID(positions)
		}
		for _, t := range r.Topics {
			for _, p := range t.Partitions {
				id := record.Partition{Topic: cmp.Or(t.Topic, names[t.TopicID]), ID: p.Partition}
				codes[id] = p.ErrorCode
				if p.ErrorCode == 0 {
					m.history.sawCommit(id)
				}
				if !ofOnePartition(p.ErrorCode) {
					ofGroup = cmp.Or(ofGroup, p.ErrorCode)
				}
			}
		}
		return ofGroup
	})
	if errors.Is(err, kafka.OffsetMetadataTooLarge) && longest > 0 {
		limit = 1 << bits.Len(uint(longest-1)) >> 1 // the next lower power of two
		m.metadataLimit.Store(int32(limit))
		m.log.Warn("the broker refuses the commit metadata; SkipFinished will store fewer ranges, and CrashLimit needs 64 bytes, until offset.metadata.max.bytes is 4096 and the consumer restarts", "limit", limit)
		return s.commit(ctx, generation, positions)
	}
	return codes, err
}
