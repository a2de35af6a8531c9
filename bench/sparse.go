package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
)

// The row of few busy partitions among many.
const (
	busyPartitions          = 30
	sparseGap               = 10 * time.Millisecond // between two messages of each
	sparseWarm, sparseTimed = 5 * time.Second, 20 * time.Second
)

// runSparse prints what a consumer asks of the broker.
func runSparse(ctx context.Context, w io.Writer, brokers []string) error {
	header(w, "Partitions", "Messages/s", "Request bytes/s", "The broker's CPU, cores", "The consumer's and producer's")
	for _, partitions := range []int{busyPartitions, 3000} {
		data := dataset{Name: rig.Name(), Partitions: partitions}
		if err := data.fill(ctx, brokers); err != nil {
			return err
		}
		rates, err := measureSparse(ctx, brokers, data.topic())
		if err != nil {
			return err
		}
		fmt.Fprintf(w, "| %d | %.0f | %.0f | %.2f | %.2f |\n", partitions, rates[0], rates[1], rates[2], rates[3])
	}
	return nil
}

// A writeCounter adds up the bytes that are written.
type writeCounter struct {
	net.Conn
	written *atomic.Int64
}

func (c writeCounter) Write(p []byte) (int, error) {
	c.written.Add(int64(len(p)))
	return c.Conn.Write(p)
}

// measureSparse returns the figures of the table's columns, for each second.
func measureSparse(ctx context.Context, brokers []string, topic string) (rates [4]float64, err error) {
	producer, err := kgo.NewClient(kgo.SeedBrokers(brokers...), kgo.DefaultProduceTopic(topic), kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerLinger(sparseGap/2))
	if err != nil {
		return rates, err
	}
	defer producer.Close()
	var delivered, written atomic.Int64
	dial := func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		return writeCounter{conn, &written}, err
	}
	cfg := kqbatch.Config{Topic: topic, Group: rig.Name(), Workers: 1}
	consumer := kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: brokers, Dial: dial}), cfg, kqbatch.ProcessorFunc(func(_ context.Context, msgs []kafka.Message) error {
		delivered.Add(int64(len(msgs)))
		return nil
	}), kqbatch.WithLogger(slog.New(slog.DiscardHandler)))
	if err := consumer.Start(ctx); err != nil {
		return rates, err
	}
	produceFor := func(d time.Duration) [4]float64 {
		ticks := time.NewTicker(sparseGap)
		defer ticks.Stop()
		for end := time.Now().Add(d); time.Now().Before(end); <-ticks.C {
			for partition := range int32(busyPartitions) {
				producer.Produce(ctx, &kgo.Record{Partition: partition, Value: make([]byte, 100)}, nil)
			}
		}
		own, _ := usage()
		return [4]float64{float64(delivered.Load()), float64(written.Load()), cpuOf(*brokerPID), own}
	}
	before := produceFor(sparseWarm)
	for i, after := range produceFor(sparseTimed) {
		rates[i] = (after - before[i]) / sparseTimed.Seconds()
	}
	return rates, consumer.Stop(ctx)
}

// cpuOf returns the seconds that a process has used, or 0 off Linux.
func cpuOf(pid int) float64 {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	fields := strings.Fields(string(stat))
	if len(fields) < 15 {
		return 0
	}
	user, _ := strconv.ParseFloat(fields[13], 64)
	system, _ := strconv.ParseFloat(fields[14], 64)
	return (user + system) / 100
}
