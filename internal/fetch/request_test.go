package fetch

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAPartitionIsAskedForWholeBatches(t *testing.T) {
	for largest, want := range map[int]int32{0: 1000, 250: 1000, 300: 900, 1500: 1500} {
		request, _ := new(Fetcher).request([]*partition{{largest: largest, end: -1}}, 1000, 1000, 0)
		assert.Equal(t, want, request.Topics[0].Partitions[0].PartitionMaxBytes, "after a batch of %d bytes", largest)
	}
}

func TestABacklogCanAlwaysMeetMinBytes(t *testing.T) {
	f := &Fetcher{cfg: Config{MinBytes: 1000}}
	for backlog, want := range map[bool]int32{false: 1000, true: 900} {
		request, _ := f.request([]*partition{{largest: 300, end: -1, lagging: backlog}}, 1000, 1000, 0)
		assert.Equal(t, want, request.MinBytes, "backlog: %v", backlog)
	}
}
