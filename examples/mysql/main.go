// Command mysql copies a topic into a table, exactly once. The database is the one that
// DATABASE_DSN names, such as app:secret@tcp(localhost:3306)/shop. sink.go works for any
// database/sql driver, given its placeholders and column types.
package main

import (
	"context"
	"database/sql"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	_ "github.com/go-sql-driver/mysql"

	"github.com/kqbatch/kqbatch"
)

func main() {
	brokers := flag.String("brokers", "localhost:9092", "comma-separated brokers")
	cfg := kqbatch.Config{Offset: "first", Repeatable: true, Workers: 1, ChunkBytes: 4 << 20, ProcessTimeout: 15 * time.Second}
	flag.StringVar(&cfg.Topic, "topic", "events", "topic to read")
	flag.StringVar(&cfg.Group, "group", "mysql", "consumer group")
	flag.StringVar(&cfg.InstanceID, "instance", "", "a name for this process, with which a restart does not wait for the group")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, *brokers, cfg)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, brokers string, cfg kqbatch.Config) error {
	db, err := sql.Open("mysql", os.Getenv("DATABASE_DSN"))
	if err != nil {
		return err
	}
	defer db.Close()
	s := &sink{db}
	if err := s.createTables(ctx); err != nil {
		return fmt.Errorf("creating the tables in DATABASE_DSN: %w", err)
	}
	go func() {
		for range time.Tick(10 * time.Minute) { // not at once: the replays after a long stop go first
			if err := s.prune(ctx, time.Now().Add(-keepIDs)); err != nil {
				log.Print("pruning the ids: ", err)
			}
		}
	}()
	return kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{brokers}}), cfg, s).Run(ctx)
}
