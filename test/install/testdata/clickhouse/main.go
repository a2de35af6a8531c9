// This program uses kqclickhouse. Arguments: a broker, a topic and ClickHouse's HTTP address.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/ClickHouse/clickhouse-go/v2"
	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"
	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqclickhouse"
)

func main() {
	ctx := context.Background()
	conn, err := clickhouse.Open(&clickhouse.Options{Protocol: clickhouse.HTTP, Addr: []string{os.Args[3]}})
	if err == nil {
		err = conn.Exec(ctx, "CREATE OR REPLACE TABLE t (v String) ENGINE = MergeTree ORDER BY v SETTINGS non_replicated_deduplication_window = 100")
	}
	if err != nil {
		log.Fatal(err)
	}
	sink := kqclickhouse.New(conn, "t", func(_ context.Context, block driver.Batch, msgs []kafka.Message) error {
		return block.Append(msgs[0].Value)
	})
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{os.Args[1]}})
	cfg := kqbatch.Config{Topic: os.Args[2], Group: os.Args[2] + "-clickhouse", Workers: 1, Repeatable: true, StopAtEnd: true}
	if err := kqbatch.New(k, cfg, sink).Run(ctx); err != nil {
		log.Fatal(err)
	}
	var value string
	if err := conn.QueryRow(ctx, "SELECT v FROM t").Scan(&value); err != nil {
		log.Fatal(err)
	}
	fmt.Println("got", value)
}
