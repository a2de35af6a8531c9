// Package cluster sends requests to brokers. franz-go supplies the connections,
// logins, version negotiation and protocol types.
//
// A franz-go client has one queue for each broker, in which a throttled fetch or a
// slow commit would hold up the heartbeats. So each ConnPool has clients of its own,
// one for each address, and they share one view of the cluster.
package cluster

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/kqbatch/kqbatch/internal/record"
)

// AnyBroker sends a request to the broker whose turn it is to give the metadata: see source.go.
const AnyBroker = -1

// maxResponse limits every response but a fetch's.
const maxResponse = 64 << 20

// maxTransfer ends a response that only trickles.
const maxTransfer = 10 * time.Minute

// ErrUnsupported says that a broker does not have a kind of request.
var ErrUnsupported = errors.New("the broker does not support it")

// versions caps the requests whose later versions have another shape, or duties
// that we do not take on.
var versions = func() *kversion.Versions {
	v := kversion.Stable()
	for key, most := range map[kmsg.Key]int16{kmsg.Produce: 12, kmsg.OffsetFetch: 7, kmsg.FindCoordinator: 3, kmsg.JoinGroup: 5, kmsg.SyncGroup: 3} {
		v.SetMaxKeyVersion(key.Int16(), most)
	}
	return v
}()

// A Client is the connections of one consumer or producer.
type Client struct {
	*ConnPool // for metadata and offsets

	cfg     Config
	topics  []string
	match   func(topic string) bool // nil unless it discovers more
	timeout time.Duration
	open    context.Context
	close   context.CancelFunc

	mu         sync.Mutex
	clients    map[route]*endpoint
	metadata   Metadata
	metadataAt time.Time // when it was asked for
	matched    []string
	listedAt   time.Time
	addresses  map[int32]string // of the brokers
	source     source
	clusterID  string
}

// A ConnPool is connections whose requests wait for no other pool's.
type ConnPool struct {
	client   *Client
	transfer time.Duration // that a call may take beyond its timeout, while bytes keep coming
	maxBytes int32
	memory   *record.Memory // for the responses to fetches; nil unless it is a bulk pool
}

type route struct {
	pool    *ConnPool
	address string
	broker  int32 // only in a bulk pool: brokers may share an address, and each has a fetch in flight
}

// An endpoint is the connections of one route.
type endpoint struct {
	*kgo.Client
	handover handover
}

// New returns a client for topics whose requests time out after timeout. It
// connects when it is first used.
func New(cfg Config, topics []string, timeout time.Duration) *Client {
	c := &Client{cfg: cfg, topics: topics, timeout: timeout, clients: map[route]*endpoint{}, addresses: map[int32]string{}}
	c.open, c.close = context.WithCancel(context.Background())
	c.ConnPool = c.NewPool()
	c.source = source{shunned: map[string]time.Time{}, seed: maphash.MakeSeed(), since: time.Now()}
	if len(cfg.Brokers) > 0 {
		c.source.address = cfg.Brokers[0]
	}
	return c
}

// NewPool returns a pool for small requests.
func (c *Client) NewPool() *ConnPool { return &ConnPool{client: c, maxBytes: maxResponse} }

// NewBulkPool returns a pool for fetches of up to maxBytes, whose calls time out only on silence.
func (c *Client) NewBulkPool(maxBytes int, memory *record.Memory) *ConnPool {
	return &ConnPool{client: c, transfer: maxTransfer, maxBytes: int32(min(maxBytes, 1<<30)), memory: memory}
}

// Timeout returns the time for which a broker may be silent.
func (c *Client) Timeout() time.Duration { return c.timeout }

// Close closes every connection and fails every request, now and later.
func (c *Client) Close() {
	c.close()
	c.hangUp(func(string) bool { return true })
}

func (c *Client) hangUp(chosen func(address string) bool) {
	var closing []*endpoint
	c.mu.Lock()
	for r, client := range c.clients {
		if chosen(r.address) {
			closing = append(closing, client)
			delete(c.clients, r)
		}
	}
	c.mu.Unlock()
	for _, client := range closing {
		client.Close()
	}
}

// A Call is a request and where it goes.
type Call struct {
	Broker  int32
	Request kmsg.Request
	// Wait is how long the broker may hold the request, on top of the timeout.
	Wait time.Duration
}

// Do makes one attempt at a call, whose response must be a T.
func Do[T kmsg.Response](ctx context.Context, pool *ConnPool, call Call) (T, error) {
	response, _, err := do[T](ctx, pool, call)
	return response, err
}

// do also says where the call went.
func do[T kmsg.Response](ctx context.Context, pool *ConnPool, call Call) (response T, address string, err error) {
	c := pool.client
	to, address, err := pool.connect(call.Broker)
	if err == nil {
		if fetch, ok := call.Request.(*fetchRequest); ok {
			fetch.handover = &to.handover
		}
		bounded, cancel := context.WithTimeout(ctx, call.Wait+c.timeout+pool.transfer)
		defer cancel()
		var answer kmsg.Response
		answer, err = to.SeedBrokers()[0].Request(bounded, call.Request)
		if err == nil {
			return answer.(T), address, nil
		}
	}
	if ctx.Err() == nil {
		c.mu.Lock()
		c.passOver(address)
		c.mu.Unlock()
	}
	return response, address, fmt.Errorf("%s request: %w", kmsg.NameForKey(call.Request.Key()), Translate(err))
}

func (l *ConnPool) connect(broker int32) (_ *endpoint, address string, err error) {
	c := l.client
	c.mu.Lock()
	defer c.mu.Unlock()
	address = c.addresses[broker]
	if broker == AnyBroker {
		address = c.source.address
	}
	r := route{pool: l, address: address}
	if l.memory != nil {
		r.broker = broker
	}
	switch {
	case c.open.Err() != nil:
		return nil, "", net.ErrClosed
	case address == "":
		return nil, "", kafka.BrokerNotAvailable
	case c.clients[r] == nil:
		to, err := l.newEndpoint(address)
		if err != nil {
			return nil, "", err
		}
		c.clients[r] = to
	}
	return c.clients[r], address, nil
}

func (l *ConnPool) newEndpoint(address string) (to *endpoint, err error) {
	c := l.client
	to = &endpoint{}
	cfg := c.cfg
	if l.memory != nil {
		cfg.wrap = func(conn net.Conn) net.Conn { return &fetchSocket{Conn: conn, pool: l, handover: &to.handover} }
	}
	to.Client, err = kgo.NewClient(append(cfg.Options(c.open, c.timeout),
		kgo.SeedBrokers(address), kgo.RequestTimeoutOverhead(c.timeout), kgo.FetchMaxBytes(1), kgo.BrokerMaxReadBytes(l.maxBytes), kgo.MetadataMaxAge(time.Hour))...)
	return to, err
}

// Locate notes the address of a broker.
func (c *Client) Locate(broker int32, host string, port int32) {
	address := net.JoinHostPort(host, fmt.Sprint(port))
	c.mu.Lock()
	former := c.addresses[broker]
	c.addresses[broker] = address
	gone := former != "" && former != c.source.address && !slices.Contains(slices.Collect(maps.Values(c.addresses)), former)
	c.mu.Unlock()
	if gone {
		c.hangUp(func(address string) bool { return address == former })
	}
}
