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

// Observe reports a consumer's Stats and health at each collection, until the registration is unregistered.
//
// If consumers of one process have the same Group and Name, the second and later ones
// have the attribute kqbatch.instance, from 1.
func (t *Telemetry) Observe(consumer *kqbatch.Consumer) (metric.Registration, error) {
	m := maker{meter: t.meter}
	in := newInstruments(&m)
	if m.err != nil {
		return nil, m.err
	}
	id := claimIdentity(consumer.Stats())
	who := metric.WithAttributes(id.attributes()...)
	registration, err := t.meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		stats := consumer.Stats()
		o.ObserveInt64(in.healthy, oneIf(consumer.Healthy() == nil), who)
		in.observeTotals(o, who, &stats)
		in.observePartitions(o, who, &stats)
		in.observeWorkers(o, who, &stats)
		return nil
	}, m.made...)
	if err != nil {
		id.release()
		return nil, err
	}
	return &observation{registration, sync.OnceFunc(id.release)}, nil
}

type instruments struct {
	healthy, pending, limit, lag, partitionPending, paused metric.Int64Observable
	expired, failed, deadLetters, retries, rebalances      metric.Int64Observable
	lagTime, held, window, headAge, throttled              metric.Float64Observable
}

func newInstruments(m *maker) instruments {
	return instruments{
		healthy: m.gauge("kqbatch.healthy", "{consumer}", "1 while Healthy returns nil, and otherwise 0."),
		pending: m.gauge("kqbatch.pending.messages", "{message}", "Messages that are not settled, in all of the consumer's partitions."),
		limit:   m.gauge("kqbatch.concurrency.limit", "{call}", "Calls at once that Adaptive allows; absent without it."),

		lag:              m.gauge("kqbatch.partition.lag", "{offset}", "Distance from the committed offset to the end of the log."),
		partitionPending: m.gauge("kqbatch.partition.pending", "{message}", "Of the lag, the messages that are not settled."),
		paused:           m.gauge("kqbatch.partition.paused", "{partition}", "1 for a partition that Pause or PauseTopic holds; absent for the others."),
		lagTime:          m.floatGauge("kqbatch.partition.lag.time", "s", "Age of the first message that is not settled, or 0."),
		held:             m.floatGauge("kqbatch.partition.held", "s", "Time for which a partition has been unable to commit; absent for the others."),

		window:  m.floatGauge("kqbatch.window.utilization", "1", "Share of the commit window that is dispatched and not committed."),
		headAge: m.floatGauge("kqbatch.head.age", "s", "Age of the oldest unfinished batch, or 0."),

		throttled:   m.floatCounter("kqbatch.throttled.time", "s", "Time for which the sink's throttling has held every call."),
		expired:     m.counter("kqbatch.expired.messages", "{offset}", "Offsets that retention deleted before they were read."),
		failed:      m.counter("kqbatch.failed.messages", "{message}", "Messages that were given up on."),
		deadLetters: m.counter("kqbatch.dead_letter.messages", "{message}", "Messages that were stored as dead letters."),
		retries:     m.counter("kqbatch.retries", "{call}", "Calls that were made after a retry pause."),
		rebalances:  m.counter("kqbatch.rebalances", "{generation}", "Generations of the group that were joined, by every worker."),
	}
}

func (in *instruments) observeTotals(o metric.Observer, who metric.ObserveOption, stats *kqbatch.Stats) {
	o.ObserveFloat64(in.throttled, stats.ThrottledSeconds, who)
	o.ObserveInt64(in.expired, stats.Totals.Expired, who)
	o.ObserveInt64(in.failed, stats.Totals.Failed, who)
	o.ObserveInt64(in.deadLetters, stats.Totals.DeadLetters, who)
	o.ObserveInt64(in.retries, stats.Totals.Retries, who)
	o.ObserveInt64(in.rebalances, stats.Totals.Rebalances, who)
	if stats.Limit > 0 {
		o.ObserveInt64(in.limit, int64(stats.Limit), who)
	}
}

// observePartitions also gives the sum of what is pending, because an SDK drops series beyond its limit.
func (in *instruments) observePartitions(o metric.Observer, who metric.ObserveOption, stats *kqbatch.Stats) {
	place := func(topic string, partition int) metric.ObserveOption {
		return metric.WithAttributes(semconv.MessagingDestinationName(topic), partitionID(partition))
	}
	var pending int64
	for _, p := range stats.Partitions {
		where := place(p.Topic, p.Partition)
		if p.Paused || stats.Paused {
			o.ObserveInt64(in.paused, 1, who, where)
		}
		if p.Lag >= 0 {
			pending += p.Pending
			o.ObserveInt64(in.lag, p.Lag, who, where)
			o.ObserveInt64(in.partitionPending, p.Pending, who, where)
			o.ObserveFloat64(in.lagTime, p.LagSeconds, who, where)
		}
	}
	o.ObserveInt64(in.pending, pending, who)
	for _, p := range stats.Held {
		o.ObserveFloat64(in.held, time.Since(p.Since).Seconds(), who, place(p.Topic, p.Partition), metric.WithAttributes(attribute.String("kqbatch.reason", p.Reason)))
	}
}

func (in *instruments) observeWorkers(o metric.Observer, who metric.ObserveOption, stats *kqbatch.Stats) {
	for _, w := range stats.Workers {
		worker := metric.WithAttributes(attribute.Int("kqbatch.worker", w.ID))
		seconds := 0.0
		if w.Oldest != nil {
			seconds = w.Oldest.AgeSeconds
		}
		o.ObserveFloat64(in.window, float64(w.WindowUsed)/float64(w.Window), who, worker)
		o.ObserveFloat64(in.headAge, seconds, who, worker)
	}
}

func oneIf(condition bool) int64 {
	if condition {
		return 1
	}
	return 0
}

// A maker creates instruments, and keeps them and their errors.
type maker struct {
	meter metric.Meter
	made  []metric.Observable
	err   error
}

func (m *maker) keep(instrument metric.Observable, err error) {
	m.made = append(m.made, instrument)
	m.err = errors.Join(m.err, err)
}

func (m *maker) gauge(name, unit, description string) metric.Int64Observable {
	instrument, err := m.meter.Int64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(description))
	m.keep(instrument, err)
	return instrument
}

func (m *maker) floatGauge(name, unit, description string) metric.Float64Observable {
	instrument, err := m.meter.Float64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(description))
	m.keep(instrument, err)
	return instrument
}

func (m *maker) counter(name, unit, description string) metric.Int64Observable {
	instrument, err := m.meter.Int64ObservableCounter(name, metric.WithUnit(unit), metric.WithDescription(description))
	m.keep(instrument, err)
	return instrument
}

func (m *maker) floatCounter(name, unit, description string) metric.Float64Observable {
	instrument, err := m.meter.Float64ObservableCounter(name, metric.WithUnit(unit), metric.WithDescription(description))
	m.keep(instrument, err)
	return instrument
}

type observation struct {
	metric.Registration
	release func()
}

func (o *observation) Unregister() error {
	defer o.release()
	return o.Registration.Unregister()
}
