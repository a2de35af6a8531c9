package accumulator

import "time"

// The waiting items are in one list for each lane. The lanes that are free and not empty are in
// order of their oldest item. So a batch costs what it takes, however many items wait in busy lanes.

const none = -1

type entry[T any] struct {
	item  T
	added time.Duration // since the accumulator's epoch
	seq   uint64
	amount
	next int // in its lane, or among the spare entries
}

// An amount is the weight and the size of some entries.
type amount struct{ weight, bytes int }

func (a *amount) add(other amount) {
	a.weight += other.weight
	a.bytes += other.bytes
}

func (a *amount) subtract(other amount) {
	a.weight -= other.weight
	a.bytes -= other.bytes
}

type lane struct {
	id         uint64
	head, tail int
	amount
	free amount // all of it, or nothing while the lane is busy
	busy bool

	at     int // in the heap or the line of readyLanes, or none
	inLine bool
	cursor int // its first entry that is not picked
}

func (a *Accumulator[T]) lane(id uint64) *lane {
	if id == 0 {
		return &a.laneless
	}
	l := a.lanes[id]
	if l == nil {
		if n := len(a.spareLanes); n > 0 {
			l = a.spareLanes[n-1]
			a.spareLanes = a.spareLanes[:n-1]
		} else {
			l = new(lane)
		}
		*l = lane{id: id, head: none, at: none}
		a.lanes[id] = l
	}
	return l
}

// push appends an entry to a lane.
func (a *Accumulator[T]) push(l *lane, e entry[T]) {
	i := a.spare
	e.next = none
	if i == none {
		i = len(a.entries)
		a.entries = append(a.entries, e)
	} else {
		a.spare = a.entries[i].next
		a.entries[i] = e
	}
	first := l.head == none
	if first {
		l.head = i
	} else {
		a.entries[l.tail].next = i
	}
	l.tail = i
	l.add(e.amount)
	a.all.add(e.amount)
	a.count(l)
	if first {
		a.seek(l, i)
	}
}

// pop removes a lane's first entry. The lane must be filed afterwards.
func (a *Accumulator[T]) pop(l *lane) {
	i := l.head
	e := &a.entries[l.head]
	l.head = e.next
	l.subtract(e.amount)
	a.all.subtract(e.amount)
	*e = entry[T]{next: a.spare}
	a.spare = i
}

// count brings the total of the free lanes up to date.
func (a *Accumulator[T]) count(l *lane) {
	a.free.subtract(l.free)
	l.free = l.amount
	if l.busy {
		l.free = amount{}
	}
	a.free.add(l.free)
}

// seek moves a lane's cursor, and the lane to its place in or out of the heap.
func (a *Accumulator[T]) seek(l *lane, cursor int) {
	l.cursor = cursor
	if cursor == none || l.busy {
		a.ready.remove(l)
		return
	}
	a.ready.set(l, a.entries[cursor].seq)
}

// file puts a lane that has changed in its place, or away if there is nothing to know of it.
func (a *Accumulator[T]) file(l *lane) {
	a.count(l)
	a.seek(l, l.head)
	if l.head == none && !l.busy && l.id != 0 {
		delete(a.lanes, l.id)
		a.spareLanes = append(a.spareLanes, l)
	}
}
