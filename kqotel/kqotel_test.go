package kqotel

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/kqbatch/kqbatch"
)

// examples/service tests this package against a running consumer and a real scrape.
func TestSpansAndMetrics(t *testing.T) {
	reader, spans := sdkmetric.NewManualReader(), tracetest.NewSpanRecorder()
	telemetry, err := New(Config{
		MeterProvider:  sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)),
		TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)),
	})
	require.NoError(t, err)
	parent := func(value string) []kafka.Header { return []kafka.Header{{Key: "traceparent", Value: []byte(value)}} }
	origin := kqbatch.Origin{Group: "g"}

	ctx := telemetry.batchStart(t.Context(), kqbatch.BatchStart{Origin: origin, Messages: []kafka.Message{
		{Topic: "orders", Offset: 7, Headers: parent("00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01")},
		{Topic: "orders", Offset: 8, Headers: parent("nonsense")},
		{Topic: "orders", Offset: 9, Headers: parent("00-1af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01")},
	}})
	assert.True(t, trace.SpanFromContext(ctx).IsRecording())
	telemetry.batchEnd(ctx, kqbatch.BatchEnd{Origin: origin, Offsets: []kqbatch.OffsetRange{{Topic: "orders"}}, Failed: 1, Err: errors.New("a bad row"), Duration: time.Second})
	telemetry.commit(kqbatch.CommitEvent{Origin: origin, Offsets: []kqbatch.PartitionOffset{{Topic: "a"}, {Topic: "b"}}, Err: kafka.IllegalGeneration})

	require.Len(t, spans.Ended(), 1)
	span := spans.Ended()[0]
	assert.Equal(t, "process orders", span.Name())
	assert.Equal(t, trace.SpanKindConsumer, span.SpanKind())
	assert.Equal(t, sdktrace.Status{Code: codes.Error, Description: "a bad row"}, span.Status())
	assert.Contains(t, span.Attributes(), attribute.Int("messaging.batch.message_count", 3))
	require.Len(t, span.Links(), 2)
	assert.Equal(t, "1af7651916cd43dd8448eb211c80319c", span.Links()[1].SpanContext.TraceID().String())
	assert.Contains(t, span.Links()[1].Attributes, attribute.Int("kafka.offset", 9))

	var collected metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(context.Background(), &collected))
	type point struct {
		unit, attributes string
		value            float64
	}
	got := map[string]point{}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		switch data := m.Data.(type) {
		case metricdata.Sum[int64]:
			got[m.Name] = point{m.Unit, data.DataPoints[0].Attributes.Encoded(attribute.DefaultEncoder()), float64(data.DataPoints[0].Value)}
		case metricdata.Histogram[float64]:
			got[m.Name] = point{m.Unit, data.DataPoints[0].Attributes.Encoded(attribute.DefaultEncoder()), data.DataPoints[0].Sum}
		}
	}
	const processing = "messaging.consumer.group.name=g,messaging.destination.name=orders,messaging.operation.name=process,messaging.system.name=kafka"
	assert.Equal(t, map[string]point{
		"messaging.client.consumed.messages": {"{message}", processing, 3},
		"messaging.process.duration":         {"s", "error.type=given_up," + processing, 1},
		"messaging.client.operation.duration": {"s", "error.type=Illegal Generation,messaging.consumer.group.name=g," +
			"messaging.operation.name=commit,messaging.operation.type=settle,messaging.system.name=kafka", 0},
	}, got)
}

func TestEveryErrorCodeHasAType(t *testing.T) {
	assert.Equal(t, "STALE_MEMBER_EPOCH", nameOf(113))
	assert.Equal(t, "30000", nameOf(30_000))
}

func TestTheLimitAndTheTimeThrottledAreObserved(t *testing.T) {
	reader := sdkmetric.NewManualReader()
	telemetry, err := New(Config{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))})
	require.NoError(t, err)
	cfg := kqbatch.Config{Topic: "t", Group: "g", Adaptive: true, Workers: 1, Processors: 3}
	idle := kqbatch.ProcessorFunc(func(context.Context, []kafka.Message) error { return nil })
	_, err = telemetry.Observe(kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{"localhost"}}), cfg, idle))
	require.NoError(t, err)

	var collected metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(t.Context(), &collected))
	got := map[string]metricdata.Aggregation{}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		got[m.Name] = m.Data
	}
	assert.EqualValues(t, 3, got["kqbatch.concurrency.limit"].(metricdata.Gauge[int64]).DataPoints[0].Value)
	assert.True(t, got["kqbatch.throttled.time"].(metricdata.Sum[float64]).IsMonotonic)
	assert.True(t, got["kqbatch.expired.messages"].(metricdata.Sum[int64]).IsMonotonic)
}

func TestTwoConsumersOfOneGroupHaveGaugesOfTheirOwn(t *testing.T) {
	reader := sdkmetric.NewManualReader()
	provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))
	idle := kqbatch.ProcessorFunc(func(context.Context, []kafka.Message) error { return nil })
	for _, processors := range []int{1, 2} {
		telemetry, err := New(Config{MeterProvider: provider})
		require.NoError(t, err)
		cfg := kqbatch.Config{Topic: "t", Group: "twins", Adaptive: true, Workers: 1, Processors: processors}
		registration, err := telemetry.Observe(kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: []string{"localhost"}}), cfg, idle))
		require.NoError(t, err)
		defer func() { assert.NoError(t, registration.Unregister()) }()
	}
	var collected metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(t.Context(), &collected))
	limits := map[string]int64{}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		if m.Name == "kqbatch.concurrency.limit" {
			for _, point := range m.Data.(metricdata.Gauge[int64]).DataPoints {
				limits[point.Attributes.Encoded(attribute.DefaultEncoder())] = point.Value
			}
		}
	}
	assert.Equal(t, map[string]int64{"messaging.consumer.group.name=twins": 1, "kqbatch.instance=1,messaging.consumer.group.name=twins": 2}, limits)
}
