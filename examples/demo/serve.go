package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/http"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqhttp"
)

// serveTime bounds what the embedded broker keeps in memory.
const serveTime = 15 * time.Minute

// serve shows the page of a consumer under live traffic, on an embedded broker.
func serve(ctx context.Context, out io.Writer, address string) error {
	ctx, stop := context.WithTimeout(ctx, serveTime)
	defer stop()
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("-serve: %w; want an address such as localhost:8080", err)
	}
	defer listener.Close()
	fake, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(8, "orders"))
	if err != nil {
		return err
	}
	defer fake.Close()

	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: fake.ListenAddrs()})
	cfg := kqbatch.Config{Topic: "orders", Group: "indexer", Offset: "first", OrderedCommit: true, Workers: 1, Processors: 32, ChunkSize: 20, BatchBy: kqbatch.PerPartition}
	consumer := kqbatch.New(k, cfg, unevenSink(time.Now()), kqbatch.WithLogger(slog.New(slog.DiscardHandler)))
	go http.Serve(listener, kqhttp.Handler(consumer)) //nolint:errcheck // ends with the listener
	fmt.Fprintf(out, "The page is at http://%s/ for %v. Partition 3 is held for 20 s of every 30.\n", listener.Addr(), serveTime)

	producer := k.NewProducer("orders")
	go feed(ctx, producer)
	return errors.Join(consumer.Run(ctx), producer.Close())
}

func feed(ctx context.Context, producer *kqbatch.Producer) {
	for n := 0; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
		msgs := make([]kafka.Message, 40)
		for i := range msgs {
			msgs[i].Key = fmt.Append(nil, n)
			n++
		}
		_ = producer.Send(ctx, msgs...) // fails only at the end
	}
}

// unevenSink takes up to 2 s for a call, and at times refuses a few messages of partition 3.
func unevenSink(began time.Time) kqbatch.ProcessorFunc {
	return func(_ context.Context, msgs []kafka.Message) error {
		time.Sleep(rand.N(2 * time.Second))
		var failed kqbatch.BatchError
		for _, m := range msgs {
			if m.Partition == 3 && m.Offset%400 == 30 && time.Since(began)%(30*time.Second) < 20*time.Second {
				failed.Add(m, errors.New("the row is locked"))
			}
		}
		return failed.Err()
	}
}
