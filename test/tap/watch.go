package tap

import (
	"encoding/binary"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/test/check"
)

// must stops the test: the consumer or the broker has sent what franz-go cannot read.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

// parse reads a request. The consumer uses no flexible version.
func parse(frame []byte) kmsg.Request {
	request := kmsg.RequestForKey(int16(binary.BigEndian.Uint16(frame[4:])))
	request.SetVersion(int16(binary.BigEndian.Uint16(frame[6:])))
	must(request.ReadFrom(frame[14+binary.BigEndian.Uint16(frame[12:]):]))
	return request
}

// watch records a request, and returns what records its response.
func (t *Tap) watch(key kmsg.Key, frame []byte) func(body []byte) {
	switch key {
	case kmsg.OffsetCommit:
		return t.watchCommit(parse(frame).(*kmsg.OffsetCommitRequest))
	case kmsg.SyncGroup:
		return func(body []byte) { t.watchSync(parse(frame).(*kmsg.SyncGroupRequest), body) }
	default:
		return func([]byte) {}
	}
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
			id := check.Partition{Topic: topic.Topic, ID: p.Partition}
			commits[id] = &check.Commit{
				Generation: check.Generation{Member: request.MemberID, ID: request.Generation},
				Ref:        check.Ref{Partition: id, Offset: p.Offset},
			}
			t.history.Sent(commits[id])
		}
	}
	return func(body []byte) {
		response := kmsg.OffsetCommitResponse{Version: request.Version}
		must(response.ReadFrom(body))
		t.before()
		for _, topic := range response.Topics {
			for _, p := range topic.Partitions {
				if p.ErrorCode == 0 {
					t.history.Stored(commits[check.Partition{Topic: topic.Topic, ID: p.Partition}])
				}
			}
		}
	}
}

func (t *Tap) watchSync(request *kmsg.SyncGroupRequest, body []byte) {
	response := kmsg.SyncGroupResponse{Version: request.Version}
	must(response.ReadFrom(body))
	if response.ErrorCode != 0 || len(response.MemberAssignment) == 0 {
		return
	}
	var (
		assignment kmsg.ConsumerMemberAssignment
		partitions []check.Partition
	)
	must(assignment.ReadFrom(response.MemberAssignment))
	for _, topic := range assignment.Topics {
		for _, id := range topic.Partitions {
			partitions = append(partitions, check.Partition{Topic: topic.Topic, ID: id})
		}
	}
	t.before()
	t.history.Assigned(t.consumer, check.Generation{Member: request.MemberID, ID: request.Generation}, partitions)
}

// forge answers a request in the broker's place.
func forge(frame []byte, fault Fault) []byte {
	request := parse(frame)
	response := request.ResponseKind()
	if fault.Answer != nil {
		fault.Answer(response)
	} else {
		refusal := response.(*kmsg.OffsetCommitResponse)
		for _, topic := range request.(*kmsg.OffsetCommitRequest).Topics {
			refused := kmsg.OffsetCommitResponseTopic{Topic: topic.Topic}
			for _, p := range topic.Partitions {
				refused.Partitions = append(refused.Partitions, kmsg.OffsetCommitResponseTopicPartition{Partition: p.Partition, ErrorCode: fault.Refuse})
			}
			refusal.Topics = append(refusal.Topics, refused)
		}
	}
	out := response.AppendTo(append(make([]byte, 4), frame[8:12]...))
	binary.BigEndian.PutUint32(out, uint32(len(out)-4))
	return out
}
