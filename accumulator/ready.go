package accumulator

// readyLanes has the lanes that are free and not empty, by the sequence number of the item at each
// one's cursor. Most become ready with the newest item, and so come in order. Those wait in a line,
// at a constant cost, and only the others in the heap.
type readyLanes struct {
	heap laneHeap

	line   []slot // a lane that has left it leaves a slot with no lane
	head   int    // the first slot that has one
	passed int    // slots that have been cut off before line
}

func (r *readyLanes) empty() bool { return len(r.heap) == 0 && len(r.line) == 0 }

func (r *readyLanes) top() *lane {
	if len(r.line) == 0 || len(r.heap) > 0 && r.heap[0].seq < r.line[r.head].seq {
		return r.heap[0].lane
	}
	return r.line[r.head].lane
}

// set adds l, or moves it.
func (r *readyLanes) set(l *lane, seq uint64) {
	if l.inLine {
		r.remove(l)
	}
	inOrder := len(r.line) == 0 || r.line[len(r.line)-1].seq < seq
	if l.at != none || !inOrder {
		r.heap.set(l, seq)
		return
	}
	l.inLine = true
	l.at = r.passed + len(r.line)
	r.line = append(r.line, slot{seq, l})
}

func (r *readyLanes) remove(l *lane) {
	if !l.inLine {
		r.heap.remove(l)
		return
	}
	r.line[l.at-r.passed].lane = nil
	l.inLine = false
	l.at = none
	for r.head < len(r.line) && r.line[r.head].lane == nil {
		r.head++
	}
	if 2*r.head >= len(r.line) {
		r.line = r.line[:copy(r.line, r.line[r.head:])]
		r.passed += r.head
		r.head = 0
	}
}
