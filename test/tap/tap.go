// Package tap relays one consumer's connections, records its assignments and
// commits for package check, and injects network faults.
package tap

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/test/check"
)

// A Fault is what happens to one request. The zero value is none.
type Fault struct {
	Hold         <-chan struct{} // keep the request until this is closed
	Delay        time.Duration   // and then for this long
	DropRequest  bool
	DropResponse bool
	Silence      bool                // answer nothing more on this connection, and keep it open
	Cut          bool                // close the connection instead
	CutAfter     bool                // close it once the broker has answered
	Rate         int                 // bytes a second at which the response arrives
	Refuse       int16               // answer a commit with this error code
	Rewrite      func(body []byte)   // change the response
	Answer       func(kmsg.Response) // fill in a response instead of the broker
}

// A Tap is safe for concurrent use.
type Tap struct {
	// Before, if set, is called before anything is recorded.
	Before func()
	// Cuts, if set, has logs appear truncated.
	Cuts *Cuts
	// Stale, if set, may have one broker answer with what it last heard.
	Stale *Stale
	// RefuseLate refuses, as Kafka does, a commit that was delayed past a hand-over.
	RefuseLate bool
	// MaxMetadata, if set, is the broker's offset.metadata.max.bytes.
	MaxMetadata int

	consumer string
	history  *check.History
	dial     func(ctx context.Context, network, address string) (net.Conn, error)
	faults   atomic.Pointer[func(kmsg.Key) Fault]
	counts   [kmsg.MaxKey + 1]atomic.Int64
	open     context.Context
	close    context.CancelFunc
	relays   sync.WaitGroup
	names    sync.Map // of topics, by id
	topics   sync.Map // the names that the consumer has asked about

	synced     sync.Map // the last generation of each eager member
	renumbered sync.Map // the generation that a member was in when it tried another

	incremental atomic.Bool // the consumer is Cooperative or ServerSide

	mu      sync.Mutex
	owned   map[string][]check.Partition // by member
	cutting context.Context
	cut     context.CancelFunc
}

// New returns a tap that reaches brokers through dial.
func New(consumer string, history *check.History, dial func(ctx context.Context, network, address string) (net.Conn, error)) *Tap {
	t := &Tap{consumer: consumer, history: history, dial: dial, owned: map[string][]check.Partition{}}
	t.open, t.close = context.WithCancel(context.Background())
	t.cutting, t.cut = context.WithCancel(t.open)
	return t
}

// Inject has choose decide the fault of each request from now on; nil for none.
func (t *Tap) Inject(choose func(kmsg.Key) Fault) { t.faults.Store(&choose) }

// On injects one fault into every request of one kind.
func (t *Tap) On(key kmsg.Key, fault Fault) {
	t.Inject(func(k kmsg.Key) Fault {
		if k == key {
			return fault
		}
		return Fault{}
	})
}

// Count returns how many requests of a kind the consumer has sent.
func (t *Tap) Count(key kmsg.Key) int { return int(t.counts[key].Load()) }

// Cut closes the connections that are open.
func (t *Tap) Cut() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cut()
	t.cutting, t.cut = context.WithCancel(t.open)
}

// Close cuts the consumer off for good, and waits for the relays.
func (t *Tap) Close() {
	t.mu.Lock()
	t.close()
	t.mu.Unlock()
	t.relays.Wait()
}

// Dial is a KafkaConfig.Dial.
func (t *Tap) Dial(ctx context.Context, _, address string) (net.Conn, error) {
	near, far := net.Pipe()
	return near, t.Relay(ctx, far, address)
}

// Relay connects client to the broker at address, and takes ownership of it.
func (t *Tap) Relay(ctx context.Context, client net.Conn, address string) error {
	broker, err := t.dial(ctx, "tcp", address)
	if err != nil {
		_ = client.Close()
		return err
	}
	hangUp := func() { _, _ = client.Close(), broker.Close() }
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.open.Err() != nil {
		hangUp()
		return net.ErrClosed
	}
	// A cut spares the broker's side, so that the answer to a commit is still recorded.
	untieClient := context.AfterFunc(t.cutting, func() { _ = client.Close() })
	untieBoth := context.AfterFunc(t.open, hangUp)
	t.relays.Go(func() {
		defer untieClient()
		defer untieBoth()
		defer hangUp()
		for t.exchange(client, broker, address) {
		}
	})
	return nil
}

// exchange relays one request and its response. A broker too takes one at a time.
func (t *Tap) exchange(client, broker net.Conn, address string) bool {
	frame, err := readFrame(client)
	if err != nil {
		return false
	}
	key := kmsg.Key(binary.BigEndian.Uint16(frame[4:]))
	t.counts[key].Add(1)
	var fault Fault
	if choose := t.faults.Load(); choose != nil && *choose != nil {
		fault = (*choose)(key)
	}
	if fault.Silence {
		_, _ = io.Copy(io.Discard, client) // until either side hangs up
		return false
	}
	if answer := t.Stale.answer(address, key, frame); answer != nil {
		fault = Fault{Answer: answer, Delay: staleDelay}
	}
	if answer := t.tooLarge(key, frame); answer != nil {
		fault.Answer = answer
	}
	observe := t.watch(key, frame)
	if fault.Cut || !t.wait(fault) {
		return false
	}
	if fault.Delay > 0 && t.late(key, frame) {
		fault.Refuse = kerr.StaleMemberEpoch.Code
	}
	var response []byte
	switch {
	case fault.DropRequest:
		return true
	case fault.Refuse != 0 || fault.Answer != nil:
		response = forge(frame, fault)
	default:
		if _, err := broker.Write(t.physical(key, frame)); err != nil {
			return false
		}
		response, err = readFrame(broker)
		if err != nil {
			return false
		}
		response = t.logical(key, frame, response)
		t.Stale.remember(key, frame, response)
	}
	observe(response)
	if fault.CutAfter {
		return false
	}
	if fault.Rewrite != nil {
		fault.Rewrite(response[8:])
	}
	if fault.DropResponse {
		return true
	}
	if fault.Rate > 0 {
		return trickle(client, response, fault.Rate)
	}
	_, err = client.Write(response)
	return err == nil
}

func trickle(client net.Conn, response []byte, rate int) bool {
	for piece := range slices.Chunk(response, rate/10) {
		time.Sleep(100 * time.Millisecond)
		if _, err := client.Write(piece); err != nil {
			return false
		}
	}
	return true
}

// SilenceNext has the next connection that carries a request of one of these kinds go silent for good.
func (t *Tap) SilenceNext(keys ...kmsg.Key) {
	var struck atomic.Bool
	t.Inject(func(key kmsg.Key) Fault { return Fault{Silence: slices.Contains(keys, key) && !struck.Swap(true)} })
}

func (t *Tap) wait(fault Fault) bool {
	if fault.Hold != nil {
		select {
		case <-fault.Hold:
		case <-t.open.Done():
		}
	}
	if fault.Delay > 0 {
		select {
		case <-time.After(fault.Delay):
		case <-t.open.Done():
		}
	}
	return t.open.Err() == nil
}

func readFrame(r io.Reader) ([]byte, error) {
	var size [4]byte
	if _, err := io.ReadFull(r, size[:]); err != nil {
		return nil, err
	}
	frame := append(size[:], make([]byte, binary.BigEndian.Uint32(size[:]))...)
	_, err := io.ReadFull(r, frame[4:])
	return frame, err
}
