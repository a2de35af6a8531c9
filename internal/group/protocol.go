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

// A subscription's user data is the tag, the rejoinToken, and then what earlier releases
// neither write nor read: hasPartitions as one byte, generation, and previous as an assignment.
type subscription struct {
	topics      []string
	ours        bool
	rejoinToken int32
	// hasPartitions says that a cooperative member is still at work on partitions.
	hasPartitions bool
	generation    int32
	previous      []record.Partition // assigned in generation
}

// asVersion0 hides the later fields, which a kafka-go Reader declares and leaves out.
func asVersion0(data []byte) []byte { return append([]byte{0, 0}, data[min(2, len(data)):]...) }

func (s subscription) encode() []byte {
	user := kbin.AppendInt32(kbin.AppendBool(kbin.AppendInt32([]byte(userDataTag), s.rejoinToken), s.hasPartitions), s.generation)
	return (&kmsg.ConsumerMemberMetadata{Topics: s.topics, UserData: append(user, assignment{partitions: s.previous}.encode()...)}).AppendTo(nil)
}

func decodeSubscription(data []byte) (s subscription, err error) {
	var meta kmsg.ConsumerMemberMetadata
	err = meta.ReadFrom(asVersion0(data))
	user, ours := bytes.CutPrefix(meta.UserData, []byte(userDataTag))
	s.topics = meta.Topics
	s.ours = ours
	if ours {
		r := kbin.Reader{Src: user} // which gives zeros past the end
		s.rejoinToken = r.Int32()
		s.hasPartitions = r.Bool()
		s.generation = r.Int32()
		previous, _ := decodeAssignment(r.Src)
		s.previous = previous.partitions
	}
	return s, err
}

// An assignment has no user data, which would keep the broker from converting the group to
// KIP-848. The exception is one that is withheld: the tag, a count of notes, the notes, and one byte.
// We write no notes, and pass over those of earlier releases.
type assignment struct {
	partitions []record.Partition // in order
	withheld   bool               // nobody has been given anything
}

func (a assignment) encode() []byte {
	out := kmsg.ConsumerMemberAssignment{UserData: []byte{}}
	for _, p := range a.partitions {
		if n := len(out.Topics); n == 0 || out.Topics[n-1].Topic != p.Topic {
			out.Topics = append(out.Topics, kmsg.ConsumerMemberAssignmentTopic{Topic: p.Topic})
		}
		t := &out.Topics[len(out.Topics)-1]
		t.Partitions = append(t.Partitions, p.ID)
	}
	if a.withheld {
		out.UserData = append(kbin.AppendArrayLen([]byte(userDataTag), 0), 1)
	}
	return out.AppendTo(nil)
}

func decodeAssignment(data []byte) (a assignment, err error) {
	if len(data) == 0 {
		return a, nil
	}
	var in kmsg.ConsumerMemberAssignment
	err = in.ReadFrom(asVersion0(data))
	for _, t := range in.Topics {
		for _, id := range t.Partitions {
			a.partitions = append(a.partitions, record.Partition{Topic: t.Topic, ID: id})
		}
	}
	if user, ours := bytes.CutPrefix(in.UserData, []byte(userDataTag)); ours {
		r := kbin.Reader{Src: user}
		for range r.ArrayLen() {
			r.Span(int(r.Int16()) + 8) // a topic and two numbers
		}
		err = cmp.Or(err, r.Complete())
		a.withheld = len(r.Src) > 0
	}
	if err != nil {
		return assignment{}, fmt.Errorf("cannot read the leader's assignment: %w", err)
	}
	slices.SortFunc(a.partitions, record.Partition.Compare)
	a.partitions = slices.Compact(a.partitions)
	return a, nil
}
