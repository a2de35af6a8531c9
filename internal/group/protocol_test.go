package group

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch/internal/record"
)

// Partition 2 of topic t, of 3 of which those from 1 on are new.
const storedAssignment = "\x00\x00" + "\x00\x00\x00\x01\x00\x01t\x00\x00\x00\x01\x00\x00\x00\x02" +
	"\x00\x00\x00\x13kqb1\x00\x00\x00\x01\x00\x01t\x00\x00\x00\x03\x00\x00\x00\x01"

func TestAssignmentNotesKeepTheirFormat(t *testing.T) {
	want := map[string]note{"t": {partitions: 3, firstNew: 1}}
	assert.Equal(t, storedAssignment, string(encodeAssignment([]record.Partition{{Topic: "t", ID: 2}}, want)))
	partitions, notes, err := decodeAssignment([]byte(storedAssignment))
	require.NoError(t, err)
	assert.Equal(t, []record.Partition{{Topic: "t", ID: 2}}, partitions)
	assert.Equal(t, want, notes)
}

func FuzzAssignment(f *testing.F) {
	f.Add([]byte(storedAssignment))
	f.Add(subscription{topics: []string{"t"}, previous: []record.Partition{{Topic: "t"}}}.encode())
	f.Fuzz(func(t *testing.T, data []byte) {
		partitions, notes, _ := decodeAssignment(data)
		s, _ := decodeSubscription(data)
		require.LessOrEqual(t, max(len(partitions), len(notes), len(s.topics)), len(data))
	})
}
