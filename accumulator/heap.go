package accumulator

// A laneHeap is a min-heap of lanes, by the sequence number of the item at each one's cursor.
// It is not container/heap because a consumer under ByKey spends most of its time here, and that
// would follow a pointer for each comparison.
type laneHeap []slot

type slot struct {
	seq  uint64
	lane *lane
}

// set adds l, or moves it.
func (h *laneHeap) set(l *lane, seq uint64) {
	if l.at == none {
		l.at = len(*h)
		*h = append(*h, slot{})
	}
	h.place(l.at, slot{seq, l})
}

func (h *laneHeap) remove(l *lane) {
	if l.at == none {
		return
	}
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	if last.lane != l {
		h.place(l.at, last)
	}
	l.at = none
}

// place puts s where it belongs, beginning at the free slot i.
func (h laneHeap) place(i int, s slot) {
	for i > 0 && s.seq < h[(i-1)/2].seq {
		h.put(i, h[(i-1)/2])
		i = (i - 1) / 2
	}
	for child := 2*i + 1; child < len(h); child = 2*i + 1 {
		if child+1 < len(h) && h[child+1].seq < h[child].seq {
			child++
		}
		if s.seq <= h[child].seq {
			break
		}
		h.put(i, h[child])
		i = child
	}
	h.put(i, s)
}

func (h laneHeap) put(i int, s slot) {
	h[i] = s
	s.lane.at = i
}
