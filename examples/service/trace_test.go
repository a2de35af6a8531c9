package main

import (
	"testing"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqotel"
	"github.com/kqbatch/kqbatch/test/rig"
)

func TestATraceGoesThroughTheProducer(t *testing.T) {
	cluster := rig.New(t)
	topic := cluster.Topic(1)
	telemetry, err := kqotel.New(kqotel.Config{})
	require.NoError(t, err)
	producer := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: cluster.Addrs}).NewProducer(topic, telemetry.ProducerOption())
	ctx, span := sdktrace.NewTracerProvider().Tracer("test").Start(t.Context(), "batch")
	defer span.End()

	msgs := []kafka.Message{{}, {Headers: []kafka.Header{{Key: "traceparent", Value: []byte("its own")}}}}
	require.NoError(t, producer.Send(ctx, msgs...))
	assert.Nil(t, msgs[0].Headers, "the caller's messages are not changed")
	require.NoError(t, producer.Push(ctx, 1))
	require.NoError(t, producer.Push(t.Context(), 2))
	require.NoError(t, producer.Close())

	var got [][]kgo.RecordHeader
	for _, r := range cluster.Read(topic) {
		got = append(got, append([]kgo.RecordHeader(nil), r.Headers...))
	}
	parent := func(value string) []kgo.RecordHeader {
		return []kgo.RecordHeader{{Key: "traceparent", Value: []byte(value)}}
	}
	ours := parent("00-" + span.SpanContext().TraceID().String() + "-" + span.SpanContext().SpanID().String() + "-01")
	assert.Equal(t, [][]kgo.RecordHeader{ours, parent("its own"), ours, nil}, got)
}
