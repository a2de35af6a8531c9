package buffer

import "github.com/kqbatch/kqbatch/internal/record"

// Under ByKey, the messages of a key that is stuck wait in every block, and each keeps its whole
// block in memory. So when memory is short, those in blocks that are mostly settled are copied out.

// sparseShare is how many times its unsettled messages a block has, at least, to count as sparse.
const sparseShare = 4

func (held *block) sparse() bool { return sparseShare*held.unsettled <= held.Len() }

// Compact frees the sparse blocks that only waiting messages keep, if it is time for that. It looks at every
// such message, so it waits until an eighth of BufferBytes has turned sparse since it last did.
func (b *Buffer) Compact() {
	if b.cfg.KeyHash == nil || b.turnedSparse < b.cfg.BufferBytes/8 || b.currentTier() < aheadTier {
		return
	}
	b.turnedSparse = 0
	for _, p := range b.partitions {
		p.lanes.Replace(func(m Run) Run {
			if m.block.sparse() {
				return b.copyOut(m)
			}
			return m
		})
	}
}

// copyOut moves a single message to a block of its own.
func (b *Buffer) copyOut(m Run) Run {
	old := m.block
	copied := record.BlockOf(old.Partition, m.First(), Messages([]Run{m}))
	copied.Span = m.Cover()
	copied.LeaderEpoch = old.LeaderEpoch
	copied.HighWaterMark = old.HighWaterMark
	held := &block{Block: copied, partition: old.partition, emptyFrom: m.wideCover().From, admitted: 1, unsettled: 1}
	b.chargeBlock(held, held.Size())
	b.freeRecords(old, 1)
	return Run{held, 0, 1}
}
