// Package accumulator cuts a stream of items into batches by count, bytes and
// time, and can keep the items of one lane out of two batches at once.
//
// The package is plain data: the caller passes the time in, and owns the timers
// and goroutines.
package accumulator

import (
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

type entry[T any] struct {
	item   T
	added  time.Duration // since the accumulator's epoch
	lane   uint64
	weight int
}

// An Accumulator holds items until they are cut into a batch. It is not safe
// for concurrent use.
type Accumulator[T any] struct {
	cfg     Config[T]
	epoch   time.Time
	entries []entry[T] // entries[head:] are waiting, oldest first
	head    int
	weight  int                 // of those waiting
	busy    map[uint64]struct{} // lanes of the batches that are out
	picked  []int               // scratch: ascending indexes into waiting()
}

// New returns an empty accumulator. It panics if cfg breaks a rule of Config.
func New[T any](cfg Config[T]) *Accumulator[T] {
	if cfg.Count <= 0 || cfg.Bytes > 0 && cfg.Size == nil || cfg.Weight != nil && cfg.Split == nil {
		panic("accumulator: Count must be positive, Bytes needs Size, and Weight needs Split")
	}
	return &Accumulator[T]{cfg: cfg, busy: map[uint64]struct{}{}}
}

func (a *Accumulator[T]) waiting() []entry[T] { return a.entries[a.head:] }

// Len returns the number of items that are waiting.
func (a *Accumulator[T]) Len() int { return a.weight }

// Add appends items that arrived at now.
func (a *Accumulator[T]) Add(now time.Time, items ...T) {
	if a.Len() == 0 {
		a.epoch = now
	}
	if a.head >= 4*len(a.waiting()) { // reuse the space, at a quarter of a move an item
		n := copy(a.entries, a.waiting())
		clear(a.entries[a.head:])
		a.entries, a.head = a.entries[:n], 0
	}
	added := now.Sub(a.epoch)
	for _, item := range items {
		e := entry[T]{item: item, added: added, weight: 1}
		if a.cfg.Lane != nil {
			e.lane = a.cfg.Lane(item)
		}
		if a.cfg.Weight != nil {
			e.weight = a.cfg.Weight(item)
		}
		a.entries, a.weight = append(a.entries, e), a.weight+e.weight
	}
}

// DeleteFunc discards the waiting items for which del returns true. It calls
// del once for each item, oldest first.
func (a *Accumulator[T]) DeleteFunc(del func(T) bool) {
	kept := slices.DeleteFunc(a.waiting(), func(e entry[T]) bool {
		if !del(e.item) {
			return false
		}
		a.weight -= e.weight
		return true
	})
	a.entries = a.entries[:a.head+len(kept)]
}

// Deadline returns the time at which Cut will give a partial batch. It reports
// false if no item is waiting whose lane is free.
func (a *Accumulator[T]) Deadline() (time.Time, bool) {
	for _, e := range a.waiting() {
		if a.free(e.lane) {
			return a.epoch.Add(e.added).Add(a.cfg.Wait), true
		}
	}
	return time.Time{}, false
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
		return Batch[T]{}, false
	}
	return a.take(a.cfg.Count), true
}

// Flush removes and returns the oldest items whose lane is free, however few. It
// reports false if there are none.
func (a *Accumulator[T]) Flush() (Batch[T], bool) {
	if a.pick(true); len(a.picked) == 0 {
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

// Peek measures the oldest items whose lane is free, up to a batch of them.
func (a *Accumulator[T]) Peek() Load { return a.scanUpTo(0, a.cfg.Count, a.cfg.Bytes, true) }

// Take removes and returns as many of the oldest items whose lane is free as fit
// in count and, if Config.Bytes is set, in bytes. That may be none. It is for
// topping up a batch from another accumulator.
func (a *Accumulator[T]) Take(count, bytes int) (Batch[T], Load) {
	if count <= 0 {
		return Batch[T]{}, Load{}
	}
	load := a.scanUpTo(0, count, bytes, false)
	if load.Count == 0 {
		return Batch[T]{}, load
	}
	return a.take(count), load
}

// Free frees one lane of a batch that is out. Free its other lanes likewise, and
// do not Release it.
func (a *Accumulator[T]) Free(lane uint64) { delete(a.busy, lane) }

// Release frees the lanes of a batch that is done. Call it once for each batch
// if Config.Lane is set.
func (a *Accumulator[T]) Release(b Batch[T]) {
	for _, lane := range b.lanes {
		delete(a.busy, lane)
	}
}

// take removes the picked entries. The ones that were passed over move up to
// close the holes, so the cost follows the length of the scan, not of the queue.
func (a *Accumulator[T]) take(room int) Batch[T] {
	waiting, n := a.waiting(), len(a.picked)
	b := Batch[T]{Items: make([]T, n)}
	for i, at := range a.picked {
		e := &waiting[at]
		taken := min(e.weight, room)
		if b.Items[i] = e.item; taken < e.weight { // the last one, whose rest stays
			b.Items[i], e.item = a.cfg.Split(e.item, taken)
			n--
		}
		room, e.weight, a.weight = room-taken, e.weight-taken, a.weight-taken
		if e.lane != 0 && a.free(e.lane) {
			a.busy[e.lane] = struct{}{}
			b.lanes = append(b.lanes, e.lane)
		}
	}
	last := a.picked[len(a.picked)-1]
	for from, to := last, last; from >= 0; from-- {
		if waiting[from].weight > 0 {
			waiting[to] = waiting[from]
			to--
		}
	}
	clear(waiting[:n])
	a.head += n
	return b
}
