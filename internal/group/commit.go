package group

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

var errUnanswered = errors.New("the coordinator did not answer for the partition")

const (
	// commitTries bounds how often one commit follows a change of generation.
	commitTries = 3
	// The coordinator stores a request as one record batch, of 1 MiB at most by default. Each
	// partition is a record with the names of the group and the topic, and about recordOverhead more.
	maxCommitBytes = 512 << 10
	recordOverhead = 80
)

// errorCodes has the error code of each partition that was answered.
type errorCodes map[record.Partition]int16

// Commit implements source.Session. A commit that crosses an incremental rebalance is
// sent again in the next generation, for the partitions that are still held.
func (s *session) Commit(ctx context.Context, positions []source.Position) []source.CommitResult {
	var (
		codes errorCodes
		err   error
	)
	for range commitTries {
		g, round := s.currentGrant()
		codes, err = s.commitInParts(ctx, g.generation, positions)
		crossed := s.handleGroupError(err, g.generation, round)
		if !crossed || !s.awaitNextGeneration(ctx, g.generation, round) {
			break
		}
	}
	results := make([]source.CommitResult, len(positions))
	for i, pos := range positions {
		code, answered := codes[pos.Partition]
		switch {
		case !answered:
			results[i].Err = cmp.Or(err, errUnanswered)
		case kafka.Error(code) == kafka.OffsetMetadataTooLarge && pos.Metadata != "":
			results[i] = source.CommitResult{Err: cluster.Err(code), TooLarge: true}
		case ofOnePartition(code) && s.m.client.Dropped(ctx, pos.Partition.Topic): // there is nothing left to commit to
		default:
			results[i] = source.CommitResult{Err: cluster.Err(code), Refused: ofOnePartition(code)}
		}
	}
	return results
}

// awaitNextGeneration waits, for a heartbeat or two, until the member is settled in another
// generation or round. It reports whether it is.
func (s *session) awaitNextGeneration(ctx context.Context, generation int32, round int) bool {
	for patience := time.After(2 * time.Second); ; {
		s.mu.Lock()
		settled := s.rounds%2 == 0 && (s.grant.generation != generation || s.rounds != round)
		regrant := s.regrant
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
	switch kafka.Error(code) { //nolint:exhaustive // the rest concern the group
	case kafka.TopicAuthorizationFailed, kafka.UnknownTopicOrPartition, kafka.UnknownTopicID, kafka.OffsetMetadataTooLarge:
		return true
	}
	return false
}

// commitInParts sends as many requests as the coordinator needs to store positions. It stops at an error of the group.
func (s *session) commitInParts(ctx context.Context, generation int32, positions []source.Position) (errorCodes, error) {
	codes := errorCodes{}
	for len(positions) > 0 {
		n, size := s.m.fitting(positions)
		answered, err := s.commit(ctx, generation, positions[:n])
		if errors.Is(err, kafka.InvalidCommitOffsetSize) && n > 1 {
			s.m.commitBytes.Store(int32(size / 2))
			continue
		}
		maps.Copy(codes, answered)
		if err != nil {
			return codes, err
		}
		positions = positions[n:]
	}
	return codes, nil
}

// fitting returns how many positions go into one request, which is at least one, and their size.
func (m *Member) fitting(positions []source.Position) (n, size int) {
	for _, pos := range positions {
		next := size + len(m.cfg.Group) + len(pos.Partition.Topic) + len(pos.Metadata) + recordOverhead
		if n > 0 && next > int(m.commitBytes.Load()) {
			break
		}
		n++
		size = next
	}
	return n, size
}

// commitByName is a commit for topics that have no id.
type commitByName struct{ *kmsg.OffsetCommitRequest }

func (commitByName) MaxVersion() int16 { return lastVersionByName }

const lastVersionByName = 9

// commit sends one request.
func (s *session) commit(ctx context.Context, generation int32, positions []source.Position) (errorCodes, error) {
	select {
	case <-s.Lost():
		return nil, context.Cause(s.live)
	default:
	}
	m := s.m
	request, codes := s.commitRequest(generation, positions)
	if len(request.Topics) == 0 {
		return codes, nil
	}
	names := map[record.TopicID]string{}
	for _, topic := range request.Topics {
		names[topic.TopicID] = topic.Topic
	}
	call := cluster.Call{Request: request}
	if _, named := names[record.TopicID{}]; named {
		call.Request = commitByName{request}
	}
	if _, err := m.findCoordinator(ctx); err != nil { // so nothing is sent
		return codes, err
	}
	m.history.sending(positions, m.client.ClusterID())
	answered := false
	_, err := askCoordinator(ctx, m, m.commits, call, func(r *kmsg.OffsetCommitResponse) (ofGroup int16) {
		answered = true
		if r.Version > lastVersionByName {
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
	if !answered && !neverSent(err) && m.cfg.FenceCommits {
		m.unanswered.Store(true)
		s.lose(fmt.Errorf("a commit got no answer, so Repeatable needs a new member id: %w", err))
	}
	return codes, err
}

// neverSent reports whether a request has failed for want of a connection. franz-go dials again
// for a request only if it has written none of it.
func neverSent(err error) bool {
	failure, ok := errors.AsType[*net.OpError](err)
	return ok && failure.Op == "dial"
}

// commitRequest has the positions that the member may commit. It refuses those of a topic that is
// gone, because a broker that takes commits by name would give them to the topic's successor.
func (s *session) commitRequest(generation int32, positions []source.Position) (_ *kmsg.OffsetCommitRequest, refused errorCodes) {
	request := &kmsg.OffsetCommitRequest{
		Group: s.m.cfg.Group, Generation: generation, MemberID: s.memberID, InstanceID: s.m.instance(), RetentionTimeMillis: -1,
	}
	refused = errorCodes{}
	metadata := s.m.client.Known()
	for _, pos := range positions {
		id := pos.Partition
		h, owned := s.ownershipOf(id)
		if !owned {
			continue
		}
		topic, known := metadata[id.Topic]
		if !known || topic.Missing() || topic.Replaces(pos.TopicID) || !h.covers(pos.TopicID) {
			refused[id] = int16(kafka.UnknownTopicID)
			continue
		}
		if n := len(request.Topics); n == 0 || request.Topics[n-1].Topic != id.Topic || request.Topics[n-1].TopicID != pos.TopicID {
			request.Topics = append(request.Topics, kmsg.OffsetCommitRequestTopic{Topic: id.Topic, TopicID: pos.TopicID})
		}
		last := &request.Topics[len(request.Topics)-1]
		last.Partitions = append(last.Partitions, kmsg.OffsetCommitRequestTopicPartition{
			Partition: id.ID, Offset: pos.Offset, LeaderEpoch: pos.Epoch, Metadata: &pos.Metadata,
		})
	}
	return request, refused
}
