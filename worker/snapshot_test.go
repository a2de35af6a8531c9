package worker

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch/internal/flow"
	"github.com/kqbatch/kqbatch/internal/source"
)

type absentMember struct{ source.Member }

func (absentMember) Status() source.Status { return source.Status{} }

func TestASnapshotDoesNotWaitForTheLoop(t *testing.T) {
	w := New(0, Config{Limiter: flow.New(flow.Config{})}, absentMember{})
	w.setState(consuming)
	assert.Equal(t, consuming, w.Snapshot().State)

	w.mu.Lock()
	busy := time.AfterFunc(5*time.Second, w.mu.Unlock)
	assert.Equal(t, consuming, w.Snapshot().State)
	require.True(t, busy.Stop(), "it has waited for the lock")
	w.mu.Unlock()
}
