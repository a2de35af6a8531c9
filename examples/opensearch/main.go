// Command opensearch keeps an index equal to a topic of JSON documents: a message's key is the
// document's id, and a tombstone deletes it. It keeps to a quota, finds how many requests the
// cluster takes at once, and pauses when that says 429.
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"golang.org/x/time/rate"

	"github.com/kqbatch/kqbatch"
)

func main() {
	brokers := flag.String("brokers", "localhost:9092", "comma-separated brokers")
	cfg := kqbatch.Config{
		Offset: "first", OrderedCommit: true, Rebalance: kqbatch.Cooperative, Ordering: kqbatch.ByKey,
		Workers: 1, Adaptive: true, Processors: 64, ChunkSize: 500, ChunkBytes: 4 << 20,
		MaxRetry: kqbatch.RetryForever, ProcessTimeout: 15 * time.Second,
	}
	flag.StringVar(&cfg.Topic, "topic", "documents", "topic to read; the index is TOPIC-ID, and dead letters go to TOPIC.dead")
	flag.StringVar(&cfg.Group, "group", "opensearch", "consumer group")
	flag.StringVar(&cfg.InstanceID, "instance", "", "a name for this process, with which a restart does not wait for the group")
	url := flag.String("url", "http://localhost:9200", "the cluster")
	quota := flag.Uint("quota", 50_000, "most documents a second")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, *brokers, cfg, *url, *quota)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, brokers string, cfg kqbatch.Config, url string, quota uint) error {
	if request, err := http.NewRequest(http.MethodPost, url, nil); err != nil || request.URL.Host == "" {
		return errors.New("-url wants an address such as http://localhost:9200")
	}
	if quota == 0 {
		return errors.New("-quota wants the most documents a second, 1 or more")
	}
	return kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{brokers}}), cfg, &sink{strings.TrimSuffix(url, "/")},
		kqbatch.WithLimiter(rate.NewLimiter(rate.Limit(quota), cfg.ChunkSize).WaitN),
		kqbatch.WithBackoff(kqbatch.ExponentialBackoff(100*time.Millisecond, 5*time.Second)),
		kqbatch.WithDeadLetterTopic(cfg.Topic+".dead")).Run(ctx)
}
