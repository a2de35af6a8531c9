package accumulator

func (a *Accumulator[T]) free(lane uint64) bool {
	if lane == 0 {
		return true
	}
	_, busy := a.busy[lane]
	return !busy
}

// pickBacklog picks from the lane of the oldest entry that could go, and reports
// whether that fills a batch.
func (a *Accumulator[T]) pickBacklog() bool {
	for _, e := range a.waiting() {
		if a.free(e.lane) {
			return e.lane != 0 && a.scan(e.lane)
		}
	}
	return false
}

// pick chooses the entries of the next batch and reports whether it is full.
// If oldest is set, the batch includes the oldest entry whose lane is free.
func (a *Accumulator[T]) pick(oldest bool) (full bool) {
	if a.cfg.WholeLanes {
		if lane, first := a.fullLane(); lane != 0 && (first || !oldest) {
			return a.scan(lane)
		}
	}
	return a.scan(0)
}

// scan picks the oldest entries whose lane is free, from one free lane or, given 0,
// from all. It passes over whole lanes only, which keeps each lane in order.
func (a *Accumulator[T]) scan(only uint64) (full bool) {
	return a.scanUpTo(only, a.cfg.Count, a.cfg.Bytes, true).Full
}

// scanUpTo is scan within other limits. With oversized, a first entry that is over bytes is picked.
func (a *Accumulator[T]) scanUpTo(only uint64, count, bytes int, oversized bool) (load Load) {
	picked, waiting := a.picked[:0], a.waiting()
	for i := 0; i < len(waiting) && !load.Full; i++ {
		e := &waiting[i]
		if e.lane != only && (only != 0 || !a.free(e.lane)) {
			continue
		}
		if a.cfg.Bytes > 0 {
			total := load.Bytes + a.cfg.Size(e.item)
			if load.Full = total >= bytes; total > bytes && (len(picked) > 0 || !oversized) {
				break
			}
			load.Bytes = total
		}
		picked, load.Count = append(picked, i), min(load.Count+e.weight, count)
		load.Full = load.Full || load.Count == count
	}
	a.picked = picked
	return load
}

// fullLane returns the free lane that is the first to hold a full batch, or 0,
// and whether it also holds the oldest entry that could go.
func (a *Accumulator[T]) fullLane() (lane uint64, first bool) {
	type load struct{ count, bytes int }
	var (
		loads   = map[uint64]load{}
		oldest  uint64
		waiting = a.waiting()
	)
	for len(waiting) > 0 {
		lane = waiting[0].lane
		n := 1
		for n < len(waiting) && waiting[n].lane == lane {
			n++
		}
		run := waiting[:n]
		waiting = waiting[n:]
		if !a.free(lane) {
			continue
		}
		if len(loads) == 0 {
			oldest = lane
		}
		l := loads[lane]
		for _, e := range run {
			if l.count += e.weight; a.cfg.Bytes > 0 {
				l.bytes += a.cfg.Size(e.item)
			}
		}
		loads[lane] = l
		if lane != 0 && (l.count >= a.cfg.Count || a.cfg.Bytes > 0 && l.bytes >= a.cfg.Bytes) {
			return lane, lane == oldest
		}
	}
	return 0, false
}
