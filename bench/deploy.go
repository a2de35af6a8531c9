package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/sync/errgroup"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
)

// The deploy row: three members under steady traffic, each replaced in turn. They are
// goroutines of this process, since only times and counts are taken.
const (
	deployPartitions = 12
	deployCall       = 2 * time.Second
	deployTick       = 50 * time.Millisecond // each partition gets one message
	deployValue      = 10_000                // bytes, so that the protocol's own are few
	deployStep       = 7 * time.Second       // after each stop and each start
)

// A deployer runs one member until ctx ends, and then leaves gracefully.
type deployer func(ctx context.Context, d *deploy, member int) error

var deployers = []struct {
	name string
	run  deployer
}{
	{"cooperative", oursDeployed(kqbatch.Cooperative)}, {"server-side", oursDeployed(kqbatch.ServerSide)},
	{"eager", oursDeployed(kqbatch.Eager)}, {"franz-wait-all, cooperative", franzDeployed},
}

// A visit is the start of a call, for one of its partitions.
type visit struct {
	at     time.Time
	member int
}

type deploy struct {
	brokers []string
	name    string // of the topic and the group
	read    atomic.Int64

	mu        sync.Mutex
	visits    [deployPartitions][]visit
	delivered int
	seen      map[[2]int64]bool
}

func deployWrite[M any](d *deploy, member int, batch []M, place func(*M) (int, int64)) {
	d.mu.Lock()
	now := time.Now()
	for i := range batch {
		p, offset := place(&batch[i])
		if n := len(d.visits[p]); n == 0 || d.visits[p][n-1].at != now {
			d.visits[p] = append(d.visits[p], visit{now, member})
		}
		d.delivered, d.seen[[2]int64{int64(p), offset}] = d.delivered+1, true
	}
	d.mu.Unlock()
	time.Sleep(deployCall)
}

type meteredConn struct {
	net.Conn
	read *atomic.Int64
}

func (c meteredConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.read.Add(int64(n))
	return n, err
}

func (d *deploy) dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return meteredConn{conn, &d.read}, nil
}

func oursDeployed(protocol kqbatch.Rebalance) deployer {
	return func(ctx context.Context, d *deploy, member int) error {
		cfg := kqbatch.Config{Topic: d.name, Group: d.name, Offset: "first", OrderedCommit: true, Workers: 1, Processors: 32, Rebalance: protocol}
		return kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: d.brokers, Dial: d.dial}), cfg,
			kqbatch.ProcessorFunc(func(_ context.Context, msgs []kafka.Message) error {
				deployWrite(d, member, msgs, placeMessage)
				return nil
			}), kqbatch.WithFlushInterval(flush), kqbatch.WithLogger(slog.New(slog.DiscardHandler))).Run(ctx)
	}
}

func franzDeployed(ctx context.Context, d *deploy, member int) error {
	client, err := kgo.NewClient(kgo.SeedBrokers(d.brokers...), kgo.Dialer(d.dial), kgo.ConsumeTopics(d.name), kgo.ConsumerGroup(d.name),
		kgo.DisableAutoCommit(), kgo.BlockRebalanceOnPoll(), kgo.HeartbeatInterval(time.Second), kgo.FetchMaxWait(flush))
	if err != nil {
		return err
	}
	defer client.CloseAllowingRebalance()
	for ctx.Err() == nil {
		var calls sync.WaitGroup
		for chunk := range slices.Chunk(client.PollRecords(ctx, 32*chunkSize).Records(), chunkSize) {
			calls.Go(func() { deployWrite(d, member, chunk, placeRecord) })
		}
		calls.Wait()
		_ = client.CommitUncommittedOffsets(context.Background()) // a failure shows as repeats
		client.AllowRebalance()
	}
	return nil
}

// runDeploys prints the deploy row, from one run of each contender.
func runDeploys(ctx context.Context, w io.Writer, brokers []string) error {
	header(w, "Contender", "Longest steady gap, ms", "Longest gap of a partition that stays, ms", "Moved by each join", "Bytes read for each delivered", "Repeated")
	for _, contender := range deployers {
		d := &deploy{brokers: brokers, name: rig.Name(), seen: map[[2]int64]bool{}}
		marks, err := d.play(ctx, contender.run)
		if err != nil {
			return fmt.Errorf("deploying %s: %w", contender.name, err)
		}
		steady, _ := d.between(marks[0], marks[1])
		var (
			longest time.Duration
			joins   []int
		)
		for i := 1; i+1 < len(marks); i++ {
			gap, moved := d.between(marks[i], marks[i+1])
			longest = max(longest, gap)
			if i%2 == 0 {
				joins = append(joins, moved)
			}
		}
		fmt.Fprintf(w, "| %s | %d | %d | %v | %.3f | %d |\n", contender.name, steady.Milliseconds(), longest.Milliseconds(), joins,
			float64(d.read.Load())/float64(d.delivered*deployValue), d.delivered-len(d.seen))
	}
	return nil
}

// between counts the partitions that changed hands between two moments, and returns
// the longest time from one call to the next of any other.
func (d *deploy) between(from, to time.Time) (longest time.Duration, moved int) {
	for _, visits := range d.visits {
		gap, changed := time.Duration(0), false
		for i := 1; i < len(visits); i++ {
			if v := visits[i]; v.at.After(from) && !v.at.After(to) {
				gap, changed = max(gap, v.at.Sub(visits[i-1].at)), changed || v.member != visits[i-1].member
			}
		}
		if changed {
			moved++
		} else {
			longest = max(longest, gap)
		}
	}
	return longest, moved
}

// play returns the times at which the steady stretch began, and then each stop and each
// start, and the end.
func (d *deploy) play(ctx context.Context, run deployer) (marks []time.Time, err error) {
	producer, err := kgo.NewClient(kgo.SeedBrokers(d.brokers...), kgo.DefaultProduceTopic(d.name), kgo.RecordPartitioner(kgo.ManualPartitioner()),
		kgo.ProducerLinger(0), kgo.ProducerBatchCompression(kgo.NoCompression()))
	if err != nil {
		return nil, err
	}
	defer producer.Close()
	if err := rig.CreateTopic(ctx, kadm.NewClient(producer), d.name, deployPartitions); err != nil {
		return nil, err
	}
	var (
		stops    []func() error
		produced int
	)
	start := func() {
		var member errgroup.Group
		running, stop := context.WithCancel(ctx)
		id := len(stops)
		member.Go(func() error { return run(running, d, id) })
		stops = append(stops, func() error { stop(); return member.Wait() })
	}
	step := func() { // keeps the traffic going meanwhile
		marks = append(marks, time.Now())
		ticks := time.NewTicker(deployTick)
		defer ticks.Stop()
		for range deployStep / deployTick {
			var records []*kgo.Record
			for p := range int32(deployPartitions) {
				records = append(records, &kgo.Record{Partition: p, Value: make([]byte, deployValue)})
			}
			err, produced = errors.Join(err, producer.ProduceSync(ctx, records...).FirstErr()), produced+len(records)
			<-ticks.C
		}
	}
	for range 3 {
		start()
	}
	step()
	step()
	marks = nil
	step()
	for i := range 3 {
		go stops[i]() //nolint:errcheck // it is called again below
		step()
		start()
		step()
	}
	marks = append(marks, time.Now())
	time.Sleep(2 * deployCall)
	for _, stop := range stops {
		err = errors.Join(err, stop())
	}
	if len(d.seen) < produced {
		err = errors.Join(err, fmt.Errorf("%d of %d messages were delivered", len(d.seen), produced))
	}
	return marks, err
}
