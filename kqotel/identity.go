package kqotel

import (
	"sync"

	"go.opentelemetry.io/otel/attribute"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/kqbatch/kqbatch"
)

// An identity tells one consumer's gauges from the others'. Of two with the same attributes, a
// collection keeps only one.
type identity struct {
	group, name string
	instance    int
}

// observed has the identities in use. It is the process's, because two Telemetry values may share a provider.
var observed sync.Map

func claimIdentity(stats kqbatch.Stats) identity {
	for id := (identity{group: stats.Group, name: stats.Name}); ; id.instance++ {
		if _, taken := observed.LoadOrStore(id, true); !taken {
			return id
		}
	}
}

func (id identity) release() { observed.Delete(id) }

func (id identity) attributes() []attribute.KeyValue {
	attrs := []attribute.KeyValue{semconv.MessagingConsumerGroupName(id.group)}
	if id.name != "" {
		attrs = append(attrs, attribute.String("kqbatch.name", id.name))
	}
	if id.instance > 0 {
		attrs = append(attrs, attribute.Int("kqbatch.instance", id.instance))
	}
	return attrs
}
