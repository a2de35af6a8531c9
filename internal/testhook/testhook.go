// Package testhook is how package kqtest gives a consumer something in the place of a cluster.
package testhook

import (
	"context"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/source"
)

// A Member is a source.Member, and the rest that a consumer needs of one.
type Member interface {
	source.Member
	Leave(context.Context) error
}

// A Cluster is a processor that brings its own messages.
type Cluster interface {
	Member(worker, workers int) Member
	// Pause replaces every pause and hold.
	Pause(attempt int, err error) time.Duration
	GaveUp(m kafka.Message, err error, attempts int)
}
