//go:build unix

package exactlyonce

import (
	"context"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqtest"
	"github.com/kqbatch/kqbatch/test/rig"
)

// oneBad runs p over four messages, of which the database refuses the third.
func (w *world) oneBad(p kqbatch.BatchProcessor) kqtest.Result {
	w.exec("ALTER TABLE written ADD CHECK (value <> 'bad')")
	w.cfg.MaxRetry = 2
	return kqtest.Run(w.t, w.cfg, p, batch{{Value: []byte("a")}, {Value: []byte("b")}, {Value: []byte("bad")}, {Value: []byte("d")}})
}

func insertEach(ctx context.Context, tx pgx.Tx, msgs batch, failed *kqbatch.BatchError) error {
	for _, m := range msgs {
		failed.Add(m, insert(ctx, tx, batch{m}))
	}
	return failed.Err()
}

func TestABadRowCondemnsNoOtherInWhateverOrderTheyCome(t *testing.T) {
	for _, ordering := range []kqbatch.Ordering{kqbatch.Unordered, kqbatch.ByPartition} {
		t.Run(ordering.String(), func(t *testing.T) {
			w := newWorld(t, rig.NewFake(t))
			w.cfg.Ordering = ordering
			sink := w.sink(func(ctx context.Context, tx pgx.Tx, msgs batch) error {
				return insertEach(ctx, tx, msgs, &kqbatch.BatchError{})
			})
			result := w.oneBad(kqbatch.ProcessorFunc(func(ctx context.Context, msgs batch) error {
				slices.Reverse(msgs)
				return sink.ProcessBatch(ctx, msgs)
			}))
			assert.ElementsMatch(t, []string{"a", "b", "d"}, w.written())
			assert.Len(t, result.Failed, 1)
		})
	}
}

func TestWhatFollowsAFailureIsAppliedWhateverAWrapperDoes(t *testing.T) {
	for name, wrap := range map[string]func(context.Context, batch, kqbatch.BatchProcessor) error{
		"it forgives the failure": func(ctx context.Context, msgs batch, sink kqbatch.BatchProcessor) error {
			answer := sink.ProcessBatch(ctx, msgs)
			each, named := kqbatch.ErrorsOf(answer, msgs)
			if !named {
				return answer
			}
			var failed kqbatch.BatchError
			for i, m := range msgs {
				if string(m.Value) != "bad" {
					failed.Add(m, each[i])
				}
			}
			return failed.Err()
		},
		"it changes the keys": func(ctx context.Context, msgs batch, sink kqbatch.BatchProcessor) error {
			for i := range msgs {
				msgs[i].Key = []byte("tenant")
			}
			return sink.ProcessBatch(ctx, msgs)
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, rig.NewFake(t))
			w.exec("ALTER TABLE written ADD CHECK (value <> 'bad')")
			w.cfg.Ordering, w.cfg.MaxRetry = kqbatch.ByKey, 0
			sink := w.sink(func(ctx context.Context, tx pgx.Tx, msgs batch) error {
				return insertEach(ctx, tx, msgs, &kqbatch.BatchError{})
			})
			msgs := batch{{Key: []byte("k"), Value: []byte("bad")}, {Key: []byte("k"), Value: []byte("a")}, {Key: []byte("other"), Value: []byte("b")}}
			kqtest.Run(t, w.cfg, kqbatch.ProcessorFunc(func(ctx context.Context, msgs batch) error { return wrap(ctx, msgs, sink) }), msgs)
			assert.ElementsMatch(t, []string{"a", "b"}, w.written())
		})
	}
}

func TestABatchErrorThatOutlivesItsTransactionSettlesNothing(t *testing.T) {
	w := newWorld(t, rig.NewFake(t))
	result := w.oneBad(kqbatch.ProcessorFunc(func(ctx context.Context, msgs batch) error {
		var failed kqbatch.BatchError
		return w.sink(func(ctx context.Context, tx pgx.Tx, msgs batch) error { return insertEach(ctx, tx, msgs, &failed) }).ProcessBatch(ctx, msgs)
	}))
	assert.Equal(t, 4, len(w.written())+len(result.Failed))
}
