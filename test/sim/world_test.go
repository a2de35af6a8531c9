//go:build !race

package sim

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"testing/synctest"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/check"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/sink"
	"github.com/kqbatch/kqbatch/test/tap"
)

// must is for the simulation's own set-up. rapid reports a panic with its seed.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

type member struct {
	*kqbatch.Consumer
	tap  *tap.Tap
	sink *sink.Sink
}

// A world lives in one synctest bubble.
type world struct {
	plan
	log           *slog.Logger
	network       kfake.VirtualNetwork
	fake          *kfake.Cluster
	producer, txn *kgo.Client
	history       check.History
	live, all     []*member
	background    sync.WaitGroup
	produced      int
	life          int // of what is written: see check.Ref
	cuts          tap.Cuts
	stale         tap.Stale
	boundaries    map[int32][]int64 // between the writes to each partition
	keys          map[int32][]keyAt
	rested        bool
	quietAt       time.Time // when the last fault ends
}

func newWorld(p plan, log io.Writer) *world {
	w := &world{plan: p, boundaries: map[int32][]int64{}, keys: map[int32][]keyAt{}, log: slog.New(slog.NewTextHandler(log, nil))}
	var err error
	opts := []kfake.Opt{kfake.Ports(9092, 9093, 9094), rig.ServerSession(session), kfake.ListenFn(w.network.Listen)}
	if p.Expiring {
		opts = append(opts, kfake.BrokerConfigs(map[string]string{
			"offsets.retention.minutes": fmt.Sprint(retention.Minutes()), "offsets.retention.check.interval.ms": "1000",
		}))
	}
	w.fake, err = kfake.NewCluster(opts...)
	must(err)
	var settings map[string]string
	if p.Trimmed {
		settings = map[string]string{"cleanup.policy": "compact,delete"}
	}
	must(w.fake.CreateTopic(topic, int32(p.Partitions), settings))
	w.producer, w.txn = w.client(), w.client(kgo.TransactionalID("txn"))
	return w
}

func (w *world) client(opts ...kgo.Opt) *kgo.Client {
	codec := kgo.NoCompression()
	if w.Compressed {
		codec = kgo.SnappyCompression()
	}
	defaults := []kgo.Opt{
		kgo.SeedBrokers(w.fake.ListenAddrs()...), kgo.Dialer(w.network.DialContext), kgo.ProducerLinger(0),
		kgo.MetadataMinAge(10 * time.Millisecond), kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerBatchCompression(codec),
	}
	client, err := kgo.NewClient(append(defaults, opts...)...)
	must(err)
	return client
}

func (w *world) close() {
	for _, m := range w.all {
		m.crash()
		m.tap.Close()
	}
	w.background.Wait()
	w.producer.Close()
	w.txn.Close()
	w.fake.Close()
	time.Sleep(time.Minute) // for deaf calls; synctest fails on any goroutine that is left then
}

func (w *world) placeLeaders(shift int) {
	for p := range w.Partitions {
		must(w.fake.MoveTopicPartition(topic, int32(p), int32(p*(1+shift/3)+shift)%3))
	}
}

// write produces records, which must be delivered if visible.
func (w *world) write(client *kgo.Client, partition, n int, visible bool) {
	id := check.Partition{Topic: topic, ID: int32(partition % w.Partitions)}
	w.boundaries[id.ID] = append(w.boundaries[id.ID], w.end(id.ID))
	records := make([]*kgo.Record, n)
	for i := range records {
		w.produced++
		records[i] = &kgo.Record{Topic: topic, Partition: id.ID, Value: fmt.Appendf(nil, "%017d", w.produced)[17-w.produced%17:]}
		if w.life > 0 {
			records[i].Headers = []kgo.RecordHeader{{Key: check.LifeHeader, Value: []byte{byte(w.life)}}}
		}
		if key := w.produced * w.produced % 101 % (w.Keys + 1); key > 0 {
			records[i].Key = fmt.Append(nil, key)
		}
	}
	must(client.ProduceSync(context.Background(), records...).FirstErr())
	for _, r := range records {
		if offset, _ := w.cuts.Logical(id, r.Offset); visible {
			ref, m := check.Ref{Partition: id, Offset: offset, Life: w.life}, kafka.Message{Key: r.Key, Value: r.Value}
			for _, h := range r.Headers {
				m.Headers = append(m.Headers, kafka.Header(h))
			}
			w.keys[id.ID] = append(w.keys[id.ID], keyAt{offset, string(r.Key)})
			w.history.Produced(ref, r.Key)
			w.history.Wrote(ref, check.Sums(m)[0])
		}
	}
}

// end returns the end of a log, as the consumers see it.
func (w *world) end(partition int32) int64 {
	end, _ := w.cuts.Logical(check.Partition{Topic: topic, ID: partition}, w.fake.PartitionInfo(topic, partition).HighWatermark)
	return end
}

// truncate has a new leader drop some of a partition's last writes.
func (w *world) truncate(partition int32, dice int) {
	boundaries := w.boundaries[partition]
	if len(boundaries) == 0 {
		return
	}
	synctest.Wait() // so that no answer is on its way from before the cut
	keep, id, info := max(len(boundaries)-1-dice%3, 0), check.Partition{Topic: topic, ID: partition}, w.fake.PartitionInfo(topic, partition)
	w.life, w.boundaries[partition] = w.life+1, boundaries[:keep]
	w.history.Changed(check.Change{Ref: check.Ref{Partition: id, Offset: boundaries[keep], Life: w.life}, Epoch: info.Epoch})
	w.cuts.Add(id, boundaries[keep], info.HighWatermark, info.Epoch)
	must(w.fake.MoveTopicPartition(topic, partition, (info.Leader+1)%3))
}

func (w *world) recreate() {
	synctest.Wait()
	w.life, w.boundaries = w.life+1, map[int32][]int64{}
	former := w.fake.TopicInfo(topic).TopicID
	for p := range int32(w.Partitions) {
		w.history.Changed(check.Change{Ref: check.Ref{Partition: check.Partition{Topic: topic, ID: p}, Life: w.life}, TopicID: former})
	}
	w.cuts.Delete()
	must(w.fake.DeleteTopic(topic))
	must(w.fake.CreateTopic(topic, int32(w.Partitions), nil))
	w.producer.Close()
	w.txn.Close()
	w.producer, w.txn = w.client(), w.client(kgo.TransactionalID("txn"))
}

func (w *world) join(skip bool) *member {
	m := w.build(skip)
	must(m.Start(context.Background()))
	return m
}

// build makes a consumer that has yet to start.
func (w *world) build(skip bool) *member {
	name := fmt.Sprint("consumer-", len(w.all))
	m := &member{
		tap:  tap.New(name, &w.history, w.network.DialContext),
		sink: &sink.Sink{Plan: w.Sink, Ordering: w.Config.Ordering, Recorder: sink.Direct{History: &w.history, Consumer: name}},
	}
	m.tap.RefuseLate = !w.Config.Repeatable // which must hold even where Kafka takes a late commit
	m.tap.Stale = &w.stale
	m.tap.MaxMetadata = w.MaxMetadata
	m.sink.Salt = uint64(len(w.all))
	if w.Rewritten {
		m.tap.Cuts = &w.cuts
	}
	opts := append(m.sink.Options(), kqbatch.WithLogger(w.log), kqbatch.WithBufferLen(w.BufferLen), kqbatch.WithFlushInterval(w.Flush))
	if !w.Sink.Bare {
		opts = append(opts, kqbatch.WithBackoff(func(attempt int, _ error) time.Duration {
			return time.Duration(min(attempt, 10)) * 100 * time.Millisecond
		}))
	}
	if w.PanicAsErr {
		opts = append(opts, kqbatch.WithPanicAsError())
	}
	if w.GiveUps > 0 {
		opts = append(opts, kqbatch.WithDeadLetterLimit(w.GiveUps, time.Second))
	}
	if w.Permit > 0 {
		var asked atomic.Int64
		opts = append(opts, kqbatch.WithLimiter(func(context.Context, int) error {
			time.Sleep(w.Permit)
			if asked.Add(1)%20 == 0 {
				return errors.New("the limiter is out of reach")
			}
			return nil
		}))
	}
	cfg := w.Config
	cfg.Name, cfg.SkipFinished = name, skip
	if cfg.Repeatable {
		w.resize(&cfg, len(w.all))
	}
	m.Consumer = kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.fake.ListenAddrs(), ClientID: name, Dial: m.tap.Dial}), cfg, m.sink, opts...)
	w.live, w.all = append(w.live, m), append(w.all, m)
	return m
}

func (w *world) remove(m *member) {
	w.live = slices.DeleteFunc(w.live, func(other *member) bool { return other == m })
}

func (m *member) stop(patience time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return m.Stop(ctx)
}

// crash leaves the broker's side of each connection open until it has answered.
// kfake never expires a member to which it could not send a JoinGroup response.
func (m *member) crash() {
	m.tap.Inject(func(kmsg.Key) tap.Fault { return tap.Fault{Cut: true} })
	m.tap.Cut()
	_ = m.stop(0)
}

// endRebalance lets a rebalance that waits for a dead member reach its deadline. Kafka sets that once.
// kfake sets it again at each join, so members that retry in turn would put it off for ever.
func (w *world) endRebalance() {
	if group := w.fake.GroupInfo(w.Config.Group); group != nil && group.State == "PreparingRebalance" {
		joins := kmsg.JoinGroup
		for _, m := range w.live {
			m.fault(session, &joins, tap.Fault{DropRequest: true})
		}
	}
}

// fault applies to the requests of one kind, or of every kind if key is nil, for d.
func (m *member) fault(d time.Duration, key *kmsg.Key, fault tap.Fault) {
	until := time.Now().Add(d)
	m.tap.Inject(func(k kmsg.Key) tap.Fault {
		if time.Now().Before(until) && (key == nil || k == *key) {
			return fault
		}
		return tap.Fault{}
	})
}

// within reports whether a condition comes true in d of simulated time.
func within(d time.Duration, condition func() bool) bool {
	for deadline := time.Now().Add(d); !condition(); time.Sleep(100 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// caughtUp reports whether the lag is 0, markers included.
func (w *world) caughtUp() bool {
	group := w.fake.GroupInfo(w.Config.Group)
	return group != nil && !slices.ContainsFunc(w.fake.PartitionInfos(topic), func(p *kfake.PartitionInfo) bool {
		commit, ok := group.Commits[topic][p.Partition]
		return !ok || commit.Offset != w.end(p.Partition) || w.cuts.Erased(check.Partition{Topic: topic, ID: p.Partition})
	})
}

// complete tells a commit of the log's end from one that had the same offset in a former log.
func (w *world) complete() bool {
	return w.history.Check(check.Rules{Complete: true}).Violations[check.Progress] == 0
}
