// Package spans holds sets of offsets as ranges.
package spans

import (
	"cmp"
	"slices"
	"sort"
)

// A Span is the offsets from From up to, but not including, To.
type Span struct{ From, To int64 }

// A Set is ascending spans, none empty and no two touching.
type Set []Span

// Of returns the set of the offsets in list, in any order. It reuses the memory of list.
func Of(list []Span) Set {
	slices.SortFunc(list, func(a, b Span) int { return cmp.Compare(a.From, b.From) })
	set := Set(list[:0])
	for _, span := range list {
		switch last := len(set) - 1; {
		case span.From >= span.To:
		case last >= 0 && span.From <= set[last].To:
			set[last].To = max(set[last].To, span.To)
		default:
			set = append(set, span)
		}
	}
	return set
}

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

// AddAll puts the offsets of other into the set. It moves the set's spans once, where Add would for each.
func (s *Set) AddAll(other Set) {
	if len(other) <= 1 {
		for _, span := range other {
			s.Add(span)
		}
		return
	}
	i, j := s.near(other)
	*s = slices.Replace(*s, i, j, Of(slices.Concat((*s)[i:j], other))...)
}

// RemoveAll takes the offsets of other out of the set.
func (s *Set) RemoveAll(other Set) {
	if len(other) == 0 {
		return
	}
	i, j := s.near(other)
	var kept Set
	for _, span := range (*s)[i:j] {
		for len(other) > 0 && other[0].From < span.To {
			if other[0].From > span.From {
				kept = append(kept, Span{span.From, other[0].From})
			}
			span.From = max(span.From, other[0].To)
			if other[0].To > span.To { // it reaches into the next span too
				break
			}
			other = other[1:]
		}
		if span.From < span.To {
			kept = append(kept, span)
		}
	}
	*s = slices.Replace(*s, i, j, kept...)
}

// near returns the part of s that lies within the bounds of other, or touches them.
func (s Set) near(other Set) (i, j int) {
	end := other[len(other)-1].To
	return s.after(other[0].From - 1), sort.Search(len(s), func(i int) bool { return s[i].From > end })
}

// Overlaps reports whether the set has any offset of span.
func (s Set) Overlaps(span Span) bool {
	i := s.after(span.From)
	return i < len(s) && s[i].From < span.To
}

// after returns the index of the first span that holds offset or a higher one.
func (s Set) after(offset int64) int {
	return sort.Search(len(s), func(i int) bool { return s[i].To > offset })
}

// Contains reports whether offset is in the set.
func (s Set) Contains(offset int64) bool { return s.Overlaps(Span{offset, offset + 1}) }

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

// Len returns the number of offsets.
func (s Set) Len() (n int64) {
	for _, span := range s {
		n += span.To - span.From
	}
	return n
}
