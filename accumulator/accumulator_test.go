package accumulator

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

var start = time.Unix(1000, 0)

func cut[T any](a *Accumulator[T], now time.Time) []T {
	b, _ := a.Cut(now)
	return b.Items
}

func TestCutsByCountThenByTimeFromTheFirstItem(t *testing.T) {
	a := New(Config[int]{Count: 3, Wait: time.Second})
	a.Add(start, 1, 2)
	assert.Empty(t, cut(a, start))
	a.Add(start.Add(400*time.Millisecond), 3, 4)
	a.Add(start.Add(900*time.Millisecond), 5)
	assert.Equal(t, []int{1, 2, 3}, cut(a, start.Add(900*time.Millisecond)))

	deadline, ok := a.Deadline()
	require.True(t, ok)
	assert.Equal(t, start.Add(1400*time.Millisecond), deadline)
	assert.Empty(t, cut(a, deadline.Add(-1)))
	assert.Equal(t, []int{4, 5}, cut(a, deadline))
}

func TestAnOversizedItemGoesAlone(t *testing.T) {
	a := New(Config[int]{Count: 10, Wait: time.Hour, Bytes: 10, Size: func(n int) int { return n }})
	a.Add(start, 4, 4, 50, 5, 5, 1)
	for _, want := range [][]int{{4, 4}, {50}, {5, 5}, nil} {
		assert.Equal(t, want, cut(a, start))
	}
}

func TestWholeLanesAreNotMixedUntilAnOlderItemIsDue(t *testing.T) {
	a := New(Config[int]{Count: 2, Wait: time.Second, WholeLanes: true, Lane: func(n int) uint64 { return uint64(n / 10) }})
	a.Add(start, 10, 20, 30, 21, 31)
	assert.Equal(t, []int{20, 21}, cut(a, start))
	assert.Equal(t, []int{10, 30}, cut(a, start.Add(time.Second)))
}

func TestALaneWithABacklogGetsABatchToItself(t *testing.T) {
	a := New(Config[int]{Count: 2, Lane: func(n int) uint64 { return uint64(n / 10) }})
	a.Add(start, 10, 20, 11, 30, 12)
	assert.Equal(t, []int{10, 11}, cut(a, start))
	assert.Equal(t, []int{20, 30}, cut(a, start))
}

func TestAWeightedItemIsSplitAtTheCountAndKeepsItsAge(t *testing.T) {
	a := New(Config[string]{
		Count: 4, Wait: time.Second, Weight: func(s string) int { return len(s) },
		Split: func(s string, n int) (string, string) { return s[:n], s[n:] },
	})
	a.Add(start, "ab", "cdefghi")
	assert.Equal(t, []string{"ab", "cd"}, cut(a, start))
	assert.Equal(t, []string{"efgh"}, cut(a, start))
	assert.Empty(t, cut(a, start.Add(time.Second-1)))
	assert.Equal(t, []string{"i"}, cut(a, start.Add(time.Second)))
}

// An item stands for n with consecutive ids, each of the given size.
type item struct {
	id, n, size int
	lane        uint64
}

func (i item) split(n int) (head, rest item) {
	return item{i.id, n, i.size, i.lane}, item{i.id + n, i.n - n, i.size, i.lane}
}

func singles(items ...item) (out []item) {
	for _, i := range items {
		for k := range i.n {
			out = append(out, item{i.id + k, 1, i.size, i.lane})
		}
	}
	return out
}

func TestBatchesKeepLimitsAndLanes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		cfg := Config[item]{
			Count: rapid.IntRange(1, 6).Draw(t, "count"), Wait: time.Second,
			Bytes: rapid.IntRange(0, 20).Draw(t, "bytes"), Size: func(i item) int { return i.n * i.size },
			Lane: func(i item) uint64 { return i.lane }, WholeLanes: rapid.Bool().Draw(t, "whole"),
		}
		heaviest := rapid.SampledFrom([]int{1, 9}).Draw(t, "heaviest")
		if heaviest > 1 {
			cfg.Weight, cfg.Split = func(i item) int { return i.n }, item.split
		}
		var (
			a       = New(cfg)
			waiting []item
			out     []Batch[item]
			ids     int
		)
		free := func(i item) bool {
			return i.lane == 0 || !slices.ContainsFunc(out, func(b Batch[item]) bool {
				return slices.ContainsFunc(b.Items, func(o item) bool { return o.lane == i.lane })
			})
		}
		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				for _, lane := range rapid.SliceOfN(rapid.Uint64Range(0, 4), 1, 8).Draw(t, "lanes") {
					i := item{ids, rapid.IntRange(1, heaviest).Draw(t, "n"), rapid.IntRange(0, 12).Draw(t, "size"), lane}
					ids, waiting = ids+i.n, append(waiting, singles(i)...)
					a.Add(start, i)
				}
			},
			"delete": func(t *rapid.T) {
				lane := rapid.Uint64Range(0, 4).Draw(t, "lane")
				del := func(i item) bool { return i.lane == lane }
				a.DeleteFunc(del)
				waiting = slices.DeleteFunc(waiting, del)
			},
			"release": func(*rapid.T) {
				if len(out) > 0 {
					a.Release(out[0])
					out = out[1:]
				}
			},
			"flush": func(t *rapid.T) {
				take := a.Flush
				oldest, peeked := slices.IndexFunc(waiting, free), a.scanUpTo(nil, cfg.Count, cfg.Bytes, true)
				a.unpick()
				require.Equal(t, peeked.Full, a.Peek().Full)
				require.True(t, peeked.Full || peeked == a.Peek())
				switch rapid.IntRange(0, 2).Draw(t, "how") {
				case 0:
					take = func() (Batch[item], bool) { return a.Cut(start.Add(time.Second)) }
				case 1:
					room := rapid.IntRange(1, cfg.Count).Draw(t, "room")
					take = func() (Batch[item], bool) {
						b, load := a.Take(room, cfg.Bytes)
						require.Len(t, singles(b.Items...), load.Count)
						require.LessOrEqual(t, load.Bytes, cfg.Bytes)
						if peeked.Bytes > cfg.Bytes { // the oldest is oversized, and tops nothing up
							require.Zero(t, load.Count)
							return a.Flush()
						}
						require.Equal(t, min(room, peeked.Count), load.Count)
						return b, load.Count > 0
					}
				}
				b, ok := take()
				require.Equal(t, oldest >= 0, ok)
				if !ok {
					return
				}
				taken, bytes := singles(b.Items...), 0
				require.Equal(t, waiting[oldest], taken[0], "the oldest eligible item goes first")
				require.LessOrEqual(t, len(taken), cfg.Count)
				for _, got := range taken {
					require.True(t, free(got), "a lane is in two batches")
					next := slices.IndexFunc(waiting, func(i item) bool { return i.lane == got.lane })
					require.Equal(t, waiting[next], got, "a lane is out of order")
					waiting = slices.Delete(waiting, next, next+1)
					bytes += got.size
				}
				require.True(t, cfg.Bytes == 0 || bytes <= cfg.Bytes || len(b.Items) == 1)
				out = append(out, b)
			},
			"": func(t *rapid.T) { require.Equal(t, len(waiting), a.Len()) },
		})
	})
}

func TestABatchAllocatesOnlyItsItems(t *testing.T) {
	a, items := New(Config[int]{Count: 200}), make([]int, 200)
	assert.Equal(t, 1.0, testing.AllocsPerRun(100, func() {
		a.Add(start, items...)
		a.Cut(start)
	}))
}

func BenchmarkAccumulator(b *testing.B) {
	items := make([]int, 200)
	for i := range items {
		items[i] = i + 1
	}
	for name, lane := range map[string]func(int) uint64{"plain": nil, "lanes": func(n int) uint64 { return uint64(n) }} {
		b.Run(name, func(b *testing.B) {
			a := New(Config[int]{Count: len(items), Lane: lane})
			b.ReportAllocs()
			for range b.N {
				a.Add(start, items...)
				batch, _ := a.Cut(start)
				a.Release(batch)
			}
		})
	}
}
