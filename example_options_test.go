package kqbatch_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
)

func ExampleWithLogger() {
	var lines strings.Builder
	logger := kqbatch.WithLogger(slog.New(slog.NewTextHandler(&lines, nil)))
	err := consume([]string{"a"}, kqbatch.Config{MaxRetry: 1}, answer(errors.New("the table is locked")), logger)
	fmt.Println(strings.Contains(lines.String(), "the table is locked"), err)
	// Output: true <nil>
}

func ExampleWithErrorHandler() {
	handler := kqbatch.WithErrorHandler(func(_ context.Context, m kafka.Message, err error) {
		fmt.Println("gave up on offset", m.Offset, "because", err)
	})
	fmt.Println(consume([]string{"a", "b"}, kqbatch.Config{MaxRetry: 2}, answer(errors.New("the sink is down")), handler))
	// Output:
	// gave up on offset 0 because the sink is down
	// gave up on offset 1 because the sink is down
	// <nil>
}

func ExampleWithBufferLen() {
	write := kqbatch.ProcessorFunc(func(_ context.Context, msgs []kafka.Message) error {
		fmt.Println("a batch of", len(msgs))
		return nil
	})
	// No more than two messages wait, so no batch is larger.
	fmt.Println(consume([]string{"a", "b", "c"}, kqbatch.Config{Processors: 1}, write, kqbatch.WithBufferLen(2)))
	// Output:
	// a batch of 2
	// a batch of 1
	// <nil>
}

func ExampleWithFlushInterval() {
	write := kqbatch.ProcessorFunc(func(_ context.Context, msgs []kafka.Message) error {
		fmt.Println("a batch of", len(msgs))
		return nil
	})
	fmt.Println(consume([]string{"a"}, kqbatch.Config{ChunkSize: 500}, write, kqbatch.WithFlushInterval(50*time.Millisecond)))
	// Output:
	// a batch of 1
	// <nil>
}

func ExampleWithOrderedCommit() {
	second := make(chan struct{})
	write := kqbatch.ProcessorFunc(func(_ context.Context, msgs []kafka.Message) error {
		if msgs[0].Offset == 0 {
			<-second // ManualCommit alone would never start it
		} else {
			defer close(second)
		}
		fmt.Println("wrote offset", msgs[0].Offset)
		return nil
	})
	fmt.Println(consume([]string{"a", "b"}, kqbatch.Config{ManualCommit: true, ChunkSize: 1}, write, kqbatch.WithOrderedCommit()))
	// Output:
	// wrote offset 1
	// wrote offset 0
	// <nil>
}

func ExampleWithBackoff() {
	pause := kqbatch.ExponentialBackoff(100*time.Millisecond, 30*time.Second)
	fmt.Println(pause(1, nil) <= 100*time.Millisecond, pause(20, nil) >= 15*time.Second)
	fmt.Println(consume([]string{"a"}, kqbatch.Config{MaxRetry: 3}, answer(errors.New("busy")), kqbatch.WithBackoff(pause)))
	// Output:
	// true true
	// <nil>
}

func ExampleWithLimiter() {
	limiter := kqbatch.WithLimiter(func(_ context.Context, messages int) error { // or a rate.Limiter's WaitN
		fmt.Println("asking for", messages)
		return nil
	})
	fmt.Println(consume([]string{"a", "b", "c"}, kqbatch.Config{ChunkSize: 2}, answer(nil), limiter))
	// Output:
	// asking for 2
	// asking for 1
	// <nil>
}

func ExampleWithDeadLetter() {
	store := kqbatch.WithDeadLetter(func(_ context.Context, failures []kqbatch.Failure) error {
		for _, f := range failures {
			fmt.Printf("storing offset %d after %d attempts: %v\n", f.Message.Offset, f.Attempts, f.Err)
		}
		return nil // an error would hold the commit, and bring them again
	})
	fmt.Println(consume([]string{"a"}, kqbatch.Config{MaxRetry: 2}, answer(errors.New("refused")), store))
	// Output:
	// storing offset 0 after 3 attempts: refused
	// <nil>
}

func ExampleWithDeadLetterTopic() {
	refuse := answer(kqbatch.Permanent(errors.New("no such customer")))
	stored := kqbatch.WithErrorHandler(func(_ context.Context, m kafka.Message, _ error) {
		fmt.Println("offset", m.Offset, "is in orders.dead")
	})
	fmt.Println(consume([]string{"a"}, kqbatch.Config{Topic: "orders"}, refuse, kqbatch.WithDeadLetterTopic("orders.dead"), stored))
	// Output:
	// offset 0 is in orders.dead
	// <nil>
}

func ExampleWithDeadLetterLimit() {
	refusals := 3
	write := kqbatch.ProcessorFunc(func(_ context.Context, msgs []kafka.Message) error {
		refusals--
		if refusals >= 0 {
			return kqbatch.Permanent(errors.New("a bad deploy"))
		}
		fmt.Println("wrote offset", msgs[0].Offset)
		return nil
	})
	fmt.Println(consume([]string{"a", "b"}, kqbatch.Config{ChunkSize: 1, Processors: 1}, write,
		kqbatch.WithErrorHandler(func(_ context.Context, m kafka.Message, _ error) { fmt.Println("gave up on offset", m.Offset) }),
		kqbatch.WithDeadLetterLimit(1, time.Hour)))
	// Output:
	// gave up on offset 0
	// wrote offset 1
	// <nil>
}

func ExampleWithBisect() {
	write := kqbatch.ProcessorFunc(func(_ context.Context, msgs []kafka.Message) error {
		if slices.ContainsFunc(msgs, func(m kafka.Message) bool { return string(m.Value) == "bad" }) {
			return kqbatch.Permanent(errors.New("some row is invalid"))
		}
		return nil
	})
	fmt.Println(consume([]string{"a", "b", "bad", "d"}, kqbatch.Config{}, write, kqbatch.WithBisect(10),
		kqbatch.WithErrorHandler(func(_ context.Context, m kafka.Message, _ error) { fmt.Println("gave up on offset", m.Offset) })))
	// Output:
	// gave up on offset 2
	// <nil>
}

func ExampleWithPanicAsError() {
	write := kqbatch.ProcessorFunc(func(context.Context, []kafka.Message) error { panic("a bug") })
	fmt.Println(consume([]string{"a"}, kqbatch.Config{OrderedCommit: true}, write, kqbatch.WithPanicAsError(),
		kqbatch.WithErrorHandler(func(_ context.Context, _ kafka.Message, err error) {
			if p, ok := errors.AsType[*kqbatch.PanicError](err); ok {
				fmt.Println("panicked with", p.Value)
			}
		})))
	// Output:
	// panicked with a bug
	// <nil>
}

func ExampleWithHooks() {
	hooks := kqbatch.WithHooks(kqbatch.Hooks{OnCommit: func(e kqbatch.CommitEvent) { fmt.Println("committed", e.Offsets) }})
	fmt.Println(consume([]string{"a", "b"}, kqbatch.Config{Topic: "orders", OrderedCommit: true}, answer(nil), hooks))
	// Output:
	// committed [{orders 0 2}]
	// <nil>
}
