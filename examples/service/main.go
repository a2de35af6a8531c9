// Command service is a complete consumer. Set KAFKA_BROKERS, KAFKA_TOPICS, KAFKA_GROUP, and any other field of
// Config or KafkaConfig. LISTEN has the page, probes and metrics. OPS_LISTEN has the controls, with no login.
// Dead letters go to the topic KAFKA_DEAD_LETTER_TOPIC, or else to the group's name with ".dead". It must exist.
package main

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/segmentio/kafka-go"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqhttp"
	"github.com/kqbatch/kqbatch/kqotel"
)

func main() {
	ctx, _ := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	log := slog.New(slog.NewJSONHandler(os.Stderr, nil))
	write := func(ctx context.Context, msgs []kafka.Message) error { // the bulk write goes here
		log.InfoContext(ctx, "batch", "messages", len(msgs))
		return nil
	}
	if err := run(ctx, log, write); err != nil {
		log.Error("exiting", "error", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, log *slog.Logger, write kqbatch.ProcessorFunc) error {
	var cluster kqbatch.KafkaConfig
	cfg := kqbatch.Config{Offset: "first", OrderedCommit: true, Rebalance: kqbatch.Cooperative, MaxRetry: kqbatch.RetryForever, CrashLimit: 3, ProcessTimeout: 15 * time.Second}
	registry := prometheus.NewRegistry()
	reader, readerErr := exporter.New(exporter.WithRegisterer(registry), exporter.WithoutScopeInfo())
	telemetry, telemetryErr := kqotel.New(kqotel.Config{MeterProvider: metric.NewMeterProvider(metric.WithReader(reader), metric.WithCardinalityLimit(0))})
	if err := errors.Join(cluster.LoadEnv("KAFKA"), cfg.LoadEnv("KAFKA"), readerErr, telemetryErr); err != nil {
		return err
	}
	cfg.DeadLetterTopic = cmp.Or(cfg.DeadLetterTopic, cfg.Group+".dead")
	consumer := kqbatch.New(kqbatch.NewKafka(cluster), cfg, write, telemetry.Option(), kqbatch.WithLogger(log), kqbatch.WithDeadLetterLimit(100, time.Hour))
	if _, err := telemetry.Observe(consumer); err != nil {
		return err
	}

	mux := http.NewServeMux()
	mux.Handle("/", kqhttp.Handler(consumer))
	mux.Handle("/metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	public, publicErr := net.Listen("tcp", cmp.Or(os.Getenv("LISTEN"), "127.0.0.1:8080"))
	private, privateErr := net.Listen("tcp", cmp.Or(os.Getenv("OPS_LISTEN"), "127.0.0.1:8081"))
	if err := errors.Join(publicErr, privateErr); err != nil {
		return err
	}
	go http.Serve(public, mux)                        //nolint:errcheck // until the process ends, so that probes see the drain through
	go http.Serve(private, kqhttp.Controls(consumer)) //nolint:errcheck // the same
	return consumer.Run(ctx)
}
