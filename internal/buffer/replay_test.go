package buffer

import (
	"testing"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// replay gives a partition ranges, and then a log of ten offsets from each epoch. It returns the first
// and last offset of each range that is cut, and the ends of those that are found truncated.
func replay(stopAt int64, ranges []Range, epochs ...int32) (cut [][2]int64, truncated []int64) {
	b := New(Config{ChunkSize: 2, BufferLen: 2, BufferBytes: 1 << 20, PerPartition: true})
	p := b.Open(source.Position{}, stopAt)
	b.Replay(p, ranges)
	for i, epoch := range epochs {
		msgs := make([]kafka.Message, 10)
		for j := range msgs {
			msgs[j].Offset = int64(10*i + j)
		}
		block := record.BlockOf(p.id, msgs[0].Offset, msgs)
		block.LeaderEpoch = epoch
		b.Add(now, p, block)
		for {
			var done Admission
			b.Admit(now, &done)
			for _, t := range done.Truncations {
				truncated = append(truncated, t.Range.To)
			}
			if offer, _ := p.Offer(); !p.Replaying() || offer.Count == 0 {
				break
			}
			part, _ := b.CutRange(p)
			extent := ExtentsOf(part.Runs)[0]
			cut = append(cut, [2]int64{extent.First, extent.Last})
		}
	}
	return cut, truncated
}

func TestRangesComeWholeAndFinishedOnesNotAtAll(t *testing.T) {
	cut, truncated := replay(NoEnd, []Range{{To: 3}, {To: 12, Finished: true}, {To: 25, Epoch: 1}, {To: 31, Epoch: 1}}, 0, 0, 1)
	assert.Equal(t, [][2]int64{{0, 2}, {12, 24}}, cut)
	assert.Empty(t, truncated)
}

func TestARangeWithRecordsOfAnotherEpochIsDroppedWithTheLaterOnes(t *testing.T) {
	for _, regrown := range []int32{4, 6} {
		cut, truncated := replay(NoEnd, []Range{{To: 5, Epoch: 3}, {To: 15, Epoch: 5, Finished: true}, {To: 20, Epoch: regrown}}, 3, regrown)
		assert.Equal(t, [][2]int64{{0, 4}}, cut)
		assert.Equal(t, []int64{15}, truncated)
	}
}

func TestOnlyTheRangeThatHasBegunGoesPastTheEnd(t *testing.T) {
	cut, _ := replay(7, []Range{{To: 5}, {To: 15}, {To: 20}}, 0, 0)
	assert.Equal(t, [][2]int64{{0, 4}, {5, 14}}, cut)
	cut, _ = replay(5, []Range{{To: 5}, {To: 15}}, 0, 0)
	assert.Equal(t, [][2]int64{{0, 4}}, cut)
}
