// This program uses kqpg. Arguments: a broker, a topic and a database.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqpg"
)

func main() {
	pool, err := pgxpool.New(context.Background(), os.Args[3])
	if err != nil {
		log.Fatal(err)
	}
	sink := kqpg.New(pool, func(_ context.Context, _ pgx.Tx, msgs []kafka.Message) error {
		fmt.Println("got", string(msgs[0].Value))
		return nil
	})
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{os.Args[1]}})
	cfg := kqbatch.Config{Topic: os.Args[2], Group: os.Args[2] + "-pg", Offset: "first", Workers: 1, OrderedCommit: true, StopAtEnd: true}
	if err := kqbatch.New(k, cfg, sink, kqbatch.WithDeadLetter(sink.DeadLetter)).Run(context.Background()); err != nil {
		log.Fatal(err)
	}
}
