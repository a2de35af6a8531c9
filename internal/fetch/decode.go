package fetch

import (
	"context"
	"errors"
	"time"

	"github.com/kqbatch/kqbatch/internal/record"
)

// corruptPause is how long a partition waits before a batch that could not be
// decoded is fetched again.
const corruptPause = 500 * time.Millisecond

// roomPause is how often a large record batch looks for room.
const roomPause = 20 * time.Millisecond

func (f *Fetcher) decode(ctx context.Context) {
	decoder := record.NewDecoder(f.cfg.BatchLimit)
	decoder.Memory = f.cfg.Memory
	for {
		p, t := f.nextTurn(ctx)
		if p == nil {
			return
		}
		block := t.reset
		var err error
		if block == nil {
			decoder.Urgent = t.urgent
			block, err = decoder.Decode(t.chunk, t.at)
		}
		if err != nil && !errors.Is(err, record.ErrNoRoom) {
			f.log.Retrying("a record batch is corrupt; its partition waits there", err)
		}
		block.Stream = t.stream
		block.Trickle = t.trickle
		reached := block.Span.To // the block is the worker's once it is sent
		if block.Reset || reached > t.at {
			select {
			case f.blocks <- block:
			case <-ctx.Done():
				block.Release(false)
				return
			}
		}
		f.endTurn(ctx, p, t.stream, reached, err)
	}
}

// A turn is what a decoder needs of a partition, copied under the lock.
type turn struct {
	queued
	stream  uint64
	at      int64
	trickle bool
	urgent  bool
}

// nextTurn waits for a partition to decode. It returns nil when ctx ends.
func (f *Fetcher) nextTurn(ctx context.Context) (p *partition, t turn) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for ctx.Err() == nil {
		if len(f.turns) == 0 {
			f.canDecode.Wait()
			continue
		}
		p = f.turns[0]
		f.turns = f.turns[1:]
		p.inTurn = false
		if p.decodable() {
			f.sequence++
			p.lastTurn = f.sequence
			p.decoding = true
			return p, turn{p.queue[0], p.stream, p.decodeAt, !p.wanted, p.urgent}
		}
	}
	return nil, turn{}
}

func (f *Fetcher) endTurn(ctx context.Context, p *partition, stream uint64, reached int64, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	defer f.scheduleDecode(p)
	p.decoding = false
	if ctx.Err() != nil || stream != p.stream {
		return
	}
	if reached > p.decodeAt {
		p.unreadSince = time.Now()
	}
	p.decodeAt = reached
	if errors.Is(err, record.ErrNoRoom) {
		p.decoding = true // so that no decoder takes it for a moment
		err = nil
		time.AfterFunc(roomPause, func() {
			f.mu.Lock()
			defer f.mu.Unlock()
			p.decoding = false
			f.scheduleDecode(p)
		})
	}
	p.decodeFault.Observe(time.Now(), err)
	switch chunk := p.queue[0].chunk; {
	case p.replaced && chunk != nil: // only the reset behind it still counts
		p.queue = p.queue[len(p.queue)-1:]
		p.bytes = 0
	case err != nil: // never skip: what follows was located by a header that is now in doubt
		p.queue = nil
		p.bytes = 0
		p.fetchAt = reached
		f.backOff(p, corruptPause)
	case chunk == nil:
		p.queue = p.queue[1:]
	case chunk.Done():
		p.zeroCopy = time.Since(p.queue[0].arrived) < zeroCopyTime
		p.queue[0] = queued{}
		p.queue = p.queue[1:]
		p.bytes -= chunk.Size()
	}
	f.canFetch.Broadcast()
}
