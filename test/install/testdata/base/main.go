// This program uses only the base API. Arguments: a broker and a topic.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
)

type processor struct{}

func (processor) ProcessBatch(context.Context, []kafka.Message) error { return errors.New("refused") }

func main() {
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{os.Args[1]}})
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	p := k.NewProducer(os.Args[2])
	p.Push(ctx, map[string]int{"id": 1})
	p.Close()

	_ = kqbatch.DefaultConfig()
	c := kqbatch.New(k, kqbatch.Config{
		Name: "base", Topic: os.Args[2], Group: os.Args[2], Offset: "first", Workers: 1, ChunkSize: 10, FlushInterval: 1,
		Processors: 1, MaxRetry: 1, RetryInterval: 1, ErrorConcurrency: 2, ManualCommit: true, MinBytes: 1, MaxBytes: 10e6,
	}, processor{}, kqbatch.WithLogger(slog.Default()), kqbatch.WithBufferLen(100),
		kqbatch.WithErrorHandler(func(_ context.Context, msg kafka.Message, err error) {
			fmt.Println("got", string(msg.Value), err)
			cancel()
		}))
	c.Start(ctx)
	<-ctx.Done()
	stopCtx, stop := context.WithTimeout(context.Background(), 30*time.Second)
	defer stop()
	c.Stop(stopCtx)
}
