package kqbatch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/call"
	"github.com/kqbatch/kqbatch/internal/produce"
	"github.com/kqbatch/kqbatch/internal/record"
)

// queueBytes bounds the memory of what has been pushed and not yet delivered.
const queueBytes = 32 << 20

// A pushed is a message in the queue.
type pushed struct {
	value   []byte
	headers []kafka.Header
	done    func(error) // tells the call that pushed it
}

func (m pushed) weight() int64 {
	bytes := len(m.value) + record.MessageSize
	for _, h := range m.headers {
		bytes += len(h.Key) + len(h.Value)
	}
	return int64(bytes)
}

// Push queues v, as JSON with no key, to be sent in the background, and retried until Close.
//
// If ctx is that of a processor, an error handler or a dead-letter function, or derives from it,
// that call's messages are not settled until v is stored. If v cannot be, the call has failed.
//
// Push waits, until ctx ends, only while 32 MiB are queued. It returns and logs
// why v was not queued. A later failure is logged, and reported by Close.
func (p *Producer) Push(ctx context.Context, v any) error {
	done := func(error) {}
	if c, ok := call.From(ctx); ok {
		done = c.Pushes.Add()
	}
	err := p.push(ctx, v, done)
	if err != nil {
		done(err)
		p.log.Retrying("a pushed message was refused", err)
	}
	return err
}

func (p *Producer) push(ctx context.Context, v any, done func(error)) error {
	if err := p.enter(); err != nil {
		return err
	}
	defer p.calls.Done()
	value, err := json.Marshal(v)
	if err != nil {
		return Permanent(fmt.Errorf("kqbatch: Push: %w", err))
	}
	m := pushed{value, p.headersOf(ctx), done}
	if m.weight() > queueBytes {
		return Permanent(fmt.Errorf("kqbatch: Push: the JSON is %d bytes; want less than the queue's %d", len(value), queueBytes))
	}
	if !p.room.TryAcquire(m.weight()) {
		if err := p.room.Acquire(ctx, m.weight()); err != nil {
			return fmt.Errorf("kqbatch: Push: the queue is full: %w", err)
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.queue = append(p.queue, m)
	if !p.flushing {
		p.flushing = true
		p.calls.Go(p.flush)
	}
	return nil
}

// flush sends the queue until it is empty. What is pushed meanwhile forms the next batch.
func (p *Producer) flush() {
	for {
		p.mu.Lock()
		queue := p.queue
		outage := p.outage
		p.queue = nil
		p.flushing = len(queue) > 0
		p.mu.Unlock()
		if len(queue) == 0 {
			return
		}
		if outage != nil { // Close need not wait as long again for each batch
			for _, m := range queue {
				p.finish(m, outage)
			}
			continue
		}
		msgs := make([]kafka.Message, len(queue))
		for i, m := range queue {
			msgs[i].Value = m.value
			msgs[i].Headers = m.headers
		}
		for i, err := range p.sender.SendUntil(context.Background(), p.closing, msgs) {
			p.finish(queue[i], err)
		}
	}
}

// finish takes a message out of the queue, as stored or lost.
func (p *Producer) finish(m pushed, err error) {
	defer p.room.Release(m.weight())
	if err == nil {
		m.done(nil)
		return
	}
	lost := deliveryError(p.topic, err)
	m.done(fmt.Errorf("kqbatch: a pushed message was not delivered: %w", lost))
	p.log.Retrying("pushed messages were not delivered", err)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lost++
	if p.cause == nil {
		p.cause = lost
	}
	if errors.Is(err, produce.ErrNoProgress) {
		p.outage = err
	}
}
