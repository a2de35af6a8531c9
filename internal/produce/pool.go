package produce

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"
	"golang.org/x/sync/semaphore"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/logs"
)

const (
	// maxSends bounds the calls at work, and so the connections to each broker.
	maxSends = 16
	// After maxIDRefusals in a row, messages go without a producer id for anonymousTime.
	maxIDRefusals = 3
	anonymousTime = time.Minute
)

var errClosed = errors.New("the producer is closed")

// A kind is what a client is set up for.
type kind struct {
	alone     bool // one message of any size, with gzip
	anonymous bool // no producer id, and so no idempotence
}

// A pool lends clients.
type pool struct {
	cfg      cluster.Config
	topic    string
	log      *logs.Logger
	slots    *semaphore.Weighted
	progress progress // of any delivery
	open     context.Context
	end      context.CancelFunc

	mu             sync.Mutex
	idle           map[kind][]*client
	idRefusals     int
	anonymousUntil time.Time
}

func newPool(cfg cluster.Config, topic string, log *logs.Logger) *pool {
	p := &pool{cfg: cfg, topic: topic, log: log, slots: semaphore.NewWeighted(maxSends), idle: map[kind][]*client{}}
	p.open, p.end = context.WithCancel(context.Background())
	p.progress.note()
	return p
}

// send makes one attempt at the chosen messages, and returns an error for each or one for all.
func (p *pool) send(ctx context.Context, alone bool, msgs []kafka.Message, chosen []int, progress *progress) ([]error, error) {
	c, err := p.borrow(alone)
	if err != nil {
		return nil, err
	}
	errs, reusable := c.send(ctx, msgs, chosen, progress)
	if c.refusedID() {
		c.close()
		return nil, p.noteIDRefusal(errs[0])
	}
	if !reusable || !p.giveBack(c) {
		c.close()
	}
	return errs, nil
}

func (p *pool) borrow(alone bool) (*client, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.open.Err() != nil {
		return nil, errClosed
	}
	k := kind{alone: alone, anonymous: time.Now().Before(p.anonymousUntil)}
	idle := p.idle[k]
	if len(idle) == 0 {
		return p.newClient(k)
	}
	p.idle[k] = idle[:len(idle)-1]
	return idle[len(idle)-1], nil
}

func (p *pool) giveBack(c *client) (kept bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.open.Err() != nil {
		return false
	}
	if !c.kind.anonymous {
		p.idRefusals = 0
	}
	p.idle[c.kind] = append(p.idle[c.kind], c)
	return true
}

// noteIDRefusal returns an error that has the attempt made again.
func (p *pool) noteIDRefusal(cause error) error {
	p.mu.Lock()
	p.idRefusals++
	lasting := p.idRefusals >= maxIDRefusals
	if lasting {
		p.anonymousUntil = time.Now().Add(anonymousTime)
	}
	p.mu.Unlock()
	if lasting {
		p.log.Seldom("the brokers refuse a producer id, so for a minute a retry may store a message twice", "error", cause)
	}
	return fmt.Errorf("asking for a producer id: %v", cause) //nolint:errorlint // its code must not end the delivery
}

func (p *pool) close() {
	p.mu.Lock()
	p.end()
	idle := p.idle
	p.idle = nil
	p.mu.Unlock()
	for _, clients := range idle {
		for _, c := range clients {
			c.close()
		}
	}
}
