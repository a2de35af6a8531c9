package test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/tap"
)

// A delivery is one call under Repeatable.
type delivery struct {
	kqbatch.BatchInfo
	offsets []int64
}

type deliveries struct{ list[delivery] }

// around lists each call, and then makes it.
func (d *deliveries) around(f process) process {
	return func(ctx context.Context, msgs batch) error {
		info, _ := kqbatch.BatchOf(ctx)
		d.add(delivery{info, offsets(msgs)})
		return f(ctx, msgs)
	}
}

// of returns the first call that had an offset.
func (d *deliveries) of(offset int64) (found delivery) {
	all := d.all()
	if i := slices.IndexFunc(all, func(call delivery) bool { return slices.Contains(call.offsets, offset) }); i >= 0 {
		found = all[i]
	}
	return found
}

func (w *world) storedMetadata() string {
	commits, _ := w.Admin.FetchOffsets(w.t.Context(), w.cfg.Group)
	commit, _ := commits.Lookup(w.cfg.Topic, 0)
	return commit.Metadata
}

// leaveOpenCuts has a consumer end with offsets 0 to 9 unfinished, and 10 to 19 finished.
func (w *world) leaveOpenCuts() *deliveries {
	w.cfg.Repeatable = true
	w.produce(0, 10)
	w.produce(0, 10)
	hold, _ := holding(0)
	calls := &deliveries{}
	m := w.start(calls.around(hold))
	w.settled(10)
	require.Error(w.t, m.stopWithin(2*time.Second))
	return calls
}

func TestANewOwnerRepeatsTheOpenRangeWholeAndSkipsTheFinishedOne(t *testing.T) {
	w := newWorld(t, 1)
	first := w.leaveOpenCuts().of(0)
	assert.False(t, first.Repeat)
	assert.Equal(t, 1, w.logs.count("left with open ranges"))

	w.cfg.ChunkSize, w.cfg.BufferBytes = 3, 500
	w.produce(0, 6)
	calls := &deliveries{}
	m := w.start(calls.around(succeed))
	w.caughtUp()
	first.Repeat = true
	assert.Equal(t, first, calls.of(0))
	assert.Zero(t, calls.of(10))
	assert.Equal(t, []int64{20, 21, 22}, calls.of(20).offsets)
	m.stop()
	assert.Empty(t, w.storedMetadata(), "a clean stop leaves no cut")
	assert.Equal(t, 1, w.logs.count("left with open ranges"))
}

func TestNoBatchIsCalledBeforeItsRangeIsStored(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Repeatable = true
	m := w.start(succeed)
	m.owns(1)
	answer := make(chan struct{})
	m.On(kmsg.OffsetCommit, tap.Fault{Hold: answer})
	w.produce(0, 30)
	w.holds("nothing is called", 500*time.Millisecond, func() bool { return w.history.Count() == 0 })
	close(answer)
	w.caughtUp()
}

func TestACommitWithNoAnswerRetiresTheMemberID(t *testing.T) {
	t.Parallel()
	for name, instance := range map[string]string{"dynamic": "", "static": "only"} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 1)
			w.cfg.Repeatable, w.cfg.InstanceID = true, instance
			m := w.start(succeed)
			m.owns(1)
			memberID := func() string {
				if w.cfg.Rebalance == kqbatch.ServerSide {
					groups, err := w.Admin.DescribeConsumerGroups(t.Context(), w.cfg.Group)
					require.NoError(t, err)
					require.Len(t, groups[w.cfg.Group].Members, 1)
					return groups[w.cfg.Group].Members[0].MemberID
				}
				groups, err := w.Admin.DescribeGroups(t.Context(), w.cfg.Group)
				require.NoError(t, err)
				require.Len(t, groups[w.cfg.Group].Members, 1)
				return groups[w.cfg.Group].Members[0].MemberID
			}
			before := memberID()
			land := make(chan struct{})
			var struck atomic.Bool
			m.Inject(func(key kmsg.Key) tap.Fault {
				if key == kmsg.OffsetCommit && !struck.Swap(true) {
					return tap.Fault{Hold: land}
				}
				return tap.Fault{}
			})
			w.produce(0, 30)
			w.caughtUp()
			assert.NotEqual(t, before, memberID())
			close(land)
			w.holds("the late commit is refused", 500*time.Millisecond, func() bool { return w.committed() == 30 })
			assert.Zero(t, w.report().LateCommits)
		})
	}
}

func TestCutsThatCannotBeHonouredHoldThePartitionUntilASeek(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		repeatable bool
		change     func(string) string
		want       string
	}{
		"the option is off": {false, strings.Clone, "open batches of a Repeatable consumer"},
		"damage":            {true, func(s string) string { return s[:len(s)-3] + ";" }, "cannot be read"},
		"a later version":   {true, func(s string) string { return strings.Replace(s, ":3:", ":9:", 1) }, "cannot be read"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 1)
			w.leaveOpenCuts()
			stored := tc.change(w.storedMetadata())
			w.seed(0, stored)
			w.cfg.Repeatable = tc.repeatable
			calls := &deliveries{}
			m := w.start(calls.around(succeed))
			w.until("it is held", func() bool { return len(m.Stats().Held) == 1 })
			assert.Equal(t, "metadata", m.Stats().Held[0].Reason)
			require.ErrorContains(t, m.Healthy(), tc.want)
			w.logged(tc.want)
			w.holds("the cuts are kept", 1200*time.Millisecond, func() bool { return calls.len() == 0 && w.storedMetadata() == stored })

			require.NoError(t, w.seek(m, 0))
			w.caughtUp()
			assert.NoError(t, m.Healthy())
		})
	}
}

func TestOnlyASeekBackwardsGivesNewIDs(t *testing.T) {
	w := newWorld(t, 1)
	first := w.leaveOpenCuts().of(0)
	var mended atomic.Bool
	calls := &deliveries{}
	m := w.start(calls.around(func(_ context.Context, msgs batch) error {
		if msgs[0].Offset == 0 && !mended.Load() {
			return errSink
		}
		return nil
	}))
	w.until("the range fails", func() bool { return calls.len() > 0 })
	require.NoError(t, w.seek(m, 4))
	w.caughtUp()
	all := calls.all()
	assert.Equal(t, first.ID, all[len(all)-1].ID)
	assert.Equal(t, []int64{4, 5, 6, 7, 8, 9}, all[len(all)-1].offsets)

	mended.Store(true)
	require.NoError(t, w.seek(m, 0))
	w.until("both are written again", func() bool { return calls.len() == len(all)+2 })
	w.caughtUp()
	for _, call := range calls.all()[len(all):] {
		assert.NotEqual(t, first.ID, call.ID)
		assert.False(t, call.Repeat)
	}
}

func TestALogThatRegrewInsideARangeDoesNotComeUnderItsID(t *testing.T) {
	t.Parallel()
	for _, regrows := range []int{15, 3} {
		t.Run(fmt.Sprint(regrows), func(t *testing.T) {
			t.Parallel()
			w := worldOn(t, rig.NewFake(t), 1)
			w.cuts = &tap.Cuts{}
			before := w.leaveOpenCuts()
			w.truncate(10)
			w.produce(0, regrows)
			calls := &deliveries{}
			w.start(calls.around(succeed))
			w.commitReaches(int64(10 + regrows))
			assert.Equal(t, before.of(0).ID, calls.of(0).ID)
			assert.NotContains(t, []string{"", before.of(10).ID}, calls.of(10).ID)
			w.logged("will be delivered under new ids")
		})
	}
}

func TestCommitIntervalDoesNotLeaveAnOrderedPartitionOneBatchInEach(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Repeatable, w.cfg.Ordering, w.cfg.CommitInterval = true, kqbatch.ByPartition, time.Hour
	w.produce(0, 50)
	w.start(succeed)
	w.settled(50)
}

func TestCuttingStopsWhenTheMetadataIsFull(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Repeatable, w.cfg.ChunkSize, w.cfg.CommitWindow = true, 1, 5000
	w.produce(0, 2000)
	hold, release := holding(0)
	w.start(hold)
	w.until("the metadata is nearly full", func() bool { return len(w.storedMetadata()) > 3900 })
	w.holds("the rest waits", 500*time.Millisecond, func() bool { return w.history.Count() < 1100 })
	release()
	w.caughtUp()
	assert.Zero(t, w.logs.count("refuses the commit metadata"))
}

func TestLargeBatchesOfManyPartitionsAreFullInASmallBuffer(t *testing.T) {
	const partitions, chunk = 24, 200
	w := newWorld(t, partitions)
	w.cfg.BatchBy, w.cfg.ChunkSize, w.cfg.BufferBytes, w.cfg.Processors = kqbatch.PerPartition, chunk, 1<<20, 2
	var sizes list[int]
	m := w.start(func(_ context.Context, msgs batch) error {
		sizes.add(len(msgs))
		return nil
	}, kqbatch.WithFlushInterval(time.Hour))
	m.owns(partitions)
	for range 2 * chunk / 20 {
		for partition := range partitions {
			records := w.records(partition, 20)
			for _, r := range records {
				r.Value = noise(1000)
			}
			w.send(records...)
		}
	}
	w.caughtUp()
	assert.Equal(t, slices.Repeat([]int{chunk}, 2*partitions), sizes.all())
}
