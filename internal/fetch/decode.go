package fetch

import (
	"context"
	"time"

	"github.com/kqbatch/kqbatch/internal/record"
)

// corruptPause is how long a partition waits before a batch that could not be
// decoded is fetched again.
const corruptPause = 500 * time.Millisecond

func (f *Fetcher) decode(ctx context.Context) {
	decoder := record.NewDecoder(f.cfg.BatchLimit)
	for {
		p, item, stream, from := f.nextTurn(ctx)
		if p == nil {
			return
		}
		block, err := item.reset, error(nil)
		if block == nil {
			block, err = decoder.Decode(item.chunk, from)
		}
		if err != nil {
			f.log.Retrying("a record batch is corrupt; its partition waits there", err)
		}
		block.Stream = stream
		reached := block.Span.To // the block is the worker's once it is sent
		if block.Reset || reached > from {
			select {
			case f.blocks <- block:
			case <-ctx.Done():
				return
			}
		}
		f.endTurn(ctx, p, stream, reached, err)
	}
}

// nextTurn waits for a partition to decode. It returns nil when ctx ends.
func (f *Fetcher) nextTurn(ctx context.Context) (p *partition, item queued, stream uint64, from int64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for ctx.Err() == nil {
		if len(f.turns) == 0 {
			f.canDecode.Wait()
			continue
		}
		p, f.turns = f.turns[0], f.turns[1:]
		if p.inTurn = false; p.decodable() {
			p.decoding = true
			return p, p.queue[0], p.stream, p.decodeAt
		}
	}
	return nil, queued{}, 0, 0
}

func (f *Fetcher) endTurn(ctx context.Context, p *partition, stream uint64, reached int64, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	defer f.offer(p)
	if p.decoding = false; ctx.Err() != nil || stream != p.stream {
		return
	}
	p.decodeAt = reached
	p.decodeFault.Observe(time.Now(), err)
	switch chunk := p.queue[0].chunk; {
	case err != nil: // never skip: what follows was located by a header that is now in doubt
		p.queue, p.bytes, p.fetchAt = nil, 0, reached
		f.rest(p, corruptPause)
	case chunk == nil:
		p.queue = p.queue[1:]
	case chunk.Done():
		p.queue[0] = queued{}
		p.queue, p.bytes = p.queue[1:], p.bytes-chunk.Size()
	}
	f.canFetch.Broadcast()
}
