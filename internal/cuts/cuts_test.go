package cuts

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
)

var (
	id  = record.Partition{Topic: "t"}
	now = time.Unix(1.8e9, 0)
)

func TestEveryOwnerHasTheCutsThatTheCommitHasNotPassed(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			limit     = rapid.SampledFrom([]int{128, 256, 4096}).Draw(t, "limit")
			p         = Open(id, record.TopicID{1}, 1)
			all       []resume.Cut // the naive model: every cut that was ever made
			committed int64
		)
		t.Repeat(map[string]func(*rapid.T){
			"cut": func(t *rapid.T) {
				for range 8 {
					end := committed
					if len(all) > 0 {
						end = max(end, all[len(all)-1].To)
					}
					if p.HasRoom(limit) {
						at := now.Add(time.Duration(rapid.Int32().Draw(t, "ms")) * time.Millisecond)
						all = append(all, p.Add(at, committed, end+rapid.Int64Range(1, 1<<40).Draw(t, "length"), rapid.Int32Range(-1, 2).Draw(t, "epoch")).Cut)
					}
				}
			},
			"finish": func(t *rapid.T) {
				if i := rapid.IntRange(0, 20).Draw(t, "cut"); i < len(all) && all[i].To > committed {
					all[i].Finished = true
					p.EndingAt(all[i].To).Finished = true
				}
			},
			"commit": func(*rapid.T) {
				if i := slices.IndexFunc(all, func(c resume.Cut) bool { return c.To > committed }); i >= 0 {
					committed = all[i].To
				}
			},
			"hand over": func(t *rapid.T) {
				stored, _ := resume.DecodeCuts(id.Topic, id.ID, p.Encode(committed))
				p = Open(id, record.TopicID{1}, rapid.Uint64().Draw(t, "run"))
				require.Zero(t, p.Inherit(stored, committed, -1))
			},
			"": func(t *rapid.T) {
				metadata := p.Encode(committed)
				require.LessOrEqual(t, len(metadata), limit)
				stored, _ := resume.DecodeCuts(id.Topic, id.ID, metadata)
				open := slices.DeleteFunc(slices.Clone(all), func(c resume.Cut) bool { return c.To <= committed })
				require.True(t, slices.Equal(open, stored.List), "%v are stored, and not %v", stored.List, open)
			},
		})
	})
}

func TestOnlyTheCutsOfThisLogAreInherited(t *testing.T) {
	stored := resume.Cuts{TopicID: record.TopicID{1}, Base: 10, List: []resume.Cut{{From: 10, To: 20}, {From: 20, To: 30}}}
	for name, tc := range map[string]struct {
		topic             byte
		committed, logEnd int64
		kept, void        int
	}{
		"as they were":     {1, 10, 30, 2, 0},
		"a reset forwards": {1, 25, 30, 1, 0},
		"a reset back":     {1, 5, 30, 0, 2},
		"a truncation":     {1, 10, 29, 1, 1},
		"a new topic":      {2, 10, 30, 0, 2},
	} {
		p := Open(id, record.TopicID{tc.topic}, 0)
		assert.Equal(t, tc.void, p.Inherit(stored, tc.committed, tc.logEnd), name)
		assert.Len(t, p.Open(), tc.kept, name)
	}
}
