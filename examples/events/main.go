// Command events prints the JSON of every topic that begins with "events.". APP_WORKERS and the like set it.
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/kqbatch/kqbatch"
)

type event struct{ User, Action string }

var cfg = kqbatch.Config{TopicPattern: `events\..*`, Group: "events", Offset: "first", OrderedCommit: true, MaxRetry: kqbatch.RetryForever}

var write = kqbatch.Decode(json.Unmarshal, func(_ context.Context, events []kqbatch.Decoded[event]) error {
	for _, e := range events {
		fmt.Printf("%s: %q\n", e.Message.Topic, e.Value)
	}
	return nil
})

func main() {
	if err := cfg.LoadEnv("APP"); err != nil {
		log.Fatal(err)
	}
	ctx, _ := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{cmp.Or(os.Getenv("APP_BROKERS"), "localhost")}})
	if err := kqbatch.New(k, cfg, write, kqbatch.WithDeadLetterTopic("events.dead")).Run(ctx); err != nil {
		log.Fatal(err)
	}
}
