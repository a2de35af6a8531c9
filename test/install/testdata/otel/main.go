// This program uses kqotel. Arguments: a broker and a topic.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqotel"
)

func main() {
	telemetry, err := kqotel.New(kqotel.Config{})
	if err != nil {
		log.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	write := func(_ context.Context, msgs []kafka.Message) error {
		fmt.Println("got", string(msgs[0].Value))
		cancel()
		return nil
	}
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{os.Args[1]}})
	cfg := kqbatch.Config{Topic: os.Args[2], Group: os.Args[2] + "-otel", Offset: "first", Workers: 1, OrderedCommit: true}
	consumer := kqbatch.New(k, cfg, kqbatch.ProcessorFunc(write), telemetry.Option())
	if _, err := telemetry.Observe(consumer); err != nil {
		log.Fatal(err)
	}
	if err := consumer.Run(ctx); err != nil {
		log.Fatal(err)
	}
}
