package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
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

// The row of full batches: live traffic, and batches of 16 MiB in a buffer of 128 MiB.
const (
	fullBatches  = "full-batches" // its contender
	fullValue    = 1 << 10
	fullChunk    = 16 << 10
	fullRate     = 100_000 // messages a second, over all partitions
	fullFlush    = 45 * time.Second
	fullDuration = 85 * time.Second
)

// A fullness is what became of the batches.
type fullness struct {
	Full, Due, Short   int
	Fetched, Delivered int64 // bytes: read from the brokers' connections, and of the values in calls
}

func runFull(ctx context.Context, w io.Writer, brokers []string) error {
	header(w, "Partitions", "Full", "Due by time", "Short", "Peak memory, MiB", "Bytes fetched for each delivered")
	for _, partitions := range []int{200, 2000} {
		out, err := feedFull(ctx, brokers, partitions)
		if err != nil {
			return err
		}
		f := out.Fullness
		fmt.Fprintf(w, "| %d | %d | %d | %d | %.0f | %.3f |\n", partitions, f.Full, f.Due, f.Short, out.PeakRSS/(1<<20), float64(f.Fetched)/float64(f.Delivered))
	}
	return nil
}

// feedFull writes to a new topic for as long as a process consumes it.
func feedFull(ctx context.Context, brokers []string, partitions int) (out outcome, err error) {
	j := job{Contender: fullBatches, Topic: rig.Name(), Group: rig.Name(), Brokers: brokers, Profile: *profile}
	producer, err := kgo.NewClient(kgo.SeedBrokers(brokers...), kgo.DefaultProduceTopic(j.Topic), kgo.RecordPartitioner(kgo.RoundRobinPartitioner()),
		kgo.ProducerLinger(500*time.Millisecond), kgo.ProducerBatchCompression(kgo.NoCompression()), kgo.MaxBufferedRecords(2*fullRate))
	if err != nil {
		return out, err
	}
	defer producer.Close()
	admin := kadm.NewClient(producer)
	if err := rig.CreateTopic(ctx, admin, j.Topic, partitions); err != nil {
		return out, err
	}
	defer admin.DeleteTopic(context.WithoutCancel(ctx), j.Topic) //nolint:errcheck // best effort
	cmd, err := j.goCommand(ctx)
	if err != nil {
		return out, err
	}
	cmd.Stderr = os.Stderr
	feeding, stop := context.WithCancel(ctx)
	var feeder errgroup.Group
	feeder.Go(func() error {
		value := make([]byte, fullValue)
		for began, sent := time.Now(), 0; feeding.Err() == nil; time.Sleep(10 * time.Millisecond) {
			for due := int(time.Since(began).Seconds() * fullRate); sent < due && feeding.Err() == nil; sent++ {
				producer.Produce(feeding, &kgo.Record{Value: value}, nil)
			}
		}
		return nil
	})
	text, err := cmd.Output()
	stop()
	_ = feeder.Wait() // it returns no error
	if err != nil {
		return out, err
	}
	return out, json.Unmarshal(text, &out)
}

// A countedConn adds up the bytes that are read.
type countedConn struct {
	net.Conn
	read *atomic.Int64
}

func (c countedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.read.Add(int64(n))
	return n, err
}

func (j job) measureFullness() (outcome, error) {
	var (
		mu      sync.Mutex
		f       fullness
		fetched atomic.Int64
	)
	dial := func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := j.dial(ctx, network, address)
		return countedConn{conn, &fetched}, err
	}
	cfg := kqbatch.Config{Topic: j.Topic, Group: j.Group, Offset: "first", Repeatable: true, Workers: 1, Processors: 4, ChunkSize: fullChunk, BufferBytes: 128 << 20}
	consumer := kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: j.Brokers, Dial: dial}), cfg,
		kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
			info, _ := kqbatch.BatchOf(ctx)
			time.Sleep(100 * time.Millisecond)
			mu.Lock()
			defer mu.Unlock()
			f.Delivered += int64(len(msgs) * fullValue)
			switch {
			case len(msgs) == fullChunk:
				f.Full++
			case info.Time.Sub(msgs[0].Time) >= fullFlush:
				f.Due++
			default:
				f.Short++
			}
			return nil
		}), kqbatch.WithFlushInterval(fullFlush), kqbatch.WithLogger(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))))
	if err := consumer.Start(context.Background()); err != nil {
		return outcome{}, err
	}
	time.Sleep(fullDuration)
	mu.Lock()
	defer mu.Unlock()
	f.Fetched = fetched.Load()
	return outcome{Fullness: f, PeakRSS: peakRSS()}, nil
}
