package tap

import (
	"encoding/binary"
	"slices"
	"sync"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/test/check"
)

// Cuts has the logs of a broker that cannot truncate them, as kfake cannot, appear
// truncated. What is cut stays in the broker's physical log; a tap hides it, and
// gives what follows the logical offsets that it would have had. The zero value is ready.
type Cuts struct {
	mu   sync.Mutex
	logs map[check.Partition][]cut
	// committed, once the topics have been deleted, has the partitions with a commit since.
	committed map[check.Partition]bool
}

type cut struct {
	at    int64 // logical
	end   int64 // physical: the end of the log at the time
	epoch int32 // the last before it
}

// Add cuts a log at the logical offset of a record batch. The log's physical end is
// end, and its leader epoch, which must change before anything is written, is epoch.
func (c *Cuts) Add(p check.Partition, at, end int64, epoch int32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.logs == nil {
		c.logs = map[check.Partition][]cut{}
	}
	c.logs[p] = append(slices.Clip(c.logs[p]), cut{at, end, epoch})
}

// Delete says that the topics are deleted. Their commits then appear erased, as Kafka's are.
func (c *Cuts) Delete() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.logs, c.committed = nil, map[check.Partition]bool{}
}

// Erased reports whether the broker's commit for p is from before Delete.
func (c *Cuts) Erased(p check.Partition) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.committed != nil && !c.committed[p]
}

func (c *Cuts) stored(p check.Partition) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.committed != nil {
		c.committed[p] = true
	}
}

func (c *Cuts) of(p check.Partition) []cut {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.logs[p]
}

// Logical returns the offset at which consumers see a physical one, and whether they do.
func (c *Cuts) Logical(p check.Partition, offset int64) (logical int64, visible bool) {
	logical, visible = offset, true
	for _, cut := range c.of(p) {
		if offset >= cut.end {
			logical = cut.at + offset - cut.end
		} else if logical >= cut.at {
			logical, visible = cut.at, false
		}
	}
	return logical, visible
}

func (c *Cuts) physical(p check.Partition, offset int64) int64 {
	for _, cut := range slices.Backward(c.of(p)) {
		if offset >= cut.at {
			return cut.end + offset - cut.at
		}
	}
	return offset
}

// physical returns a request as the broker is to see it.
func (t *Tap) physical(key kmsg.Key, frame []byte) []byte {
	if t.Cuts == nil || key != kmsg.Fetch {
		return frame
	}
	request := parse(frame).(*kmsg.FetchRequest)
	header := frame[:len(frame)-len(request.AppendTo(nil))]
	for _, topic := range request.Topics {
		for i, p := range topic.Partitions {
			topic.Partitions[i].FetchOffset = t.Cuts.physical(check.Partition{Topic: t.name(topic.Topic, topic.TopicID), ID: p.Partition}, p.FetchOffset)
		}
	}
	return sized(header, request)
}

// logical returns a response as the consumer is to see it.
func (t *Tap) logical(key kmsg.Key, asked, frame []byte) []byte {
	if t.Cuts == nil || !slices.Contains([]kmsg.Key{kmsg.Fetch, kmsg.ListOffsets, kmsg.OffsetFetch, kmsg.OffsetForLeaderEpoch}, key) {
		return frame
	}
	request := parse(asked)
	response := parseResponse(request, frame)
	switch r := response.(type) {
	case *kmsg.FetchResponse:
		for _, topic := range r.Topics {
			for i, p := range topic.Partitions {
				t.Cuts.hide(check.Partition{Topic: t.name(topic.Topic, topic.TopicID), ID: p.Partition}, &topic.Partitions[i])
			}
		}
	case *kmsg.ListOffsetsResponse:
		for _, topic := range r.Topics {
			for i, p := range topic.Partitions {
				topic.Partitions[i].Offset, _ = t.Cuts.Logical(check.Partition{Topic: topic.Topic, ID: p.Partition}, p.Offset)
			}
		}
	case *kmsg.OffsetFetchResponse:
		for _, topic := range r.Topics {
			for i, p := range topic.Partitions {
				if t.Cuts.Erased(check.Partition{Topic: topic.Topic, ID: p.Partition}) {
					topic.Partitions[i].Offset = -1
				}
			}
		}
	case *kmsg.OffsetForLeaderEpochResponse: // which is in the order of the request
		for i, topic := range request.(*kmsg.OffsetForLeaderEpochRequest).Topics {
			for j, p := range topic.Partitions {
				t.Cuts.endEpoch(check.Partition{Topic: topic.Topic, ID: p.Partition}, p.LeaderEpoch, &r.Topics[i].Partitions[j])
			}
		}
	}
	return sized(frame[:headerLen(request)], response)
}

func (c *Cuts) hide(id check.Partition, p *kmsg.FetchResponseTopicPartition) {
	p.HighWatermark, _ = c.Logical(id, p.HighWatermark)
	p.LastStableOffset, _ = c.Logical(id, p.LastStableOffset)
	aborted, data := p.AbortedTransactions, p.RecordBatches
	p.AbortedTransactions, p.RecordBatches = nil, []byte{}
	for _, txn := range aborted {
		if first, visible := c.Logical(id, txn.FirstOffset); visible {
			txn.FirstOffset = first
			p.AbortedTransactions = append(p.AbortedTransactions, txn)
		}
	}
	for len(data) > 0 { // kfake sends whole batches
		size := 12 + binary.BigEndian.Uint32(data[8:])
		if base, visible := c.Logical(id, int64(binary.BigEndian.Uint64(data))); visible {
			p.RecordBatches = append(binary.BigEndian.AppendUint64(p.RecordBatches, uint64(base)), data[8:size]...)
		}
		data = data[size:]
	}
}

// endEpoch answers as Kafka would. kfake has no answer until a later epoch has records.
func (c *Cuts) endEpoch(id check.Partition, epoch int32, p *kmsg.OffsetForLeaderEpochResponseTopicPartition) {
	p.EndOffset, _ = c.Logical(id, p.EndOffset)
	for _, cut := range c.of(id) {
		if p.ErrorCode == 0 && epoch <= cut.epoch && (p.EndOffset < 0 || p.EndOffset > cut.at) {
			p.LeaderEpoch, p.EndOffset = epoch, cut.at
		}
	}
}
