//go:build !race

// The race detector's runtime sometimes aborts under testing/synctest.

package kqtest

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"

	"github.com/kqbatch/kqbatch"
)

func TestARunThatCannotEndFailsWithItsCause(t *testing.T) {
	for cause, tc := range map[string]struct {
		process kqbatch.ProcessorFunc
		option  kqbatch.Option
	}{
		"the last error was: the sink is down": {process: answering(func() error { return errSink })},
		"panic: a bug":                         {process: answering(func() error { panic("a bug") })},
		"a call has not returned":              {process: func(ctx context.Context, _ []kafka.Message) error { <-ctx.Done(); return nil }},
		"dead-letter limit":                    {answering(func() error { return kqbatch.Permanent(errSink) }), kqbatch.WithDeadLetterLimit(0, time.Hour)},
		"an error from the limiter":            {answering(nil), kqbatch.WithLimiter(func(context.Context, int) error { return errSink })},
	} {
		synctest.Test(t, func(t *testing.T) {
			assert.Contains(t, failureOf(t, tc.process, values("a"), tc.option), cause)
		})
	}
}
