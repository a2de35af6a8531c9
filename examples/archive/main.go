// Command archive copies a topic to Parquet files in a bucket, exactly once.
// Set APP_BROKERS, APP_TOPIC, APP_GROUP, and APP_BUCKET to a URL such as s3://my-bucket?region=eu-west-1.
package main

import (
	"context"
	"log"
	"os"
	"os/signal"
	"syscall"

	"gocloud.dev/blob"
	_ "gocloud.dev/blob/s3blob"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqblob"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	bucket, err := blob.OpenBucket(ctx, os.Getenv("APP_BUCKET"))
	if err != nil {
		log.Fatal("APP_BUCKET: ", err)
	}
	cfg := kqbatch.Config{Offset: "first", Repeatable: true, Workers: 1, Processors: 4,
		ChunkSize: 200_000, ChunkBytes: 32 << 20, FlushInterval: 60, BufferBytes: 256 << 20}
	if err := cfg.LoadEnv("APP"); err != nil {
		log.Fatal(err)
	}
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{os.Getenv("APP_BROKERS")}})
	if err := kqbatch.New(k, cfg, kqblob.New(bucket, kqblob.Parquet())).Run(ctx); err != nil {
		log.Fatal(err)
	}
}
