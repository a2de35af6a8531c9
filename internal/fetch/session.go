package fetch

import (
	"errors"
	"math"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/record"
)

// A session is a fetch session (KIP-227). The broker remembers what each partition was last asked, so a
// request names only those that have changed, and its response only those that have news.
//
// A broker that is older than sessions, or has no room for one, gives no id, and each request is then a whole one.
// After any doubt about what the broker remembers, the next request is a whole one too.
type session struct {
	id, epoch int32 // epoch 0 asks for a new session, in the place of id
	members   map[*partition]*member
	round     uint64
}

// A member is what the broker remembers of a partition.
type member struct {
	question
	marks
	round uint64 // the last request that had it
}

// A question is one partition's part of a request.
type question struct {
	topicID     record.TopicID
	offset      int64
	leaderEpoch int32
	maxBytes    int32
}

// marks are the ends that the broker last gave. It leaves a partition out while they are the same.
type marks struct {
	highWater, readable int64
	known               bool
}

// leastInSession is how many quiet partitions make a session worth one of the broker's 1,000 slots.
const leastInSession = 2

// fill gives a request the partitions of q that the broker does not remember as they are, and those that it must forget.
func (s *session) fill(request *kmsg.FetchRequest, q *query) {
	if s.epoch == 0 || s.outdated(q) {
		s.epoch = 0
		s.members = make(map[*partition]*member, len(q.asked))
	}
	s.round++
	request.SessionID = s.id
	request.SessionEpoch = s.epoch
	for i := range q.asked {
		a := &q.asked[i]
		m := s.members[a.partition]
		if m == nil {
			m = &member{}
			s.members[a.partition] = m
		}
		if m.question != a.question {
			m.question = a.question
			addPartition(request, a)
		}
		m.round = s.round
		a.member = m
	}
	if len(s.members) > len(q.asked) {
		s.forgetTheRest(request, q)
	}
}

// outdated reports whether the session has a partition under another topic id than q, or from an earlier assignment.
func (s *session) outdated(q *query) bool {
	var added map[record.Partition]bool
	for i := range q.asked {
		a := &q.asked[i]
		switch m := s.members[a.partition]; {
		case m != nil && m.topicID != a.topicID:
			return true
		case m == nil && added == nil:
			added = map[record.Partition]bool{a.partition.id: true}
		case m == nil:
			added[a.partition.id] = true
		}
	}
	if added == nil {
		return false
	}
	for p := range s.members {
		if added[p.id] {
			return true
		}
	}
	return false
}

func (s *session) forgetTheRest(request *kmsg.FetchRequest, q *query) {
	for p, m := range s.members {
		if m.round != s.round {
			delete(s.members, p)
			q.names[m.topicID] = p.id.Topic
			request.ForgottenTopics = append(request.ForgottenTopics, kmsg.FetchRequestForgottenTopic{Topic: p.id.Topic, TopicID: m.topicID, Partitions: []int32{p.id.ID}})
		}
	}
}

// answered takes the outcome of the request that fill has made. response is nil if there was none.
func (s *session) answered(response *kmsg.FetchResponse, err error) {
	switch {
	case err != nil || response.SessionID == 0:
		s.epoch = 0
	case s.epoch == math.MaxInt32:
		s.epoch = 1
	default:
		s.id = response.SessionID
		s.epoch++
	}
}

// sessionLost reports whether a request has failed only because the broker no longer has the session as we do.
func sessionLost(err error) bool {
	for _, code := range []*kerr.Error{kerr.FetchSessionIDNotFound, kerr.InvalidFetchSessionEpoch, kerr.FetchSessionTopicIDError} {
		if errors.Is(err, kafka.Error(code.Code)) {
			return true
		}
	}
	return false
}
