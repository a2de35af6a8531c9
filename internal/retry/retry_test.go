package retry

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

var (
	errSink   = errors.New("the sink has failed")
	ordinary  = Fault{Err: errSink}
	permanent = Fault{Err: errSink, Permanent: true}
)

func never(int) bool { return false }

// A model has the naive state of each message.
type model struct {
	policy   Policy
	messages []Message
	gone     []bool // settled or dropped
	failures []int
	last     []Fault
}

// requireTurn fails unless every earlier message of its lane is gone or among ahead.
func (m *model) requireTurn(t *rapid.T, index int, ahead []int) {
	require.False(t, m.gone[index])
	for earlier, message := range m.messages[:index] {
		sameLane := message == m.messages[index] && message.Lane != 0
		require.False(t, sameLane && !m.gone[earlier] && !slices.Contains(ahead, earlier), "%d overtakes %d", index, earlier)
	}
}

func (m *model) call(t *rapid.T, b *Batch, answer func(n int) Answer) {
	indexes := b.Next()
	b.Begin()
	require.True(t, slices.IsSorted(indexes) || m.policy.MaxBad > 0)
	for position, index := range indexes {
		m.requireTurn(t, index, indexes[:position])
	}
	a := answer(len(indexes))
	for position, index := range indexes {
		m.last[index] = a.Of(position)
		if m.last[index].refused() {
			m.failures[index]++
		}
	}
	written, _ := b.Apply(a, Call{Number: 1, Draining: never})
	for _, position := range written {
		require.NoError(t, a.Of(position).Err)
		m.requireTurn(t, indexes[position], m.failing(b))
		m.gone[indexes[position]] = true
	}
}

func (m *model) failing(b *Batch) (indexes []int) {
	for f := range b.Failures {
		indexes = append(indexes, f.Index)
	}
	return indexes
}

func (m *model) giveUp(t *rapid.T, b *Batch, allow, store int) {
	require.True(t, m.policy.CanGiveUp)
	if n := b.NeedsAllowance(); n > 0 {
		b.Allow(min(n, allow))
		require.Equal(t, allow < n, b.OverLimit())
	}
	var positions []int
	for position, index := range m.failing(b) {
		outOfRetries := m.policy.MaxRetry >= 0 && m.failures[index] > m.policy.MaxRetry
		require.True(t, m.last[index].Permanent || outOfRetries || m.policy.MaxBad > 0, "%d is owed a retry", index)
		if position < store {
			m.requireTurn(t, index, nil)
			m.gone[index] = true
			positions = append(positions, position)
		}
	}
	if b.GivingUp() {
		b.GaveUp(positions)
		require.Equal(t, b.GivingUp(), b.Refused())
	}
}

func TestEachMessageEndsOnceAndInTheOrderOfItsLane(t *testing.T) {
	faults := rapid.SampledFrom([]Fault{{}, {}, ordinary, permanent, {Err: errSink, Throttled: true}, {Err: errSink, NotAttempted: true}})
	rapid.Check(t, func(t *rapid.T) {
		m := &model{policy: Policy{
			MaxRetry: rapid.IntRange(-1, 2).Draw(t, "retries"), MaxBad: rapid.IntRange(0, 2).Draw(t, "bad"),
			CanGiveUp: rapid.Bool().Draw(t, "handler"), TooManyBad: func(err error) error { return err },
		}}
		for i, lane := range rapid.SliceOfN(rapid.Uint64Range(0, 2), 1, 12).Draw(t, "lanes") {
			m.messages = append(m.messages, Message{Partition: i / 5, Lane: lane})
		}
		m.gone, m.failures, m.last = make([]bool, len(m.messages)), make([]int, len(m.messages)), make([]Fault, len(m.messages))
		b := New(&m.policy, m.messages)
		step := func(t *rapid.T, answer func(n int) Answer) {
			switch {
			case b.GivingUp():
				m.giveUp(t, b, rapid.IntRange(0, 12).Draw(t, "allowed"), rapid.IntRange(0, 12).Draw(t, "stored"))
			case !b.Done():
				m.call(t, b, answer)
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"answer for all": func(t *rapid.T) {
				step(t, func(int) Answer { return Answer{Fault: faults.Draw(t, "fault")} })
			},
			"answer for each": func(t *rapid.T) {
				step(t, func(n int) Answer {
					return Answer{Fault: ordinary, Each: rapid.SliceOfN(faults, n, n).Draw(t, "faults")}
				})
			},
			"postpone": func(*rapid.T) {
				if !b.GivingUp() {
					b.Postpone(func(partition int) bool { return partition == 0 })
				}
			},
			"drop": func(t *rapid.T) {
				for _, index := range b.Drop(func(partition int) bool { return partition == 1 }) {
					require.False(t, m.gone[index])
					m.gone[index] = true
				}
			},
			"": func(t *rapid.T) { require.Equal(t, !slices.Contains(m.gone, false), b.Done()) },
		})
	})
}

func TestBisectionFindsEachBadMessageInFewCalls(t *testing.T) {
	bad := []int{3, 700}
	b := New(&Policy{MaxBad: 10, CanGiveUp: true}, make([]Message, 1024))
	var found []int
	calls := 0
	for ; !b.Done(); calls++ {
		var answer Answer
		if slices.ContainsFunc(b.Next(), func(index int) bool { return slices.Contains(bad, index) }) {
			answer.Fault = permanent
		}
		_, err := b.Apply(answer, Call{Draining: never})
		require.Equal(t, answer.Err, err)
		for f := range b.Failures {
			found = append(found, f.Index)
		}
		if b.GivingUp() {
			b.GaveUp([]int{0})
		}
	}
	assert.Equal(t, bad, found)
	assert.Equal(t, 39, calls)
}

// The caller frees a message that is dropped, so it must not be named afterwards.
func TestDroppedMessageIsNotUnhandled(t *testing.T) {
	b := New(&Policy{}, []Message{{}})
	_, _ = b.Apply(Answer{Fault: ordinary}, Call{Number: 1, Draining: never})
	_, unhandled := b.Unhandled(0)
	require.True(t, unhandled)

	b.Drop(func(int) bool { return true })
	_, unhandled = b.Unhandled(0)
	assert.False(t, unhandled)
}
