package kqotel

import (
	"context"
	"maps"
	"slices"

	"github.com/segmentio/kafka-go"
	"go.opentelemetry.io/otel/propagation"

	"github.com/kqbatch/kqbatch"
)

// ProducerOption returns the option that writes the trace of the context of Send or Push into each
// message's headers. In a processor that is the batch's span, so the next consumer links to it.
// A message that is passed on with a trace of its own keeps that.
func (t *Telemetry) ProducerOption() kqbatch.ProducerOption {
	return kqbatch.WithHeaders(func(ctx context.Context) (headers []kafka.Header) {
		fields := propagation.MapCarrier{}
		t.propagator.Inject(ctx, fields)
		for _, key := range slices.Sorted(maps.Keys(fields)) {
			headers = append(headers, kafka.Header{Key: key, Value: []byte(fields[key])})
		}
		return headers
	})
}
