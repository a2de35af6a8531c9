package kqbatch_test

import (
	"context"
	"log"
	"testing"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqtest"
)

// noTest stands in for the *testing.T that an example does not have.
type noTest struct{ testing.TB }

func (noTest) Helper()                  {}
func (noTest) Log(...any)               {}
func (noTest) Fatal(args ...any)        { log.Fatal(args...) }
func (noTest) Context() context.Context { return context.Background() }

// consume is New and Run for the examples, over a topic in memory that has these values.
func consume(values []string, cfg kqbatch.Config, p kqbatch.BatchProcessor, opts ...kqbatch.Option) error {
	msgs := make([]kafka.Message, len(values))
	for i, value := range values {
		msgs[i].Value = []byte(value)
	}
	return kqtest.Run(noTest{}, cfg, p, msgs, opts...).Err
}

// answer returns a processor whose every call returns err.
func answer(err error) kqbatch.ProcessorFunc {
	return func(context.Context, []kafka.Message) error { return err }
}
