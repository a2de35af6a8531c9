// This program uses kqblob. Arguments: a broker and a topic.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"path"

	"gocloud.dev/blob"
	"gocloud.dev/blob/memblob"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqblob"
)

func main() {
	bucket := memblob.OpenBucket(nil)
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{os.Args[1]}})
	cfg := kqbatch.Config{Topic: os.Args[2], Group: os.Args[2] + "-blob", Workers: 1, Repeatable: true, StopAtEnd: true}
	if err := kqbatch.New(k, cfg, kqblob.New(bucket, kqblob.Parquet())).Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	objects, _, err := bucket.ListPage(context.Background(), blob.FirstPageToken, 10, nil)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(len(objects), path.Ext(objects[0].Key))
}
