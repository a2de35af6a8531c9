package group

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/record"
)

// This file is Kafka's consumer protocol: the bytes that members pass to each
// other through the coordinator. We write version 0, the only one that every
// client reads, and read the version 0 fields of any version.

// userDataTag begins the user data of our subscriptions and assignments.
const userDataTag = "kqb1"

// A note is what the leader knew of a topic when it assigned it.
type note struct {
	partitions int32 // how many it assigned
	firstNew   int32 // partitions from this one on have no history to skip
}

type subscription struct {
	topics []string
	ours   bool
}

// asVersion0 hides the later fields, which a kafka-go Reader declares and leaves out.
func asVersion0(data []byte) []byte { return append([]byte{0, 0}, data[min(2, len(data)):]...) }

func encodeSubscription(topics []string, nudge int32) []byte {
	return (&kmsg.ConsumerMemberMetadata{Topics: topics, UserData: kbin.AppendInt32([]byte(userDataTag), nudge)}).AppendTo(nil)
}

func decodeSubscription(data []byte) (subscription, error) {
	var s kmsg.ConsumerMemberMetadata
	err := s.ReadFrom(asVersion0(data))
	return subscription{s.Topics, bytes.HasPrefix(s.UserData, []byte(userDataTag))}, err
}

func encodeAssignment(partitions map[string][]int, notes map[string]note) []byte {
	a := kmsg.ConsumerMemberAssignment{UserData: []byte{}}
	for _, topic := range slices.Sorted(maps.Keys(partitions)) {
		t := kmsg.ConsumerMemberAssignmentTopic{Topic: topic}
		for _, id := range partitions[topic] {
			t.Partitions = append(t.Partitions, int32(id))
		}
		a.Topics = append(a.Topics, t)
	}
	if len(notes) > 0 {
		a.UserData = kbin.AppendArrayLen([]byte(userDataTag), len(notes))
	}
	for topic, n := range notes {
		a.UserData = kbin.AppendInt32(kbin.AppendInt32(kbin.AppendString(a.UserData, topic), n.partitions), n.firstNew)
	}
	return a.AppendTo(nil)
}

// decodeAssignment returns no notes if another client led the group.
func decodeAssignment(data []byte) (partitions []record.Partition, notes map[string]note, err error) {
	if len(data) == 0 {
		return nil, nil, nil
	}
	var a kmsg.ConsumerMemberAssignment
	err = a.ReadFrom(asVersion0(data))
	for _, t := range a.Topics {
		for _, id := range t.Partitions {
			partitions = append(partitions, record.Partition{Topic: t.Topic, ID: id})
		}
	}
	if user, ours := bytes.CutPrefix(a.UserData, []byte(userDataTag)); ours {
		r := kbin.Reader{Src: user}
		notes = map[string]note{}
		for n := r.ArrayLen(); n > 0; n-- {
			topic := r.String()
			notes[topic] = note{partitions: r.Int32(), firstNew: r.Int32()}
		}
		err = cmp.Or(err, r.Complete())
	}
	if err != nil {
		return nil, nil, fmt.Errorf("cannot read the leader's assignment: %w", err)
	}
	slices.SortFunc(partitions, record.Partition.Compare)
	return slices.Compact(partitions), notes, nil
}
