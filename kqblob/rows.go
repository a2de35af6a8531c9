package kqblob

import (
	"context"
	"errors"
	"io"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch"
)

// An encoder writes the rows of one object.
type encoder[T any] func(io.Writer, []kqbatch.Decoded[T]) error

// A writeFunc is what Decode and DecodeWith pass their rows to.
type writeFunc[T any] = func(context.Context, []kqbatch.Decoded[T]) error

// unmarshalled returns a Format's Write that makes its rows by the rules of kqbatch.Decode.
func (encode encoder[T]) unmarshalled(unmarshal func([]byte, any) error) func(context.Context, io.Writer, []kafka.Message) error {
	return encode.behind(func(write writeFunc[T]) kqbatch.BatchProcessor { return kqbatch.Decode(unmarshal, write) })
}

// converted returns one that makes them by the rules of kqbatch.DecodeWith.
func (encode encoder[T]) converted(row func(context.Context, kafka.Message) (T, error)) func(context.Context, io.Writer, []kafka.Message) error {
	return encode.behind(func(write writeFunc[T]) kqbatch.BatchProcessor { return kqbatch.DecodeWith(row, write) })
}

func (encode encoder[T]) behind(decoder func(writeFunc[T]) kqbatch.BatchProcessor) func(context.Context, io.Writer, []kafka.Message) error {
	return func(ctx context.Context, w io.Writer, msgs []kafka.Message) error {
		decode := decoder(func(_ context.Context, rows []kqbatch.Decoded[T]) error { return encode(w, rows) })
		if decode == nil {
			return kqbatch.Fatal(errors.New("kqblob: the Format's function is nil; want one that makes a row of a message"))
		}
		return decode.ProcessBatch(ctx, msgs)
	}
}
