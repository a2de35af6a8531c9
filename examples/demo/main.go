// Command demo drains one topic through a slow sink twice, in clamped mode and
// with OrderedCommit, and checks that each run saw every message exactly once. It then
// crashes a consumer under live traffic, with and without Repeatable, and counts the duplicates.
// With -serve, it shows the operator's page instead.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"log/slog"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/term"

	"github.com/kqbatch/kqbatch"
)

const (
	processors = 16
	chunkSize  = 200
	sinkTime   = 20 * time.Millisecond
)

func main() {
	brokers := flag.String("brokers", "", "comma-separated brokers, on which topics are created and deleted (default: an embedded broker)")
	messages := flag.Int("messages", 96_000, "messages in the topic")
	address := flag.String("serve", "", "instead, serve the page of a running consumer at this address, such as localhost:8080")
	flag.Parse()
	log.SetFlags(0)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	var err error
	if *address != "" {
		err = serve(ctx, os.Stdout, *address)
	} else {
		err = run(ctx, os.Stdout, *brokers, *messages)
	}
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, out io.Writer, brokers string, messages int) error {
	if messages < 1 || messages > 5_000_000 {
		return fmt.Errorf("-messages is %d; want 1 to 5000000", messages)
	}
	addrs := strings.Fields(strings.ReplaceAll(brokers, ",", " "))
	if len(addrs) == 0 {
		fake, err := kfake.NewCluster(kfake.NumBrokers(1))
		if err != nil {
			return err
		}
		defer fake.Close()
		addrs = fake.ListenAddrs()
	}
	admin, err := kadm.NewOptClient(kgo.SeedBrokers(addrs...), kgo.RetryTimeout(5*time.Second))
	if err != nil {
		return err
	}
	defer admin.Close()
	topic := "kqbatch-demo-" + strings.ToLower(rand.Text()[:8])
	topics := []string{topic, topic + "-plain", topic + "-repeatable"}
	defer admin.DeleteTopics(context.WithoutCancel(ctx), topics...) //nolint:errcheck // best effort
	for _, name := range topics {
		if _, err := admin.CreateTopic(ctx, 1, -1, nil, name); err != nil {
			return fmt.Errorf("creating a topic on %v: %w", addrs, err)
		}
	}

	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: addrs})
	if err := fill(ctx, k.NewProducer(topic), messages); err != nil {
		return err
	}
	fmt.Fprintf(out, "%d messages in one partition; the sink takes %v for a batch of %d\n", messages, sinkTime, chunkSize)

	cfg := kqbatch.Config{Topic: topic, Offset: "first", Workers: 1, ChunkSize: chunkSize, ManualCommit: true}
	clamped, err := drain(ctx, out, k, cfg, "clamped", messages)
	if err != nil {
		return err
	}
	cfg.OrderedCommit = true
	cfg.Processors = processors
	ordered, err := drain(ctx, out, k, cfg, "ordered", messages)
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "OrderedCommit with %d processors ran at %.1f times the clamped rate\n", processors, ordered/clamped)

	fmt.Fprintf(out, "\n%d crashes under live traffic; the sink ignores a batch whose id it has had\n", crashes)
	if err := showCrashes(ctx, out, addrs, topics[1], false); err != nil {
		return err
	}
	return showCrashes(ctx, out, addrs, topics[2], true)
}

func fill(ctx context.Context, producer *kqbatch.Producer, n int) error {
	msgs := make([]kafka.Message, n)
	for i := range msgs {
		msgs[i].Value = strconv.AppendInt(nil, int64(i), 10)
	}
	return errors.Join(producer.Send(ctx, msgs...), producer.Close())
}

// A sink counts how often it has seen each message, by the number in its value.
type sink struct {
	mu          sync.Mutex
	seen        []int
	distinct    int
	first, last time.Time
}

func (s *sink) ProcessBatch(_ context.Context, msgs []kafka.Message) error {
	began := time.Now()
	time.Sleep(sinkTime)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.last = time.Now()
	if s.first.IsZero() || began.Before(s.first) {
		s.first = began
	}
	for _, m := range msgs {
		n, err := strconv.Atoi(string(m.Value))
		if err != nil {
			return err
		}
		s.seen[n]++
		if s.seen[n] == 1 {
			s.distinct++
		}
	}
	return nil
}

// drain consumes until the whole topic is committed, and returns the rate.
func drain(ctx context.Context, out io.Writer, k *kqbatch.Kafka, cfg kqbatch.Config, mode string, messages int) (float64, error) {
	cfg.Group = cfg.Topic + "-" + mode
	s := &sink{seen: make([]int, messages)}
	consumer := kqbatch.New(k, cfg, s,
		kqbatch.WithFlushInterval(sinkTime),
		kqbatch.WithLogger(slog.New(slog.NewTextHandler(io.Discard, nil))))
	if err := consumer.Start(ctx); err != nil {
		return 0, err
	}
	unhealthy := watch(ctx, terminal(out), consumer, mode, int64(messages))
	stopCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	if err := errors.Join(unhealthy, consumer.Stop(stopCtx)); err != nil {
		return 0, err
	}

	lost := messages - s.distinct
	repeated := 0
	for _, times := range s.seen {
		repeated += max(times-1, 0)
	}
	rate := float64(messages) / s.last.Sub(s.first).Seconds()
	fmt.Fprintf(terminal(out), "\r%50s\r", "")
	fmt.Fprintf(out, "%-8s %7.0f messages/s, %d lost, %d repeated\n", mode, rate, lost, repeated)
	if lost > 0 || repeated > 0 {
		return 0, errors.New("messages were lost or repeated")
	}
	return rate, nil
}

// terminal returns out if a person is watching it, and otherwise nowhere.
func terminal(out io.Writer) io.Writer {
	if file, ok := out.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		return out
	}
	return io.Discard
}

// watch shows the committed offset until it reaches end, or stops moving.
func watch(ctx context.Context, out io.Writer, consumer *kqbatch.Consumer, mode string, end int64) error {
	for committed, moved := int64(0), time.Now(); committed < end; time.Sleep(100 * time.Millisecond) {
		if partitions := consumer.Stats().Partitions; len(partitions) > 0 && partitions[0].Committed > committed {
			committed = partitions[0].Committed
			moved = time.Now()
			fmt.Fprintf(out, "\r%-8s [%-30s] %3d%%", mode, strings.Repeat("#", int(min(30*committed/end, 30))), 100*committed/end)
		}
		if ctx.Err() != nil || time.Since(moved) > 20*time.Second {
			return errors.Join(errors.New("the consumer has stopped making progress"), ctx.Err(), consumer.Healthy())
		}
	}
	return nil
}
