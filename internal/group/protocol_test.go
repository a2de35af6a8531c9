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
	want := assignment{partitions: []record.Partition{{Topic: "t", ID: 2}}, notes: map[string]note{"t": {partitions: 3, firstNew: 1}}}
	assert.Equal(t, storedAssignment, string(want.encode()))
	got, err := decodeAssignment([]byte(storedAssignment))
	require.NoError(t, err)
	assert.Equal(t, want, got)
}

func FuzzAssignment(f *testing.F) {
	f.Add([]byte(storedAssignment))
	f.Add(subscription{topics: []string{"t"}, previous: []record.Partition{{Topic: "t"}}}.encode())
	f.Fuzz(func(t *testing.T, data []byte) {
		a, _ := decodeAssignment(data)
		s, _ := decodeSubscription(data)
		require.LessOrEqual(t, max(len(a.partitions), len(a.notes), len(s.topics)), len(data))
	})
}
