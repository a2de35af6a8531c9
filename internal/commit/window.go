package commit

import "slices"

// The window bounds the replay after a crash. A batch has a slot of it from its dispatch until the
// committed offsets have passed all of its messages.

// A Slot is one batch's place in the window.
type Slot struct{ claims int }

// A claim keeps a slot until its partition is committed up to end.
type claim struct {
	slot *Slot
	end  int64
}

// Occupy says that the batch of a slot has messages of p below end. Begin with a new Slot.
func (c *Committer) Occupy(slot *Slot, p *Partition, end int64) {
	if slot.claims == 0 {
		c.windowUsed++
	}
	slot.claims++
	p.slots = append(p.slots, claim{slot, end})
}

func (c *Committer) freeSlots(p *Partition) {
	p.slots = slices.DeleteFunc(p.slots, func(cl claim) bool {
		if p.committed < cl.end && !p.closed {
			return false
		}
		cl.slot.claims--
		if cl.slot.claims == 0 {
			c.windowUsed--
		}
		return true
	})
}

// WindowUsed returns the number of slots in use.
func (c *Committer) WindowUsed() int { return c.windowUsed }

// HalfFull reports whether half of the window is in use, or more.
func (c *Committer) HalfFull() bool { return 2*c.windowUsed >= c.cfg.Window }

// Slots returns the number of slots that wait for a commit of p.
func (p *Partition) Slots() int { return len(p.slots) }
