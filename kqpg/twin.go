package kqpg

import (
	"context"
	"errors"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/internal/call"
)

var errTwin = errors.New("kqpg: two sinks that share their tables were given the same message, so the second would leave it out; give one of them WithSchema")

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
