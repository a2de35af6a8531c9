package kqotel

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/kqbatch/kqbatch"
)

func partitionID(partition int) attribute.KeyValue {
	return semconv.MessagingDestinationPartitionID(strconv.Itoa(partition))
}

// Observe reports a consumer's lag, held partitions, window use, head age, limit,
// time throttled and expired messages at each collection, until the registration is unregistered.
//
// If consumers of one process have the same Group and Name, the second and later ones
// have the attribute kqbatch.instance, from 1.
func (t *Telemetry) Observe(consumer *kqbatch.Consumer) (metric.Registration, error) {
	lag, lagErr := t.meter.Int64ObservableGauge("kqbatch.partition.lag", metric.WithUnit("{offset}"),
		metric.WithDescription("Distance from the committed offset to the end of the log."))
	window, windowErr := t.meter.Float64ObservableGauge("kqbatch.window.utilization", metric.WithUnit("1"),
		metric.WithDescription("Share of the commit window that is dispatched and not committed."))
	age, ageErr := t.meter.Float64ObservableGauge("kqbatch.head.age", metric.WithUnit("s"),
		metric.WithDescription("Age of the oldest unfinished batch, or 0."))
	held, heldErr := t.meter.Float64ObservableGauge("kqbatch.partition.held", metric.WithUnit("s"),
		metric.WithDescription("Time for which a partition has been unable to commit; absent for the others."))
	limit, limitErr := t.meter.Int64ObservableGauge("kqbatch.concurrency.limit", metric.WithUnit("{call}"),
		metric.WithDescription("Calls at once that Adaptive allows; absent without it."))
	throttled, throttledErr := t.meter.Float64ObservableCounter("kqbatch.throttled.time", metric.WithUnit("s"),
		metric.WithDescription("Time for which the sink's throttling has held every call."))
	expired, expiredErr := t.meter.Int64ObservableCounter("kqbatch.expired.messages", metric.WithUnit("{offset}"),
		metric.WithDescription("Offsets that retention deleted before they were read."))
	if err := errors.Join(lagErr, windowErr, ageErr, heldErr, limitErr, throttledErr, expiredErr); err != nil {
		return nil, err
	}
	id := claimIdentity(consumer.Stats())
	who := metric.WithAttributes(id.attributes()...)
	registration, err := t.meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		stats := consumer.Stats()
		o.ObserveFloat64(throttled, stats.ThrottledSeconds, who)
		o.ObserveInt64(expired, stats.Totals.Expired, who)
		if stats.Limit > 0 {
			o.ObserveInt64(limit, int64(stats.Limit), who)
		}
		for _, p := range stats.Partitions {
			if p.Lag >= 0 {
				o.ObserveInt64(lag, p.Lag, who, metric.WithAttributes(semconv.MessagingDestinationName(p.Topic), partitionID(p.Partition)))
			}
		}
		for _, p := range stats.Held {
			o.ObserveFloat64(held, time.Since(p.Since).Seconds(), who,
				metric.WithAttributes(semconv.MessagingDestinationName(p.Topic), partitionID(p.Partition), attribute.String("kqbatch.reason", p.Reason)))
		}
		for _, w := range stats.Workers {
			worker := metric.WithAttributes(attribute.Int("kqbatch.worker", w.ID))
			seconds := 0.0
			if w.Oldest != nil {
				seconds = w.Oldest.AgeSeconds
			}
			o.ObserveFloat64(window, float64(w.WindowUsed)/float64(w.Window), who, worker)
			o.ObserveFloat64(age, seconds, who, worker)
		}
		return nil
	}, lag, window, age, held, limit, throttled, expired)
	if err != nil {
		id.release()
		return nil, err
	}
	return &observation{registration, sync.OnceFunc(id.release)}, nil
}

type observation struct {
	metric.Registration
	release func()
}

func (o *observation) Unregister() error {
	defer o.release()
	return o.Registration.Unregister()
}
