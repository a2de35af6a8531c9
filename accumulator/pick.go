package accumulator

// Picking moves the cursors of lanes. It is followed by take, or by unpick.

// pickBacklog picks from the lane of the oldest entry that could go, if that fills a batch.
func (a *Accumulator[T]) pickBacklog() bool {
	l := a.ready.top()
	return l.id != 0 && a.fills(l.amount) && a.scan(l)
}

// fills reports whether so much makes a full batch.
func (a *Accumulator[T]) fills(have amount) bool {
	return have.weight >= a.cfg.Count || a.cfg.Bytes > 0 && have.bytes >= a.cfg.Bytes
}

func (a *Accumulator[T]) size(item T) int {
	if a.cfg.Bytes <= 0 {
		return 0
	}
	return a.cfg.Size(item)
}

// pick chooses the entries of the next batch and reports whether it is full.
// If oldest is set, the batch includes the oldest entry whose lane is free.
func (a *Accumulator[T]) pick(oldest bool) (full bool) {
	if a.cfg.WholeLanes {
		if l := a.fullLane(); l != nil && (l == a.ready.top() || !oldest) {
			return a.scan(l)
		}
	}
	return a.scan(nil)
}

// scan picks the oldest entries whose lane is free, from one lane or, given nil, from all.
func (a *Accumulator[T]) scan(only *lane) (full bool) {
	return a.scanUpTo(only, a.cfg.Count, a.cfg.Bytes, true).Full
}

// scanUpTo is scan within other limits. With oversized, a first entry that is over bytes is picked.
func (a *Accumulator[T]) scanUpTo(only *lane, count, bytes int, oversized bool) (load Load) {
	for !load.Full && !a.ready.empty() {
		l := only
		if only == nil {
			l = a.ready.top()
		} else if l.cursor == none {
			break
		}
		e := &a.entries[l.cursor]
		if a.cfg.Bytes > 0 {
			total := load.Bytes + e.bytes
			load.Full = total >= bytes
			if total > bytes && (len(a.picked) > 0 || !oversized) {
				break
			}
			load.Bytes = total
		}
		load.Count = min(load.Count+e.weight, count)
		load.Full = load.Full || load.Count == count
		a.pickFrom(l)
	}
	return load
}

func (a *Accumulator[T]) pickFrom(l *lane) {
	a.picked = append(a.picked, l)
	if l.cursor == l.head {
		a.touched = append(a.touched, l)
	}
	a.seek(l, a.entries[l.cursor].next)
}

func (a *Accumulator[T]) unpick() {
	for _, l := range a.touched {
		a.file(l)
	}
	a.picked = a.picked[:0]
	a.touched = a.touched[:0]
}

// take removes the picked entries, up to a weight of room.
func (a *Accumulator[T]) take(room int) Batch[T] {
	b := Batch[T]{Items: make([]T, len(a.picked))}
	for i, l := range a.picked {
		e := &a.entries[l.head]
		if e.weight > room { // the last one, whose rest stays
			b.Items[i], e.item = a.cfg.Split(e.item, room)
			taken := amount{room, e.bytes - a.size(e.item)}
			e.subtract(taken)
			l.subtract(taken)
			a.all.subtract(taken)
			break
		}
		b.Items[i] = e.item
		room -= e.weight
		a.pop(l)
	}
	if a.cfg.Lane != nil {
		b.lanes = make([]uint64, len(a.touched))
		for i, l := range a.touched {
			b.lanes[i] = l.id
			l.busy = l.id != 0
		}
	}
	a.unpick()
	return b
}

// fullLane returns the free lane that is the first to hold a full batch, if any.
func (a *Accumulator[T]) fullLane() *lane {
	defer a.unpick()
	seen := map[*lane]amount{}
	for !a.ready.empty() {
		l := a.ready.top()
		sum := seen[l]
		sum.add(a.entries[l.cursor].amount)
		seen[l] = sum
		if l.id != 0 && a.fills(sum) {
			return l
		}
		a.pickFrom(l)
	}
	return nil
}
