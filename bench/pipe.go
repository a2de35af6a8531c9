package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
)

var pipeData = dataset{Name: "pipe", Partitions: 6, Messages: 12_000_000, Keys: "uniform"}

const franzLoop = "franz-go, whole polls"

// runPipe prints the rate of reading a topic, changing each value, and writing that to another
// topic. No contender commits a message before its output is stored.
func runPipe(ctx context.Context, w io.Writer, brokers []string) error {
	if err := pipeData.fill(ctx, brokers); err != nil {
		return err
	}
	admin, err := kadm.NewOptClient(kgo.SeedBrokers(brokers...))
	if err != nil {
		return err
	}
	defer admin.Close()
	runs := []struct {
		name string
		run  pipe
	}{
		{franzLoop, franzPipe(0)},
		{"franz-go, polls of 200", franzPipe(200)},
		{"kqbatch, batches of 200", ourPipe(200)},
		{"kqbatch, batches of 5,000", ourPipe(5000)},
	}
	all := results{}
	for round := range *rounds + 1 {
		for i := range runs {
			contender := runs[(i+round)%len(runs)]
			output := rig.Name()
			if err := rig.CreateTopic(ctx, admin, output, pipeData.Partitions); err != nil {
				return err
			}
			perSecond, err := contender.run(ctx, brokers, output)
			_, deleteErr := admin.DeleteTopic(ctx, output)
			if err := errors.Join(err, deleteErr); err != nil {
				return err
			}
			if key := [2]string{"", contender.name}; round > 0 { // the first warms the broker up
				all[key] = append(all[key], sample{Rate: perSecond})
			}
		}
	}
	header(w, "Contender", "Messages/s", "Spread", "Rate ÷ franz-go's")
	for _, contender := range runs {
		perSecond, spread := all.figures("", contender.name, rate)
		fmt.Fprintf(w, "| %s | %.0f | %.1f %% | %s |\n", contender.name, perSecond, 100*spread, all.paired("", contender.name, franzLoop, rate))
	}
	return nil
}

func change(value []byte) []byte { return bytes.Clone(value[1:]) }

// A pipe returns the messages that it has passed on in each second.
type pipe func(ctx context.Context, brokers []string, output string) (float64, error)

func ourPipe(chunk int) pipe {
	return func(ctx context.Context, brokers []string, output string) (float64, error) {
		producer := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: brokers}).NewProducer(output)
		cfg := kqbatch.Config{Topic: pipeData.topic(), Group: rig.Name(), Offset: "first", OrderedCommit: true, Workers: 1, ChunkSize: chunk}
		perSecond, err := timed(ctx, brokers, cfg, kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
			for i := range msgs {
				msgs[i].Value = change(msgs[i].Value)
			}
			return producer.Send(ctx, msgs...)
		}))
		return perSecond, errors.Join(err, producer.Close())
	}
}

// franzPipe polls up to chunk messages, or with 0 all that are fetched.
func franzPipe(chunk int) pipe {
	return func(ctx context.Context, brokers []string, output string) (float64, error) {
		return timeFranzPipe(ctx, brokers, output, chunk)
	}
}

// timeFranzPipe measures as timed does.
func timeFranzPipe(ctx context.Context, brokers []string, output string, chunk int) (float64, error) {
	client, err := kgo.NewClient(kgo.SeedBrokers(brokers...), kgo.ConsumeTopics(pipeData.topic()), kgo.ConsumerGroup(rig.Name()), kgo.DisableAutoCommit(),
		kgo.DefaultProduceTopic(output), kgo.ProducerBatchCompression(kgo.NoCompression()))
	if err != nil {
		return 0, err
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	epoch := sync.OnceValue(time.Now)
	var calls []call
	for len(calls) == 0 || time.Since(epoch()) < 5*time.Second {
		fetches := client.PollRecords(ctx, chunk)
		start := time.Since(epoch())
		changed := make([]*kgo.Record, 0, fetches.NumRecords())
		for r := range fetches.RecordsAll() {
			changed = append(changed, &kgo.Record{Key: r.Key, Value: change(r.Value), Timestamp: r.Timestamp})
		}
		if err := errors.Join(fetches.Err(), client.ProduceSync(ctx, changed...).FirstErr(), client.CommitUncommittedOffsets(ctx)); err != nil {
			return 0, err
		}
		calls = append(calls, call{start.Seconds(), time.Since(epoch()).Seconds(), len(changed)})
	}
	perSecond, _ := steady(calls, 1, 5)
	return perSecond, nil
}
