package kqtest

import (
	"context"
	"crypto/rand"
	"slices"
	"sync"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// A member has its partitions in memory, and for good. It is its own one session.
type member struct {
	logs    map[record.Partition][]kafka.Message
	starts  []source.Start
	streams map[record.Partition]uint64 // that have been sent
	blocks  chan *record.Block
	closed  chan struct{}
	sending sync.WaitGroup
}

func newMember(logs map[record.Partition][]kafka.Message, partitions []record.Partition) *member {
	m := &member{logs: logs, streams: map[record.Partition]uint64{}, blocks: make(chan *record.Block, len(partitions)), closed: make(chan struct{})}
	for _, p := range partitions {
		pos := source.Position{Partition: p, Offset: logs[p][0].Offset}
		_, _ = rand.Read(pos.TopicID[:]) // each run has a topic of its own; it never fails
		m.starts = append(m.starts, source.Start{Position: pos, LogEnd: -1})
	}
	return m
}

// SetCredit sends the rest of a log as one block, once for each stream.
func (m *member) SetCredit(credits []source.FetchCredit) {
	for _, d := range credits {
		log := m.logs[d.Partition]
		i := slices.IndexFunc(log, func(msg kafka.Message) bool { return msg.Offset >= d.From })
		if i < 0 || !d.Wanted || d.Stream == m.streams[d.Partition] {
			continue
		}
		block := record.BlockOf(d.Partition, d.From, log[i:])
		block.Stream = d.Stream
		m.streams[d.Partition] = d.Stream
		m.sending.Go(func() {
			select {
			case m.blocks <- block:
			case <-m.closed:
			}
		})
	}
}

func (m *member) Commit(_ context.Context, positions []source.Position) []source.CommitResult {
	return make([]source.CommitResult, len(positions))
}

func (m *member) Close() {
	close(m.closed)
	m.sending.Wait()
}

func (m *member) Join(context.Context) (source.Session, error) { return m, nil }
func (m *member) First() source.Change                         { return source.Change{Generation: 1, Starts: m.starts} }
func (m *member) Blocks() <-chan *record.Block                 { return m.blocks }
func (*member) Status() source.Status                          { return source.Status{} }
func (*member) Changes() <-chan source.Change                  { return nil }
func (*member) Ends() <-chan []source.End                      { return nil }
func (*member) Revoked() <-chan struct{}                       { return nil }
func (*member) Lost() <-chan struct{}                          { return nil }
func (*member) SetSpare(int)                                   {}
func (*member) Release([]record.Partition)                     {}
func (*member) Leave(context.Context) error                    { return nil }
