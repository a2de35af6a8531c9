package kqbatch_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
)

func ExampleDecode() {
	type order struct{ ID int }
	write := kqbatch.Decode(json.Unmarshal, func(_ context.Context, orders []kqbatch.Decoded[order]) error {
		for _, o := range orders {
			fmt.Println("order", o.Value.ID)
		}
		return nil
	})
	fmt.Println(write.ProcessBatch(context.Background(), []kafka.Message{
		{Topic: "orders", Offset: 0, Value: []byte(`{"id": 7}`)}, {Topic: "orders", Offset: 1, Value: []byte(`{"id"`)},
	}))
	// Output:
	// order 7
	// 1 of the batch's messages failed, the first at orders/0 offset 1: the value does not decode as kqbatch_test.order: it is not JSON at byte 5
}

func ExampleDecodeWith() {
	decode := func(_ context.Context, m kafka.Message) (int, error) {
		n, err := strconv.Atoi(string(m.Value)) // or ask a schema registry, and return its outage as it is
		if err != nil {
			return 0, kqbatch.Permanent(errors.New("the value is no number"))
		}
		return n, nil
	}
	write := kqbatch.DecodeWith(decode, func(_ context.Context, numbers []kqbatch.Decoded[int]) error {
		fmt.Println("writing", numbers[0].Value)
		return nil
	})
	fmt.Println(consume([]string{"seven", "7"}, kqbatch.Config{}, write))
	// Output:
	// writing 7
	// <nil>
}

// Give the processor to a consumer of the dead-letter topic, with Config.StopAtEnd.
func ExampleRedrive() {
	write := kqbatch.ProcessorFunc(func(_ context.Context, msgs []kafka.Message) error {
		fmt.Println(msgs[0].Topic, msgs[0].Partition, msgs[0].Offset)
		return nil
	})
	letter := kafka.Message{Topic: "orders.dead", Headers: []kafka.Header{
		{Key: "kqbatch-dlq-version", Value: []byte("1")}, {Key: "kqbatch-dlq-topic", Value: []byte("orders")},
		{Key: "kqbatch-dlq-partition", Value: []byte("3")}, {Key: "kqbatch-dlq-offset", Value: []byte("1200")},
	}}
	fmt.Println(kqbatch.Redrive(write).ProcessBatch(context.Background(), []kafka.Message{letter}))
	// Output:
	// orders 3 1200
	// <nil>
}

func ExampleThrottled() {
	calls := 0
	write := kqbatch.ProcessorFunc(func(context.Context, []kafka.Message) error {
		calls++
		if calls < 3 {
			return kqbatch.Throttled(errors.New("429 Too Many Requests"), time.Second)
		}
		fmt.Println("written in call", calls, "though MaxRetry is 0")
		return nil
	})
	fmt.Println(consume([]string{"a"}, kqbatch.Config{}, write))
	// Output:
	// written in call 3 though MaxRetry is 0
	// <nil>
}

func ExampleFatal() {
	revoked := errors.New("the credentials are revoked")
	err := consume([]string{"a"}, kqbatch.Config{}, answer(kqbatch.Fatal(revoked)))
	fmt.Println(errors.Is(err, revoked))
	// Output: true
}

func ExampleSourceOf() {
	write := kqbatch.ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
		source, _ := kqbatch.SourceOf(ctx, msgs[1])
		fmt.Println(source.Group, source.Topic, "offset", source.Offset, "committed", source.Committed)
		return nil
	})
	fmt.Println(consume([]string{"a", "b"}, kqbatch.Config{Topic: "orders", Group: "billing"}, write))
	// Output:
	// billing orders offset 1 committed 0
	// <nil>
}
