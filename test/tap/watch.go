package tap

import (
	"encoding/binary"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/test/check"
)

// must stops the test: the consumer or the broker has sent what franz-go cannot read.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

// parse reads a request.
func parse(frame []byte) kmsg.Request {
	request := kmsg.RequestForKey(int16(binary.BigEndian.Uint16(frame[4:])))
	request.SetVersion(int16(binary.BigEndian.Uint16(frame[6:])))
	body := frame[14+binary.BigEndian.Uint16(frame[12:]):]
	if request.IsFlexible() {
		body = body[1:] // no client sends tags in a header
	}
	must(request.ReadFrom(body))
	return request
}

// headerLen is the length of a response up to its body.
func headerLen(request kmsg.Request) int {
	if request.IsFlexible() && request.Key() != kmsg.ApiVersions.Int16() {
		return 9
	}
	return 8
}

func parseResponse(request kmsg.Request, frame []byte) kmsg.Response {
	response := request.ResponseKind()
	must(response.ReadFrom(frame[headerLen(request):]))
	return response
}

// sized returns a frame of a header, which begins with room for the size, and a body.
func sized(header []byte, body interface{ AppendTo([]byte) []byte }) []byte {
	out := body.AppendTo(slices.Clone(header))
	binary.BigEndian.PutUint32(out, uint32(len(out)-4))
	return out
}

// watch records a request, and returns what records its response.
func (t *Tap) watch(key kmsg.Key, frame []byte) func(response []byte) {
	switch key {
	case kmsg.OffsetCommit:
		return t.watchCommit(parse(frame).(*kmsg.OffsetCommitRequest))
	case kmsg.SyncGroup:
		return func(response []byte) { t.watchSync(parse(frame).(*kmsg.SyncGroupRequest), response) }
	case kmsg.Heartbeat:
		t.watchHeartbeat(parse(frame).(*kmsg.HeartbeatRequest))
		return func([]byte) {}
	case kmsg.JoinGroup:
		t.watchJoin(parse(frame).(*kmsg.JoinGroupRequest))
		return func([]byte) {}
	case kmsg.ConsumerGroupHeartbeat:
		return t.watchBeat(parse(frame).(*kmsg.ConsumerGroupHeartbeatRequest))
	case kmsg.Metadata:
		return func(response []byte) {
			for _, topic := range parseResponse(parse(frame), response).(*kmsg.MetadataResponse).Topics {
				t.topics.Store(*topic.Topic, true)
				if topic.TopicID != [16]byte{} {
					t.names.Store(topic.TopicID, *topic.Topic)
				}
			}
		}
	default:
		return func([]byte) {}
	}
}

// name returns the name of a topic that a request or a response gives by name or by id.
func (t *Tap) name(name string, id [16]byte) string {
	if known, ok := t.names.Load(id); ok {
		return known.(string)
	}
	return name
}

func (t *Tap) before() {
	if t.Before != nil {
		t.Before()
	}
}

func (t *Tap) watchCommit(request *kmsg.OffsetCommitRequest) func([]byte) {
	t.before()
	commits := map[check.Partition]*check.Commit{}
	for _, topic := range request.Topics {
		for _, p := range topic.Partitions {
			id := check.Partition{Topic: t.name(topic.Topic, topic.TopicID), ID: p.Partition}
			commits[id] = &check.Commit{
				Generation: t.generation(request.MemberID, request.Generation),
				Ref:        check.Ref{Partition: id, Offset: p.Offset},
				TopicID:    topic.TopicID, Epoch: p.LeaderEpoch,
			}
			t.history.Sent(commits[id])
		}
	}
	return func(body []byte) {
		response := parseResponse(request, body).(*kmsg.OffsetCommitResponse)
		t.before()
		for _, topic := range response.Topics {
			for _, p := range topic.Partitions {
				if id := (check.Partition{Topic: t.name(topic.Topic, topic.TopicID), ID: p.Partition}); p.ErrorCode == 0 {
					t.history.Stored(commits[id])
					if t.Cuts != nil {
						t.Cuts.stored(id)
					}
				}
			}
		}
	}
}

func (t *Tap) watchSync(request *kmsg.SyncGroupRequest, body []byte) {
	response := parseResponse(request, body).(*kmsg.SyncGroupResponse)
	if response.ErrorCode != 0 || len(response.MemberAssignment) == 0 {
		return
	}
	var (
		assignment kmsg.ConsumerMemberAssignment
		partitions []check.Partition
	)
	must(assignment.ReadFrom(response.MemberAssignment))
	for _, topic := range assignment.Topics {
		partitions = append(partitions, partitionsOf(topic.Topic, topic.Partitions)...)
	}
	if t.incremental.Load() {
		t.own(request.MemberID, partitions, false)
		return
	}
	t.before()
	g := check.Generation{Member: request.MemberID, ID: request.Generation}
	t.synced.Store(g.Member, g)
	t.renumbered.Delete(g)
	t.history.Assigned(t.consumer, g, partitions)
}

// watchHeartbeat notes a member that tries another number for the generation that it is in.
func (t *Tap) watchHeartbeat(request *kmsg.HeartbeatRequest) {
	tried := check.Generation{Member: request.MemberID, ID: request.Generation}
	if synced, ok := t.synced.Load(request.MemberID); ok && tried.ID > synced.(check.Generation).ID {
		t.renumbered.Store(tried, synced)
	}
}

func refusal(request *kmsg.OffsetCommitRequest, code int16) func(kmsg.Response) {
	return func(r kmsg.Response) {
		response := r.(*kmsg.OffsetCommitResponse)
		for _, topic := range request.Topics {
			refused := kmsg.OffsetCommitResponseTopic{Topic: topic.Topic, TopicID: topic.TopicID}
			for _, p := range topic.Partitions {
				refused.Partitions = append(refused.Partitions, kmsg.OffsetCommitResponseTopicPartition{Partition: p.Partition, ErrorCode: code})
			}
			response.Topics = append(response.Topics, refused)
		}
	}
}

// tooLarge returns the answer to a commit that has metadata above MaxMetadata, or nil. Its other
// partitions time out, where Kafka would store them.
func (t *Tap) tooLarge(key kmsg.Key, frame []byte) func(kmsg.Response) {
	if key != kmsg.OffsetCommit || t.MaxMetadata == 0 {
		return nil
	}
	request := parse(frame).(*kmsg.OffsetCommitRequest)
	var large [][2]int
	for i, topic := range request.Topics {
		for j, p := range topic.Partitions {
			if len(*p.Metadata) > t.MaxMetadata {
				large = append(large, [2]int{i, j})
			}
		}
	}
	if large == nil {
		return nil
	}
	return func(r kmsg.Response) {
		refusal(request, kerr.RequestTimedOut.Code)(r)
		for _, at := range large {
			r.(*kmsg.OffsetCommitResponse).Topics[at[0]].Partitions[at[1]].ErrorCode = kerr.OffsetMetadataTooLarge.Code
		}
	}
}

// forge answers a request in the broker's place.
func forge(frame []byte, fault Fault) []byte {
	request := parse(frame)
	response := request.ResponseKind()
	if fault.Answer == nil {
		fault.Answer = refusal(request.(*kmsg.OffsetCommitRequest), fault.Refuse)
	}
	fault.Answer(response)
	header := make([]byte, headerLen(request))
	copy(header[4:], frame[8:12])
	return sized(header, response)
}
