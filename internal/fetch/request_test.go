package fetch

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAPartitionIsAskedForWholeBatches(t *testing.T) {
	for largest, want := range map[int]int32{0: 1000, 250: 1000, 300: 900, 1500: 1500} {
		request, _ := new(Fetcher).request([]*partition{{largest: largest, end: -1}}, 1000)
		assert.Equal(t, want, request.Topics[0].Partitions[0].PartitionMaxBytes, "after a batch of %d bytes", largest)
	}
}
