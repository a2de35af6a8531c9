package kqbatch_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
)

// A consumer that drops nothing: a batch that fails is retried for as long as it takes.
func Example() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{"localhost:9092"}})
	cfg := kqbatch.Config{Topic: "orders", Group: "indexer", Offset: "first", OrderedCommit: true}
	write := func(_ context.Context, msgs []kafka.Message) error {
		log.Printf("writing %d messages", len(msgs))
		return nil
	}
	consumer := kqbatch.New(k, cfg, kqbatch.ProcessorFunc(write))
	if err := consumer.Run(ctx); err != nil {
		log.Print(err)
	}
}

func ExampleConfig_Validate() {
	fmt.Println(kqbatch.Config{Topic: "orders", ChunkSize: -5, DrainTimeout: 30}.Validate())
	// Output:
	// kqbatch: Group is empty; want the name of the consumer group
	// kqbatch: ChunkSize is -5; want a positive count, or 0 for 200
	// kqbatch: DrainTimeout is 30ns; want a Duration of 1ms or more, such as 30 * time.Second
}

func ExampleConfig_Set() {
	var cfg kqbatch.Config
	fmt.Println(cfg.Set("process_timeout", "15s"), cfg.ProcessTimeout)
	fmt.Println(cfg.Set("max_retries", "3"))
	// Output:
	// <nil> 15s
	// kqbatch: "max_retries" is no setting; the nearest is MaxRetry
}

func ExampleBatchError() {
	write := func(_ context.Context, msgs []kafka.Message) error {
		var failed kqbatch.BatchError
		for _, m := range msgs {
			if len(m.Value) == 0 {
				failed.Add(m, kqbatch.Permanent(errors.New("empty value")))
			}
		}
		return failed.Err() // nil, if nothing was added
	}

	err := write(context.Background(), []kafka.Message{{Topic: "orders", Offset: 7, Value: []byte("ok")}, {Topic: "orders", Offset: 8}})
	fmt.Println(err)
	fmt.Println(kqbatch.IsPermanent(err))
	// Output:
	// 1 of the batch's messages failed, the first at orders/0 offset 8: empty value
	// true
}

func ExampleConsumer_Healthy() {
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{"localhost:9092"}})
	write := func(context.Context, []kafka.Message) error { return nil }
	consumer := kqbatch.New(k, kqbatch.Config{Topic: "orders", Group: "indexer", Workers: 1}, kqbatch.ProcessorFunc(write))

	err := consumer.Healthy() // not started yet
	fmt.Println(err)
	fmt.Println("ready:", err == nil, "live:", !errors.Is(err, kqbatch.ErrStalled))
	// Output:
	// kqbatch: worker 0 has not joined the group yet
	// ready: false live: true
}
