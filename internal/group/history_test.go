package group

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
)

func TestEachRecreationIsReportedOnce(t *testing.T) {
	withID := func(id byte) cluster.Metadata { return cluster.Metadata{"t": {ID: record.TopicID{id}}} }
	h := NewHistory(Origin{})
	assert.Empty(t, h.recreated(withID(1), "a"))
	assert.Empty(t, h.recreated(cluster.Metadata{}, "a"), "a pattern's topic has gone")
	assert.Equal(t, []string{"t"}, h.recreated(withID(2), "a"))
	assert.Empty(t, h.recreated(withID(1), "a"), "a broker is behind")
	assert.Empty(t, h.recreated(withID(2), "a"))
	assert.Empty(t, h.recreated(withID(0), "a"), "a broker knows no ids")
	assert.Empty(t, h.recreated(withID(3), "b"), "a copy of the cluster")
}
