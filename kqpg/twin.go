package kqpg

import (
	"context"
	"errors"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/internal/call"
)

var (
	errTwin = errors.New("kqpg: two sinks that share their tables were given the same message, so the second would leave it out; " +
		"give the second WithSchema, and let the first keep its tables")
	errFailedLater = errors.New("kqpg: a message has failed in a step after this sink, which has applied it and so cannot store it as dead; " +
		"use the DeadLetter of the last sink, or a dead-letter topic")
)

// succeeded is the key under which a call keeps the entries that a sink has taken.
type succeeded struct{ sink *Sink }

// checkFailedLater refuses a dead letter of a message that s has taken in the call that failed it.
func (s *Sink) checkFailedLater(ctx context.Context, failures []entry) error {
	if len(failures) == 0 {
		return nil
	}
	stored, _ := call.Shared(ctx).Load(succeeded{s})
	entries, _ := stored.([]entry)
	taken := claimsOf(entries)
	for i := range failures {
		if taken.has(&failures[i].Source) {
			return kqbatch.Fatal(errFailedLater)
		}
	}
	return nil
}

// A visit is one sink's part in a call of the consumer.
type visit struct {
	sink    *Sink
	server  string
	entries []entry
}

// checkForTwin refuses a message that is recorded, if another sink has had it in the same call.
func (a *attempt) checkForTwin(ctx context.Context, entries []entry) (err error) {
	visits := call.Shared(ctx)
	visits.Store(&visit{a.Sink, a.view.server, entries}, true)
	if len(a.view.recorded) == 0 {
		return nil
	}
	visits.Range(func(key, _ any) bool {
		other, ok := key.(*visit)
		if !ok || other.sink == a.Sink || other.server != a.view.server {
			return true
		}
		theirs := claimsOf(other.entries)
		for i := range entries {
			if at := &entries[i].Source; theirs.has(at) && a.view.recorded.has(at) {
				err = kqbatch.Fatal(errTwin)
			}
		}
		return err == nil
	})
	return err
}
