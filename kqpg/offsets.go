package kqpg

import (
	"cmp"
	"encoding/binary"
	"slices"
	"sort"
	"strconv"

	"github.com/jackc/pgx/v5/pgtype"
)

// A span is the offsets from from up to, but not including, to.
type span struct{ from, to int64 }

// An offsets is ascending spans, no two touching. It is never changed once made.
type offsets []span

// merged returns the offsets of spans, in their place.
func merged(spans []span) offsets {
	slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.from, b.from) })
	set := offsets(spans[:0])
	for _, s := range spans {
		set = set.extend(s)
	}
	return set
}

// extend adds s, which begins no lower than any span of set.
func (set offsets) extend(s span) offsets {
	if n := len(set); n > 0 && s.from <= set[n-1].to {
		set[n-1].to = max(set[n-1].to, s.to)
		return set
	}
	return append(set, s)
}

func (set offsets) union(other offsets) offsets {
	out := make(offsets, 0, len(set)+len(other))
	for len(set)+len(other) > 0 {
		if len(set) == 0 || len(other) > 0 && other[0].from < set[0].from {
			set, other = other, set
		}
		out = out.extend(set[0])
		set = set[1:]
	}
	return out
}

func (set offsets) minus(other offsets) offsets {
	var out offsets
	for _, s := range set {
		for len(other) > 0 && other[0].from < s.to {
			if other[0].from > s.from {
				out = append(out, span{s.from, other[0].from})
			}
			s.from = max(s.from, other[0].to)
			if s.from >= s.to {
				break
			}
			other = other[1:]
		}
		if s.from < s.to {
			out = append(out, s)
		}
	}
	return out
}

func (set offsets) contains(offset int64) bool {
	i := sort.Search(len(set), func(i int) bool { return set[i].to > offset })
	return i < len(set) && set[i].from <= offset
}

// literal returns set as an int8multirange.
func (set offsets) literal() string {
	text := []byte{'{'}
	for i, s := range set {
		if i > 0 {
			text = append(text, ',')
		}
		text = strconv.AppendInt(append(text, '['), s.from, 10)
		text = strconv.AppendInt(append(text, ','), s.to, 10)
		text = append(text, ')')
	}
	return string(append(text, '}'))
}

// binary returns set in the binary format of an int8multirange, which costs the server far less to read.
func (set offsets) binary() []byte {
	const (
		lowerInclusive = 2
		boundLen       = 8
		rangeLen       = 1 + 2*(4+boundLen)
	)
	data := binary.BigEndian.AppendUint32(make([]byte, 0, 4+len(set)*(4+rangeLen)), uint32(len(set)))
	for _, s := range set {
		data = append(binary.BigEndian.AppendUint32(data, rangeLen), lowerInclusive)
		data = binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint32(data, boundLen), uint64(s.from))
		data = binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint32(data, boundLen), uint64(s.to))
	}
	return data
}

type multirange = pgtype.Multirange[pgtype.Range[int64]]

// offsetsOf relies on PostgreSQL giving the ranges in order, each as [Lower, Upper).
func offsetsOf(ranges multirange) offsets {
	set := make(offsets, len(ranges))
	for i, r := range ranges {
		set[i] = span{r.Lower, r.Upper}
	}
	return set
}
