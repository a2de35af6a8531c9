package core

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/resume"
	"github.com/kqbatch/kqbatch/internal/source"
	"github.com/kqbatch/kqbatch/internal/spans"
)

// The intake holds messages from their arrival until they are cut into a batch,
// and shares out the memory of all that are not settled.
type intake struct {
	turns  []*lease // those with an inbox, next in turn first
	queued []*lease // those that have admitted messages, and some that had
	bytes  int
	// trickle is the part of bytes that came on FetchCredit.Trickle. It has an eighth of
	// BufferBytes to itself, so that backlogs do not keep a quiet partition waiting.
	trickle   int
	tier      tier // as the source last heard
	trickling bool // the same
	sawLarge  bool // a block
	// admitted counts the messages that wait for a batch. Those of troubled leases
	// count apart, so that they do not take the others' BufferLen.
	admitted struct{ sound, troubled int }
}

// A tier is how full the buffer is. A lease may be sent blocks below its own
// tier, so each need leaves room for the more urgent ones.
type tier int

const (
	unknownTier tier = iota
	lowTier
	aheadTier    // from a half: no reading ahead
	troubledTier // from three quarters: nothing for a troubled lease
	backlogTier  // from seven eighths: only a trickle, unless the lease is the only one
	fullTier
)

// readAhead is the most that an inbox is filled to, as a multiple of BufferLen.
const readAhead = 4

// A block is a record.Block that the worker holds.
type block struct {
	*record.Block
	lease     *lease
	emptyFrom int64     // there is no message from here to the block
	arrived   time.Time // set if it reached the end of the log
	admitted  int       // records before this index have left the inbox
	unsettled int       // the block's memory is held until this is 0
}

func (c *Core) memoryTier() tier {
	t := fullTier
	for free, part := c.cfg.BufferBytes-c.bytes, 0; t > lowTier && free > part; t-- {
		part = max(2*part, c.cfg.BufferBytes/8)
	}
	return t
}

// ceiling returns the tier at which l gets no more blocks.
func (c *Core) ceiling(l *lease) tier {
	switch {
	case len(c.leases) == 1:
		return fullTier
	case len(l.inbox) > 0, l.shed:
		return aheadTier
	case l.troubled():
		return troubledTier
	}
	return backlogTier
}

// ask tells the source what l needs, if that has changed.
func (c *Core) ask(l *lease) {
	if l.stream == 0 {
		return
	}
	d := l.demand
	if d.Stream != l.stream {
		d = source.FetchCredit{Partition: l.id, Stream: l.stream, From: l.next, TopicID: l.topicID, Epoch: l.epochs.Before(l.next)}
	}
	d.Degraded = l.troubled()
	d.Wanted = c.tier < c.ceiling(l) && l.inboxed/readAhead < c.cfg.BufferLen && (!d.Degraded || l.inboxed == 0 && !l.large) && !l.stopped()
	d.Trickle = c.trickling && len(l.inbox) == 0 && !d.Degraded
	if l.exhausted() && l.overran { // until then it is fetched, which shows a position that the log does not have
		d.Wanted = false
		d.Trickle = false
		d.Degraded = true
	}
	if d != l.demand {
		l.demand = d
		c.ready.Demands = append(c.ready.Demands, d)
	}
}

func (c *Core) closeStream(l *lease) {
	if l.stream != 0 {
		l.stream = 0
		c.ready.Demands = append(c.ready.Demands, source.FetchCredit{Partition: l.id})
	}
}

// Fetched takes the next block of a stream.
func (c *Core) Fetched(now time.Time, b *record.Block) {
	l := c.byID[b.Partition]
	if l == nil || l.stream != b.Stream {
		c.ready.Freed = append(c.ready.Freed, b)
		return
	}
	if b.Reset && b.Span.From == b.Span.To {
		c.reopen(now, l, source.Position{Partition: l.id, TopicID: b.TopicID, Offset: b.Span.To, Epoch: b.LeaderEpoch})
		return
	}
	if b.Span.To > l.stopAt {
		l.overran = true
		c.stir(l)
		if l.exhausted() {
			c.ready.Freed = append(c.ready.Freed, b)
			return
		}
		b.Clip(l.stopAt)
	}
	if b.Reset {
		c.totals.Expired += max(b.Span.To-max(b.Span.From, l.expiredTo), 0)
		l.expiredTo = b.Span.To
	}
	l.epochs.Add(b.Span.From, b.LeaderEpoch)
	if l.finished != nil {
		if err := l.finished.see(b); err != nil {
			c.notify(IgnoredMetadata{l.id, l.committed, err})
			c.pin(l)
		}
	}
	c.stir(l)
	emptyFrom := l.noteGap(b)
	quiet := !l.lagging
	l.next = b.Span.To
	l.lagging = b.Span.To < min(b.Readable, l.stopAt)
	if n := len(l.inbox); n > 0 && b.Len() == 0 && l.inbox[n-1].Len() == 0 {
		l.inbox[n-1].Span.To = b.Span.To // gaps count as no bytes, so they must not pile up
		l.inbox[n-1].Reset = l.inbox[n-1].Reset || b.Reset
		c.ready.Freed = append(c.ready.Freed, b)
		return
	}
	if b.Len() > 0 {
		l.large, l.lastBlock, c.sawLarge = b.Large(), b.Span.From, c.sawLarge || b.Large()
	}
	held := &block{Block: b, lease: l, emptyFrom: emptyFrom, unsettled: b.Len()}
	l.inbox, l.inboxed = append(l.inbox, held), l.inboxed+b.Len()
	c.chargeBlock(held, b.Size())
	switch {
	case len(l.inbox) > 1:
	case quiet && !l.lagging && b.Len() < c.cfg.ChunkSize: // a trickle does not queue behind backlogs
		held.arrived = now
		c.turns = slices.Insert(c.turns, 0, l)
	default:
		c.turns = append(c.turns, l)
	}
}

func (c *Core) charge(l *lease, bytes int) {
	if !l.ended {
		l.bytes += bytes
		c.bytes += bytes
	}
}

func (c *Core) chargeBlock(b *block, bytes int) {
	c.charge(b.lease, bytes)
	if b.Trickle {
		c.trickle += bytes
	}
}

// admittedBeside returns the count of waiting messages to which l's belong.
func (c *Core) admittedBeside(l *lease) *int {
	if l.troubled() {
		return &c.admitted.troubled
	}
	return &c.admitted.sound
}

// admit moves messages from the inboxes to the accumulators, a batch's worth for
// each lease in turn, and up to an equal share of BufferLen.
func (c *Core) admit(now time.Time) {
	c.admitted.sound = 0
	c.admitted.troubled = 0
	c.queued = slices.DeleteFunc(c.queued, func(l *lease) bool {
		l.listed = !l.ended && l.lanes.Len() > 0
		if l.listed {
			*c.admittedBeside(l) += l.lanes.Len()
		}
		return !l.listed
	})
	for i := 0; i < len(c.turns); {
		l := c.turns[i]
		share := max(c.cfg.ChunkSize, c.cfg.BufferLen/len(c.turns))
		if c.cfg.Order == resume.ByPartition {
			share = c.cfg.ChunkSize // more would only take the room of a partition that can run
		}
		beside := c.admittedBeside(l)
		waiting := l.lanes.Len()
		slice := c.cfg.ChunkSize
		if waiting < slice {
			slice -= waiting
		}
		slice = min(slice, share-waiting)
		quota := min(slice, c.cfg.BufferLen-*beside)
		if quota <= 0 || l.pinning {
			i++
			continue
		}
		for left := quota; left > 0 && len(l.inbox) > 0; {
			left -= c.admitFrom(now, l, left)
		}
		*beside += l.lanes.Len() - waiting
		c.stir(l)
		if !l.listed {
			l.listed = true
			c.queued = append(c.queued, l)
		}
		if len(l.inbox) == 0 {
			c.turns = slices.Delete(c.turns, i, i+1)
		} else if quota == slice { // or else it keeps its turn for the rest of its batch
			c.turns = append(slices.Delete(c.turns, i, i+1), l)
		}
	}
}

// admitFrom takes the next run of l's first block, and returns how many
// messages it admitted: none if an earlier owner has settled them.
func (c *Core) admitFrom(now time.Time, l *lease, quota int) int {
	b := l.inbox[0]
	r, settled := l.finished.split(Run{b, b.admitted, min(b.admitted+quota, b.Len())})
	b.admitted = r.to
	if b.admitted == b.Len() {
		l.inbox = slices.Delete(l.inbox, 0, 1)
	}
	n := r.Len()
	l.inboxed -= n
	if n == 0 || settled {
		c.skip(r)
		c.freeBlock(b, n)
		return 0
	}
	since := earliest(b.arrived, now)
	if c.cfg.Order == resume.ByKey || c.cfg.ChunkBytes > 0 { // each message has its own lane or size
		for m := range r.singles {
			l.lanes.Add(since, m)
		}
	} else {
		l.lanes.Add(since, r)
	}
	c.charge(l, n*record.MessageSize)
	return n
}

// free gives up the memory of admitted messages that are settled or dropped.
func (c *Core) free(r Run) {
	c.charge(r.block.lease, -r.Len()*record.MessageSize)
	c.freeBlock(r.block, r.Len())
}

func (c *Core) freeBlock(b *block, n int) {
	b.unsettled -= n
	if b.unsettled == 0 {
		c.chargeBlock(b, -b.Size())
		c.ready.Freed = append(c.ready.Freed, b.Block)
	}
}

// dropInbox discards what l has not had admitted. Like dropWaiting, it leaves
// the messages above the frontier, so no commit passes them.
func (c *Core) dropInbox(l *lease) {
	if len(l.inbox) == 0 {
		return
	}
	l.next = l.inbox[0].Cover(l.inbox[0].admitted, l.inbox[0].Len()).From
	for _, b := range l.inbox {
		c.freeBlock(b, b.Len()-b.admitted)
	}
	l.inbox = nil
	l.inboxed = 0
	c.turns = slices.DeleteFunc(c.turns, func(other *lease) bool { return other == l })
	c.stir(l)
}

// dropWaiting discards l's admitted messages from an offset on. A run has no
// holes, so all of it is on one side of the frontier, and of top.
func (c *Core) dropWaiting(l *lease, from int64) {
	l.lanes.DeleteFunc(func(r Run) bool {
		if r.block.lease != l || r.first() < from {
			return false
		}
		l.next = min(l.next, r.cover().From)
		c.free(r)
		return true
	})
	c.stir(l)
}

func (c *Core) dropUndispatched(l *lease) {
	c.dropInbox(l)
	c.dropWaiting(l, 0)
}

// shed has troubled leases give back what they have not dispatched, once the
// others run short of memory. They fetch it again later. The room for large
// blocks is always short, and all the workers share it.
func (c *Core) shed() {
	short := c.memoryTier() >= backlogTier && len(c.leases) > 1
	if !short && !c.sawLarge {
		return
	}
	for _, l := range c.leases {
		switch {
		case !l.troubled() || l.stream == 0:
		case short && !l.shed && l.bytes > c.cfg.BufferBytes/len(c.leases):
			c.rewind(l)
			l.shed = true
		case l.large && l.top <= l.lastBlock && l.lastBlock < l.next:
			c.rewind(l)
		}
	}
}

// rewind gives back what l has received above all that it has dispatched.
func (c *Core) rewind(l *lease) {
	next := l.next
	c.dropInbox(l)
	c.dropWaiting(l, l.top)
	if l.next < next && l.stream != 0 {
		c.streams++
		l.stream = c.streams
		l.lagging = true
		l.dispatched.Clip(spans.Span{To: l.next}) // what was skipped there comes again, and the frontier must wait for it
		l.finished.rewind(l.next)
	}
}
