// Command bulkhttp posts a topic's JSON messages to a bulk API that answers for
// each item, and slows down when the API says 429.
package main

import (
	"context"
	"flag"
	"log"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/kqbatch/kqbatch"
)

func main() {
	brokers := flag.String("brokers", "localhost:9092", "comma-separated brokers")
	topic := flag.String("topic", "documents", "topic to read; dead letters go to TOPIC.dead")
	group := flag.String("group", "bulkhttp", "consumer group")
	url := flag.String("url", "http://localhost:8080/bulk", "the bulk endpoint")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, *brokers, *topic, *group, *url)
	if stop(); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, brokers, topic, group, url string) error {
	if request, err := http.NewRequest(http.MethodPost, url, nil); err != nil || request.URL.Host == "" {
		return errBadURL
	}
	cfg := kqbatch.Config{
		Topic: topic, Group: group, Offset: "first", OrderedCommit: true, Rebalance: kqbatch.Cooperative,
		Workers: 1, Processors: 8, ChunkSize: 500, ChunkBytes: 4 << 20,
		MaxRetry: kqbatch.RetryForever, ProcessTimeout: 15 * time.Second,
	}
	return kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{brokers}}), cfg, &sink{url: url},
		kqbatch.WithBackoff(backoff), kqbatch.WithBisect(10), kqbatch.WithDeadLetterTopic(topic+".dead")).Run(ctx)
}
