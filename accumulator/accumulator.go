// Package accumulator cuts a stream of items into batches by count, bytes and
// time, and can keep the items of one lane out of two batches at once.
//
// The package is plain data: the caller passes the time in, and owns the timers
// and goroutines.
package accumulator

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

// Config says when a batch is complete and which items may be in it.
type Config[T any] struct {
	// Count is the most items in a batch. It must be positive.
	Count int
	// Wait is the longest that a partial batch waits, from its first item.
	Wait time.Duration

	// Bytes, if positive, is the most that the sizes of a batch's items add up
	// to. An item that is larger than that goes alone. It needs Size.
	Bytes int
	Size  func(T) int

	// Lane, if set, is called once for each item added. While a batch is out, no
	// other batch gets an item of the same lane, so a lane's items run in the
	// order in which they were added. Lane 0 is no lane: its items never wait.
	Lane func(T) uint64
	// WholeLanes fills a batch from a single lane when one has enough. Set it
	// when lanes are few, or one mixed batch keeps all of them busy.
	WholeLanes bool

	// Weight, if set, says how many items one stands for, at least 1, so that a
	// stream can be moved in slices. Count and Len then count by weight. It needs
	// Split, which divides an item after the first n to keep a batch within
	// Count. Both parts stay in the item's lane. Bytes never splits an item.
	Weight func(T) int
	Split  func(item T, n int) (head, rest T)
}

// A Batch is a set of items in the order in which they were added.
type Batch[T any] struct {
	Items []T
	lanes []uint64
}

// An Accumulator holds items until they are cut into a batch. It is not safe
// for concurrent use.
type Accumulator[T any] struct {
	cfg   Config[T]
	epoch time.Time
	seq   uint64 // of the last item
	all   amount // of the items that wait
	free  amount // of those whose lane is free

	entries    []entry[T]
	spare      int // the first entry that is not in use
	laneless   lane
	lanes      map[uint64]*lane // the others that are busy or not empty
	spareLanes []*lane
	ready      readyLanes

	picked, touched []*lane // the lane of each picked entry, and each of those lanes once
}

// New returns an empty accumulator. It panics if cfg breaks a rule of Config.
func New[T any](cfg Config[T]) *Accumulator[T] {
	lacksSize := cfg.Bytes > 0 && cfg.Size == nil
	lacksSplit := cfg.Weight != nil && cfg.Split == nil
	if cfg.Count <= 0 || lacksSize || lacksSplit {
		panic("accumulator: Count must be positive, Bytes needs Size, and Weight needs Split")
	}
	return &Accumulator[T]{cfg: cfg, spare: none, laneless: lane{head: none, at: none}, lanes: map[uint64]*lane{}}
}

// Len returns the number of items that are waiting.
func (a *Accumulator[T]) Len() int { return a.all.weight }

// Add appends items that arrived at now.
func (a *Accumulator[T]) Add(now time.Time, items ...T) {
	if a.Len() == 0 {
		a.epoch = now
	}
	added := now.Sub(a.epoch)
	for _, item := range items {
		a.seq++
		e := entry[T]{item: item, added: added, seq: a.seq, amount: amount{1, a.size(item)}}
		id := uint64(0)
		if a.cfg.Lane != nil {
			id = a.cfg.Lane(item)
		}
		if a.cfg.Weight != nil {
			e.weight = a.cfg.Weight(item)
		}
		a.push(a.lane(id), e)
	}
}

// DeleteFunc discards the waiting items for which del returns true. It calls
// del once for each item, oldest first.
func (a *Accumulator[T]) DeleteFunc(del func(T) bool) {
	type waiting struct {
		entry[T]
		lane uint64
	}
	var all []waiting
	for _, l := range append(slices.Collect(maps.Values(a.lanes)), &a.laneless) {
		for l.head != none {
			all = append(all, waiting{a.entries[l.head], l.id})
			a.pop(l)
		}
		a.file(l)
	}
	slices.SortFunc(all, func(x, y waiting) int { return cmp.Compare(x.seq, y.seq) })
	for _, w := range all {
		if !del(w.item) {
			a.push(a.lane(w.lane), w.entry)
		}
	}
}

// Replace swaps each waiting item, in no order, for one of the same weight, size and lane.
func (a *Accumulator[T]) Replace(with func(T) T) {
	for i := range a.entries {
		if e := &a.entries[i]; e.weight > 0 {
			e.item = with(e.item)
		}
	}
}

// Oldest returns the item that has waited longest, whether or not its lane is free. It looks at every lane.
func (a *Accumulator[T]) Oldest() (item T, ok bool) {
	oldest := a.laneless.head
	for _, l := range a.lanes {
		if l.head != none && (oldest == none || a.entries[l.head].seq < a.entries[oldest].seq) {
			oldest = l.head
		}
	}
	if oldest == none {
		return item, false
	}
	return a.entries[oldest].item, true
}

// Deadline returns the time at which Cut will give a partial batch. It reports
// false if no item is waiting whose lane is free.
func (a *Accumulator[T]) Deadline() (time.Time, bool) {
	if a.ready.empty() {
		return time.Time{}, false
	}
	return a.epoch.Add(a.entries[a.ready.top().head].added).Add(a.cfg.Wait), true
}

// Cut removes and returns the next batch, if it is full or has waited enough. If
// the lane of the oldest item can fill the batch alone, it does: such a lane is
// the one that holds the rest up.
func (a *Accumulator[T]) Cut(now time.Time) (Batch[T], bool) {
	deadline, ok := a.Deadline()
	if !ok {
		return Batch[T]{}, false
	}
	due := !now.Before(deadline)
	if full := a.pickBacklog() || a.pick(due); !full && !due {
		a.unpick()
		return Batch[T]{}, false
	}
	return a.take(a.cfg.Count), true
}

// Flush removes and returns the oldest items whose lane is free, however few. It
// reports false if there are none.
func (a *Accumulator[T]) Flush() (Batch[T], bool) {
	a.pick(true)
	if len(a.picked) == 0 {
		return Batch[T]{}, false
	}
	return a.take(a.cfg.Count), true
}

// A Load measures some items.
type Load struct {
	Count int
	Bytes int  // 0 unless Config.Bytes is set
	Full  bool // they make a batch that can take no more
}

// Peek measures all the items whose lane is free. It takes constant time.
func (a *Accumulator[T]) Peek() Load {
	return Load{Count: a.free.weight, Bytes: a.free.bytes, Full: a.fills(a.free)}
}

// Total is Peek for all the waiting items, whether or not their lane is free.
func (a *Accumulator[T]) Total() Load {
	return Load{Count: a.all.weight, Bytes: a.all.bytes, Full: a.fills(a.all)}
}

// Take removes and returns as many of the oldest items whose lane is free as fit
// in count and, if Config.Bytes is set, in bytes. That may be none. It is for
// topping up a batch from another accumulator.
func (a *Accumulator[T]) Take(count, bytes int) (Batch[T], Load) {
	if count <= 0 {
		return Batch[T]{}, Load{}
	}
	load := a.scanUpTo(nil, count, bytes, false)
	if load.Count == 0 {
		return Batch[T]{}, load
	}
	return a.take(count), load
}

// Free frees one lane of a batch that is out. Free its other lanes likewise, and
// do not Release it.
func (a *Accumulator[T]) Free(lane uint64) {
	if l := a.lanes[lane]; l != nil {
		l.busy = false
		a.file(l)
	}
}

// Release frees the lanes of a batch that is done. Call it once for each batch
// if Config.Lane is set.
func (a *Accumulator[T]) Release(b Batch[T]) {
	for _, lane := range b.lanes {
		a.Free(lane)
	}
}
