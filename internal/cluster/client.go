// Package cluster sends requests to brokers over kafka-go's Transport, which
// supplies pooling, version negotiation and SASL.
//
// It routes and frames each request itself. The Transport's own routing answers
// metadata from a stale cache, looks up the coordinator before every group
// request, and misreads some responses; DESIGN.md lists the faults.
package cluster

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/sasl"

	"github.com/kqbatch/kqbatch/internal/wire"
)

// AnyBroker sends a request to a bootstrap broker or, after those have failed,
// to one that the metadata has named.
const AnyBroker = -1

// maxResponse limits every response but a fetch's.
const maxResponse = 64 << 20

// Config says how to reach the cluster.
type Config struct {
	Brokers  []string // host:port
	ClientID string
	TLS      *tls.Config
	SASL     sasl.Mechanism
	Dial     DialFunc
}

// A Client is the connections of one consumer or producer.
type Client struct {
	transport *kafka.Transport
	bootstrap net.Addr
	topics    []string
	timeout   time.Duration
	open      context.Context
	close     context.CancelFunc

	mu       sync.Mutex
	layout   Layout
	layoutAt time.Time
	brokers  []int32 // from the latest metadata
	anyOne   int32   // where AnyBroker goes
}

// New returns a client for topics whose requests time out after timeout. It
// connects when it is first used.
func New(cfg Config, topics []string, timeout time.Duration) *Client {
	open, cancel := context.WithCancel(context.Background())
	return &Client{
		transport: &kafka.Transport{
			Dial: cfg.dialUntil(open), ClientID: cfg.ClientID, SASL: cfg.SASL,
			// The Transport learns broker addresses on this period, and only so.
			MetadataTTL: 3 * time.Second, MetadataTopics: topics,
			Context: open,
		},
		bootstrap: kafka.TCP(cfg.Brokers...),
		topics:    topics, timeout: timeout, open: open, close: cancel, anyOne: AnyBroker,
	}
}

// Close closes every connection and fails every request, now and later.
func (c *Client) Close() {
	c.close()
	c.transport.CloseIdleConnections()
}

// A Call is a request and where it goes.
type Call struct {
	Broker  int32
	Request protocol.Message
	// MaxVersion, if positive, caps the negotiated version. Responses are read
	// in the fixed-width encoding, so it must exclude the flexible versions.
	MaxVersion int16
	// Wait is how long the broker may hold the request, on top of the timeout.
	Wait time.Duration
}

// Do sends a call and decodes the response into a struct with kafka-go's tags.
func Do[T any](ctx context.Context, c *Client, call Call) (T, error) {
	return Stream(ctx, c, call, func(r *wire.Reader, version int16) (response T, err error) {
		if r.Left() > maxResponse {
			return response, fmt.Errorf("a response of %d bytes is over the limit of %d", r.Left(), maxResponse)
		}
		body := make([]byte, r.Left())
		if r.Fill(body); r.Err() != nil {
			return response, r.Err()
		}
		err = protocol.Unmarshal(body, version, &response)
		return response, err
	})
}

// Stream sends a call and has read consume the response from the connection.
// If ctx ends first, read may still run after Stream has returned.
func Stream[T any](ctx context.Context, c *Client, call Call, read func(r *wire.Reader, version int16) (T, error)) (T, error) {
	var zero T
	if c.open.Err() != nil {
		return zero, net.ErrClosed
	}
	anyWillDo := call.Broker == AnyBroker
	if anyWillDo {
		c.mu.Lock()
		call.Broker = c.anyOne
		c.mu.Unlock()
	}
	bounded, cancel := context.WithTimeout(ctx, call.Wait+c.timeout)
	defer cancel()
	response, err := c.transport.RoundTrip(bounded, c.bootstrap, &exchange[T]{call: call, clientID: c.transport.ClientID, read: read})
	if c.open.Err() != nil {
		c.Close() // a request that raced with Close has opened a new pool
	}
	if err != nil && anyWillDo && ctx.Err() == nil {
		c.passOver(call.Broker)
	}
	if errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.EOF) {
		err = fmt.Errorf("the broker closed the connection (if it always does, check TLS and SASL): %w", err)
	}
	if err != nil {
		return zero, fmt.Errorf("%v request: %w", call.Request.ApiKey(), err)
	}
	return response.(*exchange[T]).result, nil
}

// passOver moves AnyBroker on from one that has failed: through the known
// brokers, and then back to the bootstrap addresses.
func (c *Client) passOver(failed int32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.anyOne != failed {
		return
	}
	if next := slices.Index(c.brokers, failed) + 1; next < len(c.brokers) {
		c.anyOne = c.brokers[next]
	} else {
		c.anyOne = AnyBroker
	}
}

// An exchange is both the request and the response that the Transport sees.
type exchange[T any] struct {
	call     Call
	clientID string
	read     func(*wire.Reader, int16) (T, error)
	version  int16
	result   T
}

func (e *exchange[T]) ApiKey() protocol.ApiKey { return e.call.Request.ApiKey() } //nolint:revive // protocol.Message's spelling

func (e *exchange[T]) Broker(protocol.Cluster) (protocol.Broker, error) {
	return protocol.Broker{ID: e.call.Broker}, nil
}

func (e *exchange[T]) Required(versions map[protocol.ApiKey]int16) bool {
	if e.version = versions[e.ApiKey()]; e.call.MaxVersion > 0 {
		e.version = min(e.version, e.call.MaxVersion)
	}
	return true
}

func (e *exchange[T]) RawExchange(conn io.ReadWriter) (protocol.Message, error) {
	// A connection carries one request at a time and is dropped after any error,
	// so a fixed id is enough to notice a stream that is out of step.
	const correlationID = 0x6b716221
	if prepared, ok := e.call.Request.(protocol.PreparedMessage); ok {
		prepared.Prepare(e.version)
	}
	if err := protocol.WriteRequest(conn, e.version, correlationID, e.clientID, e.call.Request); err != nil {
		return nil, err
	}
	head := wire.NewReader(conn, 8)
	size, id := head.Int32(), head.Int32()
	if head.Err() != nil {
		return nil, head.Err()
	}
	if size < 4 || id != correlationID {
		return nil, errors.New("the answer is not a Kafka response to this request")
	}
	body := wire.NewReader(conn, int(size)-4)
	var err error
	if e.result, err = e.read(body, e.version); err != nil {
		return nil, err
	}
	body.Skip(body.Left())
	return e, body.Err()
}

// Err turns an error code of a response into an error.
func Err(code int16) error {
	if code == 0 {
		return nil
	}
	return kafka.Error(code)
}
