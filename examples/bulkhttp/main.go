// Command bulkhttp posts a topic's JSON messages to a bulk API that answers for
// each item. It keeps to a quota, finds how many requests the API takes at once, and
// pauses when the API says 429.
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/time/rate"

	"github.com/kqbatch/kqbatch"
)

func main() {
	brokers := flag.String("brokers", "localhost:9092", "comma-separated brokers")
	topic := flag.String("topic", "documents", "topic to read; dead letters go to TOPIC.dead")
	group := flag.String("group", "bulkhttp", "consumer group")
	url := flag.String("url", "http://localhost:8080/bulk", "the bulk endpoint")
	quota := flag.Uint("quota", 50_000, "most items a second")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, *brokers, *topic, *group, *url, *quota)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, brokers, topic, group, url string, quota uint) error {
	if request, err := http.NewRequest(http.MethodPost, url, nil); err != nil || request.URL.Host == "" {
		return errBadURL
	}
	if quota == 0 {
		return errors.New("-quota wants the most items a second, 1 or more")
	}
	cfg := kqbatch.Config{
		Topic: topic, Group: group, Offset: "first", OrderedCommit: true, Rebalance: kqbatch.Cooperative,
		Workers: 1, Adaptive: true, Processors: 64, ChunkSize: 500, ChunkBytes: 4 << 20,
		MaxRetry: kqbatch.RetryForever, ProcessTimeout: 15 * time.Second,
	}
	return kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{brokers}}), cfg, &sink{url: url},
		kqbatch.WithLimiter(rate.NewLimiter(rate.Limit(quota), cfg.ChunkSize).WaitN),
		kqbatch.WithBackoff(kqbatch.ExponentialBackoff(100*time.Millisecond, 30*time.Second)),
		kqbatch.WithDeadLetterTopic(topic+".dead")).Run(ctx)
}
