package tap

import (
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/test/check"
)

// Under Cooperative and ServerSide, a member owns a partition from the answer that
// grants it until a request that no longer claims it, whatever the generations.

func (t *Tap) generation(member string, id int32) check.Generation {
	if t.incremental.Load() {
		id = check.Incremental
	}
	g := check.Generation{Member: member, ID: id}
	if synced, ok := t.renumbered.Load(g); ok {
		return synced.(check.Generation)
	}
	return g
}

// own records the partitions that are new to a member, and those that it is to let go or,
// with only, has let go.
func (t *Tap) own(member string, partitions []check.Partition, only bool) {
	t.before()
	t.mu.Lock()
	defer t.mu.Unlock()
	g, before := t.generation(member, 0), t.owned[member]
	without := func(these, those []check.Partition) []check.Partition {
		return slices.DeleteFunc(slices.Clone(these), func(p check.Partition) bool { return slices.Contains(those, p) })
	}
	added, dropped := without(partitions, before), without(before, partitions)
	t.owned[member] = slices.Concat(before, added)
	if len(added) > 0 {
		t.history.Assigned(t.consumer, g, added)
	}
	if !only {
		t.history.Revoked(g, dropped)
	} else if len(dropped) > 0 {
		t.owned[member] = partitions
		t.history.Released(g, dropped)
	}
}

func (t *Tap) watchJoin(request *kmsg.JoinGroupRequest) {
	if request.Protocols[0].Name != "cooperative-sticky" {
		return
	}
	t.incremental.Store(true)
	var (
		subscription kmsg.ConsumerMemberMetadata
		claims       []check.Partition
	)
	must(subscription.ReadFrom(request.Protocols[0].Metadata))
	for _, topic := range subscription.OwnedPartitions {
		claims = append(claims, partitionsOf(topic.Topic, topic.Partitions)...)
	}
	t.own(request.MemberID, claims, true)
}

func (t *Tap) watchBeat(request *kmsg.ConsumerGroupHeartbeatRequest) func([]byte) {
	t.incremental.Store(true)
	var claims []check.Partition
	for _, topic := range request.Topics {
		claims = append(claims, partitionsOf(t.name("", topic.TopicID), topic.Partitions)...)
	}
	t.own(request.MemberID, claims, true)
	return func(frame []byte) {
		assignment := parseResponse(request, frame).(*kmsg.ConsumerGroupHeartbeatResponse).Assignment
		if assignment == nil {
			return
		}
		var granted []check.Partition
		for _, topic := range assignment.Topics {
			for _, name := range t.candidates(topic.TopicID) {
				granted = append(granted, partitionsOf(name, topic.Partitions)...)
			}
		}
		t.own(request.MemberID, granted, false)
	}
}

// candidates returns the name of a topic or, if the consumer has yet to learn its id,
// those of all its topics. Its next claim corrects that.
func (t *Tap) candidates(id [16]byte) (names []string) {
	if name := t.name("", id); name != "" {
		return []string{name}
	}
	t.topics.Range(func(name, _ any) bool {
		names = append(names, name.(string))
		return true
	})
	return names
}

func partitionsOf(topic string, ids []int32) (partitions []check.Partition) {
	for _, id := range ids {
		partitions = append(partitions, check.Partition{Topic: topic, ID: id})
	}
	return partitions
}

// late reports whether a commit has been kept until its member has let a partition go.
// Kafka refuses it then; under KIP-848, kfake would not.
func (t *Tap) late(key kmsg.Key, frame []byte) bool {
	if key != kmsg.OffsetCommit || !t.RefuseLate || !t.incremental.Load() {
		return false
	}
	request := parse(frame).(*kmsg.OffsetCommitRequest)
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, topic := range request.Topics {
		for _, p := range topic.Partitions {
			if !slices.Contains(t.owned[request.MemberID], check.Partition{Topic: t.name(topic.Topic, topic.TopicID), ID: p.Partition}) {
				return true
			}
		}
	}
	return false
}
