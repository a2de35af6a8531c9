package fetch

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAPartitionIsAskedForWholeBatches(t *testing.T) {
	for largest, want := range map[int]int32{0: 1000, 250: 1000, 300: 900, 1500: 1500} {
		q := new(Fetcher).divide([]*partition{{largest: largest, end: -1}}, 1000, 1000)
		assert.Equal(t, want, q.asked[0].maxBytes, "after a batch of %d bytes", largest)
	}
}

func TestABacklogCanAlwaysMeetMinBytes(t *testing.T) {
	f := &Fetcher{cfg: Config{MinBytes: 1000}}
	for backlog, want := range map[bool]int{false: 1000, true: 900} {
		q := f.divide([]*partition{{largest: 300, end: -1, lagging: backlog}}, 1000, 1000)
		assert.Equal(t, want, q.minBytes, "backlog: %v", backlog)
	}
}
