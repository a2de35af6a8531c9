// Package cluster sends requests to brokers. franz-go supplies the connections,
// logins, version negotiation and protocol types.
//
// A franz-go client has one queue for each broker, in which a throttled fetch or a
// slow commit would hold up the heartbeats. So each Lane has clients of its own,
// one for each address, and they share one view of the cluster.
package cluster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
)

// AnyBroker sends a request to a bootstrap broker or, after those have failed,
// to one that the metadata has named.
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
	*Lane // for metadata and offsets

	cfg     Config
	topics  []string
	match   func(topic string) bool // nil unless it discovers more
	timeout time.Duration
	open    context.Context
	close   context.CancelFunc

	mu        sync.Mutex
	clients   map[route]*kgo.Client
	layout    Layout
	layoutAt  time.Time // when it was asked for
	matched   []string
	listedAt  time.Time
	addresses map[int32]string // of the brokers
	anyOne    string           // where AnyBroker goes
}

// A Lane is connections whose requests wait for no other lane's.
type Lane struct {
	client   *Client
	transfer time.Duration // that a call may take beyond its timeout, while bytes keep coming
	maxBytes int32
}

type route struct {
	lane    *Lane
	address string
}

// New returns a client for topics whose requests time out after timeout. It
// connects when it is first used.
func New(cfg Config, topics []string, timeout time.Duration) *Client {
	c := &Client{cfg: cfg, topics: topics, timeout: timeout, clients: map[route]*kgo.Client{}, addresses: map[int32]string{}}
	c.open, c.close = context.WithCancel(context.Background())
	if c.Lane = c.NewLane(); len(cfg.Brokers) > 0 {
		c.anyOne = cfg.Brokers[0]
	}
	return c
}

// NewLane returns a lane for small requests.
func (c *Client) NewLane() *Lane { return &Lane{client: c, maxBytes: maxResponse} }

// NewBulkLane returns a lane for responses of up to maxBytes, whose calls time out only on silence.
func (c *Client) NewBulkLane(maxBytes int) *Lane {
	return &Lane{client: c, transfer: maxTransfer, maxBytes: int32(min(maxBytes, 1<<30))}
}

// Timeout returns the time for which a broker may be silent.
func (c *Client) Timeout() time.Duration { return c.timeout }

// Close closes every connection and fails every request, now and later.
func (c *Client) Close() {
	c.close()
	c.hangUp(func(string) bool { return true })
}

func (c *Client) hangUp(chosen func(address string) bool) {
	var closing []*kgo.Client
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
func Do[T kmsg.Response](ctx context.Context, lane *Lane, call Call) (response T, err error) {
	c := lane.client
	broker, address, err := lane.connect(call.Broker)
	if err == nil {
		bounded, cancel := context.WithTimeout(ctx, call.Wait+c.timeout+lane.transfer)
		defer cancel()
		var answer kmsg.Response
		if answer, err = broker.Request(bounded, call.Request); err == nil {
			return answer.(T), nil
		}
	}
	if ctx.Err() == nil {
		c.passOver(address)
	}
	return response, fmt.Errorf("%s request: %w", kmsg.NameForKey(call.Request.Key()), Translate(err))
}

func (l *Lane) connect(broker int32) (_ *kgo.Broker, address string, err error) {
	c := l.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if address = c.addresses[broker]; broker == AnyBroker {
		address = c.anyOne
	}
	switch r := (route{l, address}); {
	case c.open.Err() != nil:
		return nil, "", net.ErrClosed
	case address == "":
		return nil, "", kafka.BrokerNotAvailable
	case c.clients[r] == nil:
		client, err := kgo.NewClient(append(c.cfg.options(c.open, c.timeout), kgo.SeedBrokers(address), kgo.MaxVersions(versions),
			kgo.RequestTimeoutOverhead(c.timeout), kgo.FetchMaxBytes(1), kgo.BrokerMaxReadBytes(l.maxBytes), kgo.DisableClientMetrics(), kgo.MetadataMaxAge(time.Hour))...)
		if err != nil {
			return nil, "", err
		}
		c.clients[r] = client
	}
	return c.clients[route{l, address}].SeedBrokers()[0], address, nil
}

// passOver moves AnyBroker on from an address that has failed: through the
// bootstrap addresses and the known brokers, round and round.
func (c *Client) passOver(failed string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.anyOne != failed || failed == "" {
		return
	}
	all := append(slices.Collect(maps.Values(c.addresses)), c.cfg.Brokers...)
	slices.Sort(all)
	all = slices.Compact(all)
	c.anyOne = all[(slices.Index(all, failed)+1)%len(all)]
}

// Distrust has another broker give the metadata. One that is cut off from the
// controller goes on answering, with what it last heard.
func (c *Client) Distrust() {
	c.mu.Lock()
	current := c.anyOne
	c.mu.Unlock()
	c.passOver(current)
}

// Locate notes the address of a broker.
func (c *Client) Locate(broker int32, host string, port int32) {
	address := net.JoinHostPort(host, fmt.Sprint(port))
	c.mu.Lock()
	former := c.addresses[broker]
	c.addresses[broker] = address
	gone := former != "" && former != c.anyOne && !slices.Contains(slices.Collect(maps.Values(c.addresses)), former)
	c.mu.Unlock()
	if gone {
		c.hangUp(func(address string) bool { return address == former })
	}
}
