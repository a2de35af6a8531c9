package kqtest_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqtest"
)

// example stands in for a test's *testing.T.
type example struct{ testing.TB }

func (example) Helper()                  {}
func (example) Log(...any)               {}
func (example) Context() context.Context { return context.Background() }

func ExampleRun() {
	write := kqbatch.ProcessorFunc(func(context.Context, []kafka.Message) error { return errors.New("the sink is down") })
	result := kqtest.Run(example{}, kqbatch.Config{MaxRetry: 2}, write, []kafka.Message{{Value: []byte("a")}})
	fmt.Println(len(result.Calls), "calls, and then:", result.Failed[0].Err)
	// Output: 3 calls, and then: the sink is down
}
