// Package kqotel reports a kqbatch consumer to OpenTelemetry: metrics and spans
// under version 1.45.0 of the messaging conventions, and gauges for what holds
// the commit back. docs/monitoring.md lists the names.
package kqotel

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kerr"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/semconv/v1.45.0/messagingconv"
	"go.opentelemetry.io/otel/trace"

	"github.com/kqbatch/kqbatch"
)

const scope = "github.com/kqbatch/kqbatch/kqotel"

// Config chooses where telemetry goes. A nil field takes its default.
type Config struct {
	MeterProvider  metric.MeterProvider // default otel.GetMeterProvider()
	TracerProvider trace.TracerProvider // default otel.GetTracerProvider()
	// Propagator reads and writes the trace context in a message's headers. Default
	// W3C Trace Context.
	Propagator propagation.TextMapPropagator
}

// Telemetry holds the instruments. One may serve many consumers.
type Telemetry struct {
	meter      metric.Meter
	tracer     trace.Tracer
	propagator propagation.TextMapPropagator

	consumed  messagingconv.ClientConsumedMessages
	process   messagingconv.ProcessDuration
	operation messagingconv.ClientOperationDuration
}

// New creates the instruments.
func New(cfg Config) (*Telemetry, error) {
	if cfg.MeterProvider == nil {
		cfg.MeterProvider = otel.GetMeterProvider()
	}
	if cfg.TracerProvider == nil {
		cfg.TracerProvider = otel.GetTracerProvider()
	}
	if cfg.Propagator == nil {
		cfg.Propagator = propagation.TraceContext{}
	}
	t := &Telemetry{
		meter:      cfg.MeterProvider.Meter(scope, metric.WithSchemaURL(semconv.SchemaURL)),
		tracer:     cfg.TracerProvider.Tracer(scope, trace.WithSchemaURL(semconv.SchemaURL)),
		propagator: cfg.Propagator,
	}
	// The conventions' advice; the SDK's default buckets suit milliseconds.
	seconds := metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
	var errs [3]error
	t.consumed, errs[0] = messagingconv.NewClientConsumedMessages(t.meter)
	t.process, errs[1] = messagingconv.NewProcessDuration(t.meter, seconds)
	t.operation, errs[2] = messagingconv.NewClientOperationDuration(t.meter, seconds)
	return t, errors.Join(errs[:]...)
}

// Option returns the option that records a consumer's batches and commits. The
// processor's context then carries the batch's span.
func (t *Telemetry) Option() kqbatch.Option {
	return kqbatch.WithHooks(kqbatch.Hooks{OnBatchStart: t.batchStart, OnBatchEnd: t.batchEnd, OnCommit: t.commit})
}

// attributes names the destination only if there is just one.
func attributes(group, operation string, topics []string, more ...attribute.KeyValue) []attribute.KeyValue {
	attrs := append(more, semconv.MessagingSystemNameKafka, semconv.MessagingConsumerGroupName(group), semconv.MessagingOperationName(operation))
	topics = slices.Compact(topics)
	if len(topics) == 1 {
		attrs = append(attrs, semconv.MessagingDestinationName(topics[0]))
	}
	return attrs
}

func (t *Telemetry) batchStart(ctx context.Context, e kqbatch.BatchStart) context.Context {
	var (
		links  []trace.Link
		counts = map[string]int64{}
		topics []string
	)
	for i := range e.Messages {
		m := &e.Messages[i]
		counts[m.Topic]++
		if counts[m.Topic] == 1 {
			topics = append(topics, m.Topic)
		}
		if len(m.Headers) == 0 {
			continue
		}
		if origin := trace.SpanContextFromContext(t.propagator.Extract(context.Background(), headers(m.Headers))); origin.IsValid() {
			links = append(links, trace.Link{SpanContext: origin, Attributes: []attribute.KeyValue{
				semconv.MessagingDestinationName(m.Topic), partitionID(m.Partition), semconv.KafkaOffsetKey.Int64(m.Offset),
			}})
		}
	}
	for topic, n := range counts {
		t.consumed.AddSet(ctx, n, attribute.NewSet(attributes(e.Group, "process", []string{topic})...))
	}
	name := "process"
	if len(topics) == 1 {
		name += " " + topics[0]
	}
	ctx, _ = t.tracer.Start(ctx, name, trace.WithSpanKind(trace.SpanKindConsumer), trace.WithNewRoot(), trace.WithLinks(links...),
		trace.WithAttributes(attributes(e.Group, "process", topics, semconv.MessagingOperationTypeProcess, semconv.MessagingBatchMessageCount(len(e.Messages)))...))
	return ctx
}

func (t *Telemetry) batchEnd(ctx context.Context, e kqbatch.BatchEnd) {
	var failure []attribute.KeyValue
	switch {
	case e.CutShort:
		failure = append(failure, semconv.ErrorTypeKey.String("cut_short"))
	case e.Failed > 0:
		failure = append(failure, semconv.ErrorTypeKey.String("given_up"))
	}
	span := trace.SpanFromContext(ctx)
	span.SetAttributes(append(failure, attribute.Int("kqbatch.attempts", e.Attempts))...)
	if failure != nil {
		description := ""
		if e.Err != nil {
			description = e.Err.Error()
		}
		span.SetStatus(codes.Error, description)
	}
	span.End()

	var topics []string
	for _, r := range e.Offsets {
		topics = append(topics, r.Topic)
	}
	t.process.RecordSet(ctx, e.Duration.Seconds(), attribute.NewSet(attributes(e.Group, "process", topics, failure...)...))
}

func (t *Telemetry) commit(e kqbatch.CommitEvent) {
	var topics []string
	for _, o := range e.Offsets {
		topics = append(topics, o.Topic)
	}
	attrs := attributes(e.Group, "commit", topics, semconv.MessagingOperationTypeSettle)
	if code := kafka.Error(0); errors.As(e.Err, &code) {
		attrs = append(attrs, semconv.ErrorTypeKey.String(nameOf(code)))
	} else if e.Err != nil {
		attrs = append(attrs, semconv.ErrorTypeOther)
	}
	t.operation.RecordSet(context.Background(), e.Duration.Seconds(), attribute.NewSet(attrs...))
}

// nameOf also names the codes that are newer than kafka-go.
func nameOf(code kafka.Error) string {
	if known := kerr.TypedErrorForCode(int16(code)); code.Title() == "" && known != nil && known.Code == int16(code) {
		return known.Message
	}
	return cmp.Or(code.Title(), strconv.Itoa(int(code)))
}

// headers is a read-only propagation.TextMapCarrier. The last of a name counts.
type headers []kafka.Header

func (h headers) Get(key string) string {
	for _, header := range slices.Backward(h) {
		if header.Key == key {
			return string(header.Value)
		}
	}
	return ""
}

func (h headers) Set(string, string) {}

func (h headers) Keys() []string {
	keys := make([]string, len(h))
	for i, header := range h {
		keys[i] = header.Key
	}
	return keys
}
