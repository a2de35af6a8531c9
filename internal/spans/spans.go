// Package spans holds sets of offsets as ranges.
package spans

import (
	"slices"
	"sort"
)

// A Span is the offsets from From up to, but not including, To.
type Span struct{ From, To int64 }

// A Set is ascending spans, none empty and no two touching.
type Set []Span

// Add puts the offsets of span into the set.
func (s *Set) Add(span Span) {
	if span.From >= span.To {
		return
	}
	set := *s
	i := set.after(span.From - 1)
	j := i
	for ; j < len(set) && set[j].From <= span.To; j++ {
		span = Span{min(span.From, set[j].From), max(span.To, set[j].To)}
	}
	*s = slices.Replace(set, i, j, span)
}

// Remove takes the offsets of span out of the set.
func (s *Set) Remove(span Span) {
	set := *s
	i := set.after(span.From)
	j := i
	for j < len(set) && set[j].From < span.To {
		j++
	}
	if i == j || span.From >= span.To {
		return
	}
	rest := make([]Span, 0, 2)
	if set[i].From < span.From {
		rest = append(rest, Span{set[i].From, span.From})
	}
	if set[j-1].To > span.To {
		rest = append(rest, Span{span.To, set[j-1].To})
	}
	*s = slices.Replace(set, i, j, rest...)
}

// after returns the index of the first span that holds offset or a higher one.
func (s Set) after(offset int64) int {
	return sort.Search(len(s), func(i int) bool { return s[i].To > offset })
}

// Contains reports whether offset is in the set.
func (s Set) Contains(offset int64) bool {
	i := s.after(offset)
	return i < len(s) && s[i].From <= offset
}

// Next returns the lowest offset at or above from that is not in the set.
func (s Set) Next(from int64) int64 {
	if i := s.after(from); i < len(s) && s[i].From <= from {
		return s[i].To
	}
	return from
}

// Clip removes the offsets outside span, in place.
func (s *Set) Clip(span Span) {
	set := slices.Delete(*s, 0, s.after(span.From))
	set = set[:sort.Search(len(set), func(i int) bool { return set[i].From >= span.To || span.From >= span.To })]
	if n := len(set); n > 0 {
		set[0].From = max(set[0].From, span.From)
		set[n-1].To = min(set[n-1].To, span.To)
	}
	*s = set
}
