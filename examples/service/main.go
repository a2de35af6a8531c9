// Command service is a complete consumer: it drains on SIGTERM within a 30 s
// grace period, and serves probes, statistics and Prometheus metrics.
//
//	KAFKA_TOPICS, KAFKA_GROUP    required; topics are comma-separated
//	KAFKA_BROKERS                default localhost:9092
//	KAFKA_DEAD_LETTER_TOPIC      default KAFKA_GROUP.dead
//	KAFKA_PROCESSORS and so on   any field of kqbatch.Config
//	KAFKA_TLS, KAFKA_CA_FILE     true, or a file of PEM certificates, turns TLS on
//	KAFKA_SASL                   PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512,
//	                             with KAFKA_USERNAME and KAFKA_PASSWORD
//	STALL_TIMEOUT                default 5m
//	LISTEN                       default 127.0.0.1:8080; in a container, use :8080
//	OPS_LISTEN                   default 127.0.0.1:8081; it has no login
//
// /healthz fails for any cause, /livez only for a stall. /stats is JSON.
// An operator can POST these to OPS_LISTEN:
//
//	/pause?topic=T&partition=3, /resume?topic=T   with no partition, all of them
//	/seek?topic=T&partition=3&offset=1201, /seek?ago=1h   the second only goes back
//	/redrive   writes the dead letters again; those that fail go to their topic + ".again"
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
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
	otelprometheus "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqotel"
)

func main() {
	log := slog.New(slog.NewJSONHandler(os.Stderr, nil))
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once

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
	s, err := settingsFromEnv()
	if err != nil {
		return err
	}
	registry := prometheus.NewRegistry()
	exporter, err := otelprometheus.New(otelprometheus.WithRegisterer(registry), otelprometheus.WithoutScopeInfo())
	if err != nil {
		return err
	}
	telemetry, err := kqotel.New(kqotel.Config{MeterProvider: metric.NewMeterProvider(metric.WithReader(exporter))})
	if err != nil {
		return err
	}
	consume := func(cfg kqbatch.Config, p kqbatch.BatchProcessor) *kqbatch.Consumer {
		return kqbatch.New(kqbatch.NewKafka(s.kafka), cfg, p, telemetry.Option(), kqbatch.WithLogger(log),
			kqbatch.WithBackoff(kqbatch.ExponentialBackoff(100*time.Millisecond, 30*time.Second)),
			kqbatch.WithDeadLetterLimit(100, time.Hour))
	}
	consumer := consume(s.consumer, write)
	redrive := func(ctx context.Context) error { // its group remembers which letters are done
		cfg := s.consumer
		cfg.Topic = s.consumer.DeadLetterTopic
		cfg.Topics = nil
		cfg.TopicPattern = ""
		cfg.DeadLetterTopic += ".again"
		cfg.Group = cfg.Group + ".redrive"
		cfg.InstanceID = ""
		cfg.Offset = "first"
		cfg.Workers = 1
		cfg.StopAtEnd = true
		return consume(cfg, kqbatch.Redrive(write, s.consumer.Group)).Run(ctx)
	}
	gauges, err := telemetry.Observe(consumer)
	if err != nil {
		return err
	}
	defer gauges.Unregister() //nolint:errcheck // the process is ending

	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.Handle("GET /healthz", probe(consumer, func(err error) bool { return err != nil }))
	mux.Handle("GET /livez", probe(consumer, func(err error) bool { return errors.Is(err, kqbatch.ErrStalled) }))
	mux.HandleFunc("GET /stats", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(consumer.Stats()) // fails only if the client has gone
	})
	for i, handler := range []http.Handler{mux, controls(consumer, redrive)} {
		listener, err := net.Listen("tcp", []string{s.listen, s.opsListen}[i])
		if err != nil {
			return err
		}
		server := &http.Server{Handler: handler, ReadHeaderTimeout: 5 * time.Second}
		defer server.Close()      // after the drain, so that probes and scrapes see it through
		go server.Serve(listener) //nolint:errcheck // ends with Close
	}
	return consumer.Run(ctx)
}

func probe(consumer *kqbatch.Consumer, fails func(error) bool) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if err := consumer.Healthy(); fails(err) {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	}
}
