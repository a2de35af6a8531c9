package cluster

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/record"
)

// franz-go allocates and zeroes a buffer for each response. To recycle those of fetches, the socket reads
// such a response itself, and gives franz-go a receipt in its place. The receipt is framed as a response:
//
//	size (4) | the correlation id (4) | no tags (1) | its number (8)
//
// franz-go passes it to fetchResponse.ReadFrom, which exchanges it for the real bytes.

const (
	sizeLen, correlationLen, numberLen = 4, 4, 8
	// lastByName is the last version of a fetch that names its topics.
	lastByName = 12
)

// A FetchCall is a fetch and where it goes.
type FetchCall struct {
	Call
	ByName bool // a topic has no id
}

// Fetch makes one attempt at a fetch, on a bulk pool that has no other in flight to the broker. The records
// of the response are in body, which the caller releases.
func (l *ConnPool) Fetch(ctx context.Context, call FetchCall) (_ *kmsg.FetchResponse, body *record.Response, err error) {
	call.Request = &fetchRequest{FetchRequest: call.Request.(*kmsg.FetchRequest), byName: call.ByName}
	response, err := Do[*fetchResponse](ctx, l, call.Call)
	if err != nil {
		return nil, nil, err
	}
	return response.FetchResponse, response.body, nil
}

type fetchRequest struct {
	*kmsg.FetchRequest
	byName   bool
	handover *handover // set by do
}

func (r *fetchRequest) MaxVersion() int16 {
	if r.byName {
		return lastByName
	}
	return r.FetchRequest.MaxVersion()
}

// Timeout and SetTimeout make a kmsg.TimeoutRequest, so that franz-go adds the wait to its read deadline.
func (r *fetchRequest) Timeout() int32          { return r.MaxWaitMillis }
func (r *fetchRequest) SetTimeout(millis int32) { r.MaxWaitMillis = millis }

func (r *fetchRequest) ResponseKind() kmsg.Response {
	return &fetchResponse{FetchResponse: r.FetchRequest.ResponseKind().(*kmsg.FetchResponse), handover: r.handover}
}

type fetchResponse struct {
	*kmsg.FetchResponse
	handover *handover
	body     *record.Response
}

func (r *fetchResponse) ReadFrom(receipt []byte) error {
	r.body = r.handover.take(receipt)
	if r.body == nil {
		return errors.New("the response was read on a connection that has been replaced")
	}
	rest := kbin.Reader{Src: r.body.Data[correlationLen:]}
	if r.IsFlexible() {
		kmsg.SkipTags(&rest)
	}
	return r.FetchResponse.ReadFrom(rest.Src)
}

// A handover has the last fetch response of one route, until franz-go brings its receipt.
type handover struct {
	mu     sync.Mutex
	number uint64
	body   *record.Response
}

func (h *handover) put(body *record.Response) (receipt []byte) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.number++
	h.body = body
	receipt = binary.BigEndian.AppendUint32(nil, correlationLen+1+numberLen)
	receipt = append(receipt, body.Data[:correlationLen]...)
	receipt = append(receipt, 0)
	return binary.BigEndian.AppendUint64(receipt, h.number)
}

func (h *handover) take(receipt []byte) (body *record.Response) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(receipt) >= numberLen && binary.BigEndian.Uint64(receipt[len(receipt)-numberLen:]) == h.number {
		body = h.body
		h.body = nil
	}
	return body
}

// A fetchSocket reads the answer to a fetch into a recycled buffer. Any other passes through.
type fetchSocket struct {
	net.Conn
	pool     *ConnPool
	handover *handover

	fetching atomic.Bool // the next response is to a fetch
	unread   []byte
}

// Write takes one whole request, which has its key after its size.
func (s *fetchSocket) Write(request []byte) (int, error) {
	header := kbin.Reader{Src: request}
	header.Int32()
	s.fetching.Store(header.Int16() == kmsg.Fetch.Int16())
	return s.Conn.Write(request)
}

func (s *fetchSocket) Read(p []byte) (n int, err error) {
	if s.fetching.Swap(false) {
		s.unread, err = s.readResponse()
	}
	if err != nil {
		return 0, err
	}
	if len(s.unread) == 0 {
		return s.Conn.Read(p)
	}
	n = copy(p, s.unread)
	s.unread = s.unread[n:]
	return n, nil
}

// readResponse returns what franz-go is to read instead. That is the size alone if franz-go will refuse it.
func (s *fetchSocket) readResponse() ([]byte, error) {
	prefix := make([]byte, sizeLen)
	if _, err := io.ReadFull(s.Conn, prefix); err != nil {
		return nil, err
	}
	size := int32(binary.BigEndian.Uint32(prefix))
	if size < correlationLen || size > s.pool.maxBytes {
		return prefix, nil
	}
	body := s.pool.memory.NewResponse(int(size))
	if _, err := io.ReadFull(s.Conn, body.Data); err != nil {
		return nil, err
	}
	return s.handover.put(body), nil
}
