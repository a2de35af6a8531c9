// Package testhook is how package kqtest gives a consumer something in the place of a cluster.
package testhook

import (
	"context"
	"errors"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/source"
)

// A Member is a source.Member, and the rest that a consumer needs of one.
type Member interface {
	source.Member
	Leave(context.Context) error
}

// ErrBytesChanged stops a consumer that checks for it: under kqtest, and in a race build.
var ErrBytesChanged = errors.New("a call that failed has changed the bytes of its messages, which a retry or a dead letter would have too; they are read-only, so change a copy")

// Options is what a kqbatch.Option is given.
type Options interface{ UseTestCluster(Cluster) }

// Option returns a kqbatch.Option, which is O, that has a consumer read from c. It is generic
// because the type of that option's argument has no name outside package kqbatch.
func Option[O ~func(T), T Options](c Cluster) O { return func(o T) { o.UseTestCluster(c) } }

// A Cluster has a consumer's messages in memory.
type Cluster interface {
	Member(worker, workers int) Member
	// Pause replaces every pause and hold.
	Pause(attempt int, err error) time.Duration
	GaveUp(m kafka.Message, err error, attempts int)
}
