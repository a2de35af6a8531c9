package buffer

import (
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

var now = time.Unix(1e9, 0)

// A log is the naive model of a partition. The key of each message is its offset modulo keys.
type log struct {
	*Partition
	credit   source.FetchCredit
	fetched  int64          // where its stream has got to
	uncut    map[int64]bool // received
	cut      map[int64]bool // at some time
	released map[int64]bool
}

type world struct {
	*Buffer
	keys   int64
	logs   []*log
	parts  []*out
	blocks map[*record.Block]bool // that are not freed
}

// An out is a part, and its messages that are not released.
type out struct {
	Part
	log  *log
	left []Run
}

func newWorld(cfg Config, partitions int, keys int64) *world {
	w := &world{Buffer: New(cfg), keys: keys, blocks: map[*record.Block]bool{}}
	for id := range int32(partitions) {
		p := w.Open(source.Position{Partition: record.Partition{ID: id}}, NoEnd)
		w.logs = append(w.logs, &log{Partition: p, uncut: map[int64]bool{}, cut: map[int64]bool{}, released: map[int64]bool{}})
	}
	return w
}

func hash(key []byte) uint64 { return (uint64(key[0])<<8 | uint64(key[1])) << 1 }

func (w *world) fetch(l *log, n int64) {
	if !l.credit.Wanted {
		return
	}
	var msgs []kafka.Message
	for offset := l.fetched; offset < l.fetched+n; offset++ {
		key := offset % w.keys
		msgs = append(msgs, kafka.Message{Offset: offset, Key: []byte{byte(key >> 8), byte(key)}, Value: make([]byte, 100)})
		l.uncut[offset] = true
	}
	fetched := record.BlockOf(l.id, l.fetched, msgs)
	l.fetched += n
	w.blocks[fetched] = true
	w.Add(now, l.Partition, fetched)
}

// advance admits, and takes the effects.
func (w *world) advance() {
	w.Admit(now, &Admission{})
	effects := w.Effects()
	for _, credit := range effects.Credits {
		l := w.logs[credit.Partition.ID]
		if credit.Stream != l.credit.Stream {
			l.fetched = credit.From
			maps.DeleteFunc(l.uncut, func(offset int64, _ bool) bool { return offset >= credit.From })
		}
		l.credit = credit
	}
	for _, freed := range effects.Freed {
		delete(w.blocks, freed)
		freed.Release(true)
	}
}

func (w *world) cut(t require.TestingT, l *log) *out {
	if offer, _ := l.Offer(); offer.Count == 0 {
		return nil
	}
	part, _ := w.Flush(l.Partition)
	o := &out{Part: part, log: l, left: slices.Collect(Singles(part.Runs))}
	require.LessOrEqual(t, len(o.left), w.cfg.ChunkSize)
	mine := map[int64]bool{}
	for _, m := range Messages(o.left) {
		require.True(t, l.uncut[m.Offset] && !l.cut[m.Offset], "offset %d is cut twice", m.Offset)
		require.EqualValues(t, m.Offset%w.keys, hash(m.Key)>>1)
		before := m.Offset - w.keys
		require.True(t, w.cfg.KeyHash == nil || before < 0 || mine[before] || l.released[before], "offset %d overtakes its key", m.Offset)
		delete(l.uncut, m.Offset)
		l.cut[m.Offset], mine[m.Offset] = true, true
	}
	w.parts = append(w.parts, o)
	return o
}

func (w *world) release(o *out, n int) {
	for _, m := range o.left[:n] {
		o.log.released[m.First()] = true
	}
	w.Release(&o.Part, o.left[:n])
	o.left = o.left[n:]
	w.parts = slices.DeleteFunc(w.parts, func(o *out) bool { return len(o.left) == 0 })
}

// check finds each message in one place, and counts the memory afresh.
func (w *world) check(t require.TestingT) {
	blocks, bytes := map[*block]bool{}, 0
	admitted := map[bool]int{}
	see := func(r Run, overhead int) {
		blocks[r.block] = true
		bytes += r.Len() * overhead
	}
	for _, l := range w.logs {
		var uncut []Run
		for _, held := range l.inbox {
			uncut = append(uncut, Run{held, held.admitted, held.Len()})
			see(uncut[len(uncut)-1], 0)
		}
		l.lanes.DeleteFunc(func(r Run) bool {
			uncut = append(uncut, r)
			see(r, record.MessageSize)
			return false
		})
		var offsets []int64
		for m := range Singles(uncut) {
			offsets = append(offsets, m.First())
		}
		slices.Sort(offsets)
		require.Equal(t, slices.Sorted(maps.Keys(l.uncut)), offsets)
		admitted[l.status.Stuck] += l.Waiting()
	}
	for _, o := range w.parts {
		for _, m := range o.left {
			see(m, record.MessageSize)
		}
	}
	held := 0
	for b := range blocks {
		bytes += b.Size()
		if w.blocks[b.Block] {
			held++
		}
	}
	require.Equal(t, bytes, w.Bytes())
	require.Len(t, w.blocks, held, "a block that nothing needs is not freed")
	require.Equal(t, []int{admitted[false], admitted[true]}, []int{w.healthy.admitted, w.stuck.admitted})
}

func TestEachMessageIsInOnePlaceAndIsChargedFor(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		cfg := Config{ChunkSize: 4, BufferLen: rapid.IntRange(1, 20).Draw(t, "len"), BufferBytes: rapid.IntRange(500, 20_000).Draw(t, "bytes")}
		if rapid.Bool().Draw(t, "by key") {
			cfg.KeyHash = hash
		}
		w := newWorld(cfg, 3, 5)
		one := func(t *rapid.T) *log { return rapid.SampledFrom(w.logs).Draw(t, "partition") }
		t.Repeat(map[string]func(*rapid.T){
			"fetch": func(t *rapid.T) {
				before := w.Bytes()
				w.fetch(one(t), rapid.Int64Range(1, 12).Draw(t, "messages"))
				require.True(t, before < cfg.BufferBytes || w.Bytes() == before, "a full buffer has given credit")
			},
			"cut": func(t *rapid.T) { w.cut(t, one(t)) },
			"release": func(t *rapid.T) {
				if len(w.parts) > 0 {
					o := rapid.SampledFrom(w.parts).Draw(t, "part")
					w.release(o, rapid.IntRange(1, len(o.left)).Draw(t, "messages"))
				}
			},
			"status": func(t *rapid.T) {
				w.SetStatus(one(t).Partition, Status{Stuck: rapid.Bool().Draw(t, "stuck"), Blocked: rapid.Bool().Draw(t, "blocked")})
			},
			"rewind": func(t *rapid.T) { w.Rewind(one(t).Partition) },
			"": func(t *rapid.T) {
				w.Compact()
				for _, p := range w.ToShed() {
					w.Rewind(p)
				}
				w.advance()
				w.check(t)
			},
		})
	})
}
