package group

import (
	"bytes"
	"cmp"
	"fmt"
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

// A subscription's user data is the tag, the nudge, and then what earlier releases
// neither write nor read: holding as one byte, generation, and previous as an assignment.
type subscription struct {
	topics []string
	ours   bool
	nudge  int32
	// holding says that a cooperative member is still at work on partitions.
	holding    bool
	generation int32
	previous   []record.Partition // assigned in generation
}

// asVersion0 hides the later fields, which a kafka-go Reader declares and leaves out.
func asVersion0(data []byte) []byte { return append([]byte{0, 0}, data[min(2, len(data)):]...) }

func (s subscription) encode() []byte {
	user := kbin.AppendInt32(kbin.AppendBool(kbin.AppendInt32([]byte(userDataTag), s.nudge), s.holding), s.generation)
	return (&kmsg.ConsumerMemberMetadata{Topics: s.topics, UserData: append(user, encodeAssignment(s.previous, nil)...)}).AppendTo(nil)
}

func decodeSubscription(data []byte) (s subscription, err error) {
	var meta kmsg.ConsumerMemberMetadata
	err = meta.ReadFrom(asVersion0(data))
	user, ours := bytes.CutPrefix(meta.UserData, []byte(userDataTag))
	if s.topics, s.ours = meta.Topics, ours; ours {
		r := kbin.Reader{Src: user} // which gives zeros past the end
		s.nudge, s.holding, s.generation = r.Int32(), r.Bool(), r.Int32()
		s.previous, _, _ = decodeAssignment(r.Src)
	}
	return s, err
}

// encodeAssignment takes partitions in order.
func encodeAssignment(partitions []record.Partition, notes map[string]note) []byte {
	a := kmsg.ConsumerMemberAssignment{UserData: []byte{}}
	for _, p := range partitions {
		if n := len(a.Topics); n == 0 || a.Topics[n-1].Topic != p.Topic {
			a.Topics = append(a.Topics, kmsg.ConsumerMemberAssignmentTopic{Topic: p.Topic})
		}
		t := &a.Topics[len(a.Topics)-1]
		t.Partitions = append(t.Partitions, p.ID)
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
