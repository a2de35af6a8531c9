package group

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch/internal/record"
)

// Partition 2 of topic t, with a note on that topic.
const storedAssignment = "\x00\x00" + "\x00\x00\x00\x01\x00\x01t\x00\x00\x00\x01\x00\x00\x00\x02" +
	"\x00\x00\x00\x13kqb1\x00\x00\x00\x01\x00\x01t\x00\x00\x00\x03\x00\x00\x00\x01"

func TestTheNotesOfEarlierReleasesArePassedOver(t *testing.T) {
	want := assignment{partitions: []record.Partition{{Topic: "t", ID: 2}}}
	got, err := decodeAssignment([]byte(storedAssignment))
	require.NoError(t, err)
	assert.Equal(t, want, got)

	got, err = decodeAssignment([]byte(strings.Replace(storedAssignment, "\x13kqb1", "\x14kqb1", 1) + "\x01"))
	require.NoError(t, err)
	assert.True(t, got.withheld)
}

func FuzzAssignment(f *testing.F) {
	f.Add([]byte(storedAssignment))
	f.Add(subscription{topics: []string{"t"}, previous: []record.Partition{{Topic: "t"}}}.encode())
	f.Fuzz(func(t *testing.T, data []byte) {
		a, _ := decodeAssignment(data)
		s, _ := decodeSubscription(data)
		require.LessOrEqual(t, max(len(a.partitions), len(s.topics)), len(data))
	})
}
