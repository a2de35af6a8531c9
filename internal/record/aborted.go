package record

import (
	"cmp"
	"slices"
)

// A Transaction is an entry of a fetch response's list of aborted transactions.
type Transaction struct{ Producer, FirstOffset int64 }

// Aborted follows the aborted transactions through one partition's part of a
// response. The zero value hides nothing.
type Aborted struct {
	ahead []Transaction // not reached yet, by first offset
	open  map[int64]bool
}

// NewAborted takes ownership of list.
func NewAborted(list []Transaction) Aborted {
	if len(list) == 0 {
		return Aborted{}
	}
	slices.SortFunc(list, func(a, b Transaction) int { return cmp.Compare(a.FirstOffset, b.FirstOffset) })
	return Aborted{ahead: list, open: map[int64]bool{}}
}

// hides reports whether b is a marker or belongs to an aborted transaction. It
// must see every batch, in order.
//
// A producer has one transaction open at a time, so the first marker that it
// writes after an aborted transaction's first offset is the one that ends it.
func (a *Aborted) hides(b batch) bool {
	for len(a.ahead) > 0 && a.ahead[0].FirstOffset < b.next() {
		a.open[a.ahead[0].Producer] = true
		a.ahead = a.ahead[1:]
	}
	producer := b.int64(atProducer)
	if b.is(control) {
		delete(a.open, producer)
		return true
	}
	return b.is(transactional) && a.open[producer]
}
