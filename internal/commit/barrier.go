package commit

// A Barrier says when the broker has stored a partition's position and metadata, as they were at
// some moment or later. Whatever must not happen before that waits for it. The zero value is passed.
type Barrier struct {
	partition *Partition
	number    uint64
}

// Barrier has p committed at once. Only a commit that is sent after this call passes the barrier.
func (c *Committer) Barrier(p *Partition) Barrier {
	p.lastBarrier++
	if !p.closed && !p.atBarrier {
		p.atBarrier = true
		c.barriers++
	}
	c.MarkDirty(p)
	return Barrier{p, p.lastBarrier}
}

// Passed reports whether the broker has acknowledged such a commit.
func (b Barrier) Passed() bool { return b.partition == nil || b.partition.passedBarrier >= b.number }

func (c *Committer) passBarrier(p *Partition, number uint64) {
	p.passedBarrier = number
	if p.atBarrier && (p.closed || number == p.lastBarrier) {
		p.atBarrier = false
		c.barriers--
	}
}
