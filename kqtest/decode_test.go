package kqtest

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"strconv"
	"testing"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kqbatch/kqbatch"
)

func TestAWriterThatNamesAMessageItWasNotGivenFailsTheWholeCall(t *testing.T) {
	result := Run(t, kqbatch.Config{}, kqbatch.Decode(json.Unmarshal, func(context.Context, []kqbatch.Decoded[int]) error {
		var failed kqbatch.BatchError
		failed.Add(kafka.Message{Topic: "test"}, errSink)
		return &failed
	}), values("bad", "bad", "1"))
	assert.Equal(t, []int64{0, 1, 2}, failed(result))
}

func TestDecode(t *testing.T) {
	type order struct{ ID int }
	msgs := append(values(`{"id":1}`, `{"id":"secret"}`, `{"id":3}`, `secret`, ``, `{"id":6}`), kafka.Message{})
	for name, tc := range map[string]struct {
		refuse func(kqbatch.Decoded[*order], *kqbatch.BatchError) error
		failed []int64
	}{
		"alone": {func(kqbatch.Decoded[*order], *kqbatch.BatchError) error { return nil }, []int64{1, 3, 4}},
		"beside a BatchError": {func(o kqbatch.Decoded[*order], failed *kqbatch.BatchError) error {
			failed.Add(o.Message, errSink)
			return nil
		}, []int64{1, 2, 3, 4}},
		"beside bisection": {func(kqbatch.Decoded[*order], *kqbatch.BatchError) error { return kqbatch.Permanent(errSink) }, []int64{1, 2, 3, 4}},
	} {
		t.Run(name, func(t *testing.T) {
			written := map[int64]*order{}
			result := Run(t, kqbatch.Config{Processors: 1}, kqbatch.Decode(json.Unmarshal, func(_ context.Context, orders []kqbatch.Decoded[*order]) error {
				assert.NotEmpty(t, orders)
				var failed kqbatch.BatchError
				for _, o := range orders {
					written[o.Message.Offset] = o.Value
					if o.Value != nil && o.Value.ID == 3 {
						if err := tc.refuse(o, &failed); err != nil {
							return err
						}
					}
				}
				return failed.Err()
			}), msgs, kqbatch.WithBisect(5))
			assert.Equal(t, tc.failed, failed(result))
			assert.Equal(t, map[int64]*order{0: {1}, 2: {3}, 5: {6}, 6: nil}, written)
			require.ErrorAs(t, result.Failed[0].Err, new(*json.UnmarshalTypeError))
			assert.True(t, kqbatch.IsPermanent(result.Failed[0].Err))
			assert.NotContains(t, fmt.Sprint(result.Failed[0].Err, result.Failed[len(result.Failed)-2].Err), "'s'")
		})
	}
}

// collect returns a writer that appends to into. The consumer must have one processor.
func collect[T any](into *[]T) func(context.Context, []kqbatch.Decoded[T]) error {
	return func(_ context.Context, decoded []kqbatch.Decoded[T]) error {
		for _, d := range decoded {
			*into = append(*into, d.Value)
		}
		return nil
	}
}

func TestUnderAnOrderingDecodeWritesNothingTwice(t *testing.T) {
	for _, ordering := range []kqbatch.Ordering{kqbatch.ByKey, kqbatch.ByPartition} {
		var (
			msgs          []kafka.Message
			want, written []int
		)
		for i := range 10 {
			msgs = append(msgs, kafka.Message{Key: []byte("k"), Value: []byte("bad")}, kafka.Message{Key: []byte("k"), Value: fmt.Append(nil, i)})
			want = append(want, i)
		}
		result := Run(t, kqbatch.Config{Ordering: ordering, Processors: 1}, kqbatch.Decode(json.Unmarshal, collect(&written)), msgs)
		assert.Equal(t, want, written)
		assert.Len(t, result.Failed, 10)
	}
}

func TestOnlyAnErrorAboutTheValueGivesAMessageUp(t *testing.T) {
	badURL := new(url.URL).UnmarshalBinary([]byte(":secret"))
	for _, tc := range []struct {
		err     error
		givenUp bool
	}{
		{&url.Error{Op: "Get", URL: "/schemas/7", Err: io.EOF}, false},
		{fmt.Errorf("registry: %w", &net.OpError{Op: "dial", Err: errSink}), false},
		{context.DeadlineExceeded, false},
		{context.Canceled, false},
		{kqbatch.Throttled(errSink, 0), false},
		{kqbatch.Permanent(&url.Error{Op: "Get", Err: errSink}), true},
		{io.ErrUnexpectedEOF, true},
		{badURL, true},
		{new(net.IP).UnmarshalText([]byte("secret")), true},
	} {
		answers := []error{tc.err, nil}
		unmarshal := func([]byte, any) error {
			err := answers[0]
			answers = answers[1:]
			return err
		}
		var last error
		hook := kqbatch.WithHooks(kqbatch.Hooks{OnBatchEnd: func(_ context.Context, end kqbatch.BatchEnd) { last = end.Err }})
		result := Run(t, kqbatch.Config{MaxRetry: kqbatch.RetryForever}, kqbatch.Decode(unmarshal, collect(new([]int))), values("1"), hook)
		assert.Equal(t, tc.givenUp, len(result.Failed) == 1, "%v", tc.err)
		assert.NotContains(t, last.Error(), "secret")
		if !tc.givenUp {
			assert.ErrorContains(t, last, "test/0 offset 0: "+tc.err.Error())
		}
	}
}

func TestATombstoneThatTheTypeCannotShowIsFatal(t *testing.T) {
	type order struct{ ID int }
	var written []order
	result := Run(t, kqbatch.Config{}, kqbatch.Decode(json.Unmarshal, collect(&written)), []kafka.Message{{Offset: 7}})
	require.ErrorContains(t, result.Err, "test/0 offset 7: it is a tombstone")
	require.ErrorContains(t, result.Err, "decode into a pointer, *kqtest.order")
	assert.Empty(t, written)
	assert.Empty(t, result.Failed)
}

func TestDecodeWithRetriesAllButAPermanentError(t *testing.T) {
	outage := 3
	decode := func(_ context.Context, m kafka.Message) (int, error) {
		if outage > 0 {
			outage--
			return 0, errors.New("the registry answered 503")
		}
		n, err := strconv.Atoi(string(m.Value))
		return n, kqbatch.Permanent(err)
	}
	var written []int
	result := Run(t, kqbatch.Config{MaxRetry: kqbatch.RetryForever, Processors: 1}, kqbatch.DecodeWith(decode, collect(&written)), values("1", "bad", "3"))
	assert.Equal(t, []int{1, 3}, written)
	assert.Equal(t, []int64{1}, failed(result))
}
