package quarantine

import (
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/kqbatch/kqbatch/internal/resume"
)

// A search is the naive consumer of one log: it has one batch at a time, and commits after each call.
type search struct {
	cfg         Config
	size, chunk int64
	deadly      map[int64]bool

	stored         resume.CrashMarker
	offset         int64
	found          []int64
	crashes, calls int
}

// live runs one process, and reports whether it has reached the end of the log.
func (s *search) live() bool {
	p := Open(s.cfg, s.stored, Progress{Watermark: s.offset}, s.size)
	for s.offset < s.size {
		var offsets []int64
		for offset := s.offset; offset < min(s.offset+s.chunk, s.size); offset++ {
			offsets = append(offsets, offset)
		}
		sizes := []int{len(offsets)}
		if p.Isolated() {
			sizes = p.Pieces(offsets)
		}
		for _, size := range sizes {
			if !s.call(p, offsets[:size]) {
				return false
			}
			offsets = offsets[size:]
			s.offset += int64(size)
		}
	}
	p.Forgive(Progress{Watermark: s.offset})
	p.Drained()
	s.stored = p.Marker()
	return true
}

func (s *search) call(p *Partition, offsets []int64) (survived bool) {
	if _, poison := p.Poison(offsets[0]); poison && len(offsets) == 1 {
		s.found = append(s.found, offsets[0])
		return true
	}
	if p.Isolated() {
		p.Blame(offsets[0], offsets[len(offsets)-1], true)
	}
	s.stored = p.Marker()
	s.calls++
	p.Clear()
	return !slices.ContainsFunc(offsets, func(offset int64) bool { return s.deadly[offset] })
}

func (s *search) run(t require.TestingT) {
	for !s.live() {
		s.crashes++
		require.Less(t, s.crashes, 100)
	}
}

func TestExactlyTheDeadlyMessagesAreFound(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := &search{cfg: Config{CrashLimit: rapid.IntRange(1, 3).Draw(t, "limit"), Window: 1}, size: 2000, deadly: map[int64]bool{}}
		s.chunk = rapid.Int64Range(1, s.size).Draw(t, "chunk")
		for _, offset := range rapid.SliceOfN(rapid.Int64Range(0, s.size-1), 0, 3).Draw(t, "deadly") {
			s.deadly[offset] = true
		}
		s.run(t)
		require.Equal(t, slices.Sorted(maps.Keys(s.deadly)), s.found)
		require.LessOrEqual(t, s.crashes, s.cfg.CrashLimit+(3+int(min(s.chunk/(maxSingles+1), 1)))*len(s.deadly))
		require.Zero(t, s.stored, "a drain at the end of the log leaves no marker")
	})
}

func TestALargeBatchIsSearchedInFewCalls(t *testing.T) {
	s := &search{cfg: Config{CrashLimit: 1, Window: 1}, size: 10_000, chunk: 10_000, deadly: map[int64]bool{9099: true}}
	s.run(t)
	require.Equal(t, []int64{9099}, s.found)
	require.Equal(t, 5, s.crashes)
	require.Less(t, s.calls, 200)
}
