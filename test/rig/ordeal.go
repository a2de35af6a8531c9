//go:build unix

package rig

import (
	"context"
	"maps"
	"os"
	"os/exec"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
)

// AsCommand is set for a test binary that is to run its package's main.
const AsCommand = "RUN_AS_COMMAND"

// An Ordeal runs two consumer processes under live traffic, while it kills them and their sink.
type Ordeal struct {
	Topic, Group string
	Messages     int
	Value        func(i int) []byte // the key is i, in decimal
	Kills        int
	// Command returns a process that is the static member of that name.
	Command func(instance string) *exec.Cmd
	// Freeze, if it is set, is how long one process is stopped, half way. It should outlast the session.
	Freeze time.Duration
	// Sink is killed SinkKills times.
	Sink      *Server
	SinkKills int
}

// ordealStep is the least time between two kills.
const ordealStep = 1500 * time.Millisecond

// Run returns once the group has committed every message.
func (o Ordeal) Run(t *testing.T, c *Cluster) {
	var (
		due      atomic.Int64
		feeder   sync.WaitGroup
		commands [2]*exec.Cmd
	)
	ctx, cancel := context.WithCancel(t.Context())
	defer feeder.Wait()
	defer cancel()
	feeder.Go(func() { o.feed(ctx, t, c, &due) })
	kill := func(slot int) {
		if cmd := commands[slot]; cmd != nil {
			_ = cmd.Process.Kill()
			_ = cmd.Wait() // which reports the signal
			assert.False(t, cmd.ProcessState.Exited(), "a consumer has ended by itself: %v", cmd.ProcessState)
		}
	}
	restart := func(slot int) {
		kill(slot)
		cmd := o.Command("slot-" + strconv.Itoa(slot))
		cmd.Env = append(append(os.Environ(), cmd.Env...), AsCommand+"=1")
		cmd.Stderr = t.Output()
		require.NoError(t, cmd.Start())
		commands[slot] = cmd
	}
	defer kill(0)
	defer kill(1)
	restart(0)
	restart(1)
	for round := 1; round <= o.Kills; round++ {
		before := c.Committed(o.Group, o.Topic)
		due.Store(int64(o.Messages * round / (o.Kills + 1)))
		time.Sleep(ordealStep / 2)
		Until(t, "the commit moves", func() bool { return o.advanced(c, before) })
		if round*o.SinkKills/o.Kills > (round-1)*o.SinkKills/o.Kills {
			o.Sink.Kill()
			require.NoError(t, o.Sink.Start())
		}
		if frozen := commands[(round+1)%2].Process; o.Freeze > 0 && round == (o.Kills+1)/2 {
			require.NoError(t, frozen.Signal(syscall.SIGSTOP))
			time.Sleep(o.Freeze)
			require.NoError(t, frozen.Signal(syscall.SIGCONT))
		}
		restart(round % 2)
	}
	due.Store(int64(o.Messages))
	feeder.Wait()
	for ends := c.Ends(o.Topic); !maps.Equal(ends, c.Committed(o.Group, o.Topic)); {
		before := c.Committed(o.Group, o.Topic)
		Until(t, "the commit moves", func() bool { return o.advanced(c, before) || maps.Equal(ends, before) })
	}
}

func (o Ordeal) advanced(c *Cluster, before map[int32]int64) bool {
	for partition, offset := range c.Committed(o.Group, o.Topic) {
		if offset > before[partition] {
			return true
		}
	}
	return false
}

// feed writes the messages that are due, each round's within about one step.
func (o Ordeal) feed(ctx context.Context, t *testing.T, c *Cluster, due *atomic.Int64) {
	const tick = 20 * time.Millisecond
	partitions := len(c.Ends(o.Topic))
	burst := max(o.Messages/(o.Kills+1)/int(ordealStep/tick), 1)
	for i := 0; i < o.Messages && ctx.Err() == nil; time.Sleep(tick) {
		var records []*kgo.Record
		for ; len(records) < burst && i < int(due.Load()); i++ {
			records = append(records, &kgo.Record{Topic: o.Topic, Partition: int32(i % partitions), Key: []byte(strconv.Itoa(i)), Value: o.Value(i)})
		}
		if err := c.Client.ProduceSync(ctx, records...).FirstErr(); ctx.Err() == nil {
			assert.NoError(t, err)
		}
	}
}
