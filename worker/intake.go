package worker

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/accumulator"
	"github.com/kqbatch/kqbatch/internal/record"
)

// The intake holds one generation's messages from their arrival until they are
// cut into a batch, and counts the memory of all that are not settled.
type intake struct {
	cfg     *Config
	waiting *accumulator.Accumulator[run]
	ledger  *ledger

	turns []*partition // those with an inbox, next in turn first
	bytes int
}

// full reports whether the byte bound keeps further blocks out.
func (in *intake) full() bool { return in.bytes >= in.cfg.BufferBytes }

// blocked reports whether a bound keeps a partial batch from growing.
func (in *intake) blocked() bool { return in.full() || in.waiting.Len() >= in.cfg.BufferLen }

func (in *intake) receive(p *partition, b *record.Block) {
	if n := len(p.inbox); n > 0 && b.Len() == 0 && p.inbox[n-1].Len() == 0 {
		p.inbox[n-1].Span.To = b.Span.To // gaps count as no bytes, so they must not pile up
		p.inbox[n-1].Reset = p.inbox[n-1].Reset || b.Reset
		return
	}
	if p.inbox = append(p.inbox, &block{Block: b, partition: p, unsettled: b.Len()}); len(p.inbox) == 1 {
		in.turns = append(in.turns, p)
	}
	in.bytes += b.Size()
}

// admit moves messages from the inboxes to the accumulator, a slice from each
// partition in turn, so that one backlog starves no other.
func (in *intake) admit(now time.Time) {
	for passed := 0; passed < len(in.turns) && in.waiting.Len() < in.cfg.BufferLen; {
		p := in.turns[0]
		in.turns = slices.Delete(in.turns, 0, 1)
		quota := min(in.cfg.ChunkSize, in.cfg.BufferLen-in.waiting.Len())
		if in.cfg.Ordering == ByPartition {
			quota = min(quota, in.cfg.ChunkSize-p.waiting) // more would only take the room of a partition that can run
		}
		if passed++; quota > 0 && !p.pinning {
			passed = 0
			for quota > 0 && len(p.inbox) > 0 {
				quota -= in.admitFrom(p, quota, now)
			}
		}
		if len(p.inbox) > 0 {
			in.turns = append(in.turns, p)
		}
	}
}

// admitFrom takes the next run of p's first block, and returns how many
// messages it admitted: none if an earlier owner has settled them.
func (in *intake) admitFrom(p *partition, quota int, now time.Time) int {
	b := p.inbox[0]
	r, settled := p.finished.split(run{b, b.admitted, min(b.admitted+quota, b.Len())})
	if b.admitted = r.to; b.admitted == b.Len() {
		p.inbox = slices.Delete(p.inbox, 0, 1)
	}
	n := r.len()
	if n == 0 || settled {
		in.ledger.skip(r)
		in.free(b, n)
		return 0
	}
	if in.cfg.Ordering == ByKey || in.cfg.ChunkBytes > 0 { // each message has its own lane or size
		for m := range r.singles {
			in.waiting.Add(now, m)
		}
	} else {
		in.waiting.Add(now, r)
	}
	p.waiting += n
	in.bytes += n * record.MessageSize
	return n
}

// release gives up the memory of messages that are settled or dropped.
func (in *intake) release(r run) {
	in.bytes -= r.len() * record.MessageSize
	in.free(r.block, r.len())
}

func (in *intake) free(b *block, n int) {
	if b.unsettled -= n; b.unsettled == 0 {
		in.bytes -= b.Size()
	}
}

// dropInboxes discards what the chosen partitions have not had admitted.
func (in *intake) dropInboxes(chosen func(*partition) bool) {
	in.turns = slices.DeleteFunc(in.turns, func(p *partition) bool {
		if !chosen(p) {
			return false
		}
		for _, b := range p.inbox {
			in.free(b, b.Len()-b.admitted)
		}
		p.inbox = nil
		return true
	})
}

// dropWaiting discards the chosen runs of the accumulator. They stay below
// no frontier, so no commit passes them.
func (in *intake) dropWaiting(chosen func(run) bool) {
	in.waiting.DeleteFunc(func(r run) bool {
		if !chosen(r) {
			return false
		}
		r.block.partition.waiting -= r.len()
		in.release(r)
		return true
	})
}

func every[T any](T) bool { return true }
