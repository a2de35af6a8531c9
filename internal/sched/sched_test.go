package sched

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/kqbatch/kqbatch/internal/alarm"
	"github.com/kqbatch/kqbatch/internal/record"
)

var start = time.Unix(1e9, 0)

func sharePool(s *Scheduler, a, b *Partition) bool {
	return s.cfg.Scope == Mixed || s.cfg.Scope == PerTopic && a.id.Topic == b.id.Topic
}

// naiveReason looks at every partition, where the scheduler has its queues.
func naiveReason(s *Scheduler, all []*Partition, p *Partition, c *Conditions) Reason {
	inPool := func(p *Partition) bool {
		return p.status.Count > 0 && s.eligible(p, c) && !p.status.Full && !p.status.Degraded && !p.status.growing()
	}
	pooled := 0
	for _, other := range all {
		if inPool(p) && inPool(other) && sharePool(s, p, other) {
			pooled += other.status.Count
		}
	}
	status := p.status
	switch {
	case status.Count == 0 || !s.mayBegin(p, c):
		return 0
	case !s.hasSlot(p, c) && status.Jammed && c.FreeSlots >= 0:
		return Jammed
	case !s.hasSlot(p, c):
		return 0
	case status.Full:
		return Full
	case status.Draining, status.Complete, pooled >= s.cfg.ChunkSize, !s.awaitsAdmission(p) && !c.Now.Before(status.FlushAt):
		return FlushDue
	case status.Inbox || status.Degraded:
		if s.squeezed(p, c) {
			return BufferFull
		}
	case c.HealthyFull:
		return BufferFull
	}
	return 0
}

func naiveNext(s *Scheduler, all []*Partition, c *Conditions) (*Partition, Reason) {
	for _, lastResort := range []bool{false, true} {
		for _, p := range slices.SortedFunc(slices.Values(all), byClaim) {
			if why := naiveReason(s, all, p, c); why != 0 && (why == BufferFull) == lastResort {
				return p, why
			}
		}
	}
	return nil, 0
}

func drawStatus(t *rapid.T, chunkSize int) Status {
	bits := rapid.Uint64().Draw(t, "flags") * 0x9e3779b97f4a7c15
	seldom := func() bool {
		bits <<= 3
		return bits>>61 == 7
	}
	count := rapid.IntRange(0, chunkSize).Draw(t, "count")
	return Status{
		Count: count, Full: count == chunkSize, Waiting: count + rapid.IntRange(0, 3).Draw(t, "in busy lanes"),
		FlushAt: start.Add(time.Duration(rapid.IntRange(0, 30).Draw(t, "due")) * time.Second),
		Inbox:   seldom(), Lagging: seldom(), Complete: seldom(), Draining: seldom(), Stopped: seldom(),
		Degraded: seldom(), Jammed: seldom(), Slots: rapid.IntRange(0, 4).Draw(t, "slots"),
	}
}

func TestTheQueuesChooseAsALookAtEveryPartitionWould(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := New(Config{Processors: 4, Window: 8, ChunkSize: 5, Scope: Scope(rapid.IntRange(0, 2).Draw(t, "scope"))}, &alarm.Alarm{})
		var all []*Partition
		for i := range 6 {
			all = append(all, s.Open(record.Partition{Topic: string(rune('a' + i%2)), ID: int32(i)}))
		}
		now := start
		one := func(t *rapid.T) *Partition { return rapid.SampledFrom(all).Draw(t, "partition") }
		t.Repeat(map[string]func(*rapid.T){
			"change": func(t *rapid.T) {
				for range 3 {
					s.Update(one(t), drawStatus(t, s.cfg.ChunkSize))
				}
			},
			"start a call": func(t *rapid.T) {
				p := one(t)
				s.Count(p, +1, true, false)
				s.Served(p, s.NextStep())
			},
			"end a call": func(t *rapid.T) {
				if p := one(t); p.running > 0 {
					s.Count(p, -1, true, false)
					p.Succeeded()
				}
			},
			"open again": func(*rapid.T) {
				s.Close(all[0])
				all[0] = s.Open(all[0].id)
			},
			"wait": func(*rapid.T) { now = now.Add(time.Second) },
			"": func(t *rapid.T) {
				c := &Conditions{
					Now: now, Width: 4, FreeSlots: rapid.IntRange(-1, 8).Draw(t, "free"), DrainOpen: rapid.Bool().Draw(t, "drain"),
					HealthyFull: rapid.Bool().Draw(t, "healthy full"), StuckFull: rapid.Bool().Draw(t, "stuck full"),
				}
				want, wantWhy := naiveNext(s, all, c)
				got, why := s.Next(c)
				require.True(t, want == got, "it chose %+v, and not %+v", got, want)
				require.Equal(t, wantWhy, why)
				if got == nil {
					return
				}
				for p := range s.TopUps(got, why, c) {
					require.True(t, p != got && sharePool(s, p, got) && !p.status.Full && !p.status.Degraded && !p.status.Stopped)
				}
			},
		})
	})
}

func TestOnlyAsManyBatchesSpendAsMayRun(t *testing.T) {
	var (
		o       Outage
		batches [3]Spender
	)
	spending := func() (spends []bool) {
		for i := range batches {
			spends = append(spends, o.Spend(&batches[i], 2))
		}
		return spends
	}
	assert.Equal(t, []bool{true, true, false}, spending())
	o.Withdraw(&batches[0])
	assert.True(t, o.Spend(&batches[2], 2))
	assert.Equal(t, []bool{false, true, true}, spending())
	o.SinkIsUp()
	assert.Equal(t, []bool{true, true, false}, spending())
}
