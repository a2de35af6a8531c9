package kqotel_test

import (
	"context"
	"log"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqotel"
)

func Example() {
	telemetry, err := kqotel.New(kqotel.Config{}) // the global providers
	if err != nil {
		log.Fatal(err)
	}
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{"localhost:9092"}})
	write := func(context.Context, []kafka.Message) error { return nil }
	consumer := kqbatch.New(k, kqbatch.Config{Topic: "orders", Group: "indexer"}, kqbatch.ProcessorFunc(write), telemetry.Option())
	if _, err := telemetry.Observe(consumer); err != nil {
		log.Fatal(err)
	}
	log.Print(consumer.Run(context.Background()))
}
