package cluster

import (
	"encoding/binary"
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/record"
)

// exchange sends a request through a fetchSocket to a broker that answers with frame. It returns what franz-go would read.
func exchange(t *testing.T, h *handover, request kmsg.Request, frame []byte) []byte {
	ours, theirs := net.Pipe()
	sent := new(kmsg.RequestFormatter).AppendRequest(nil, request, 7)
	go func() {
		defer theirs.Close()
		_, _ = io.ReadFull(theirs, make([]byte, len(sent)))
		_, _ = theirs.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(frame))), frame...))
	}()
	s := &fetchSocket{Conn: ours, pool: &ConnPool{maxBytes: 1000, memory: &record.Memory{}}, handover: h}
	_, err := s.Write(sent)
	require.NoError(t, err)
	read, err := io.ReadAll(s)
	require.NoError(t, err)
	return read[sizeLen:]
}

func TestAReceiptGivesOnlyItsOwnResponse(t *testing.T) {
	h := &handover{}
	first := exchange(t, h, kmsg.NewPtrFetchRequest(), []byte("corr, first"))
	second := exchange(t, h, kmsg.NewPtrFetchRequest(), []byte("corr, second"))
	assert.Equal(t, "corr", string(second[:correlationLen]))
	assert.Nil(t, h.take(first))
	assert.Equal(t, "corr, second", string(h.take(second).Data))
	assert.Nil(t, h.take(second))
}

func TestOtherAndOversizedResponsesReachFranzGoAsTheyAre(t *testing.T) {
	small := []byte("corr, and more")
	assert.Equal(t, small, exchange(t, &handover{}, kmsg.NewPtrOffsetForLeaderEpochRequest(), small))
	large := make([]byte, 1001)
	assert.Equal(t, large, exchange(t, &handover{}, kmsg.NewPtrFetchRequest(), large))
}
