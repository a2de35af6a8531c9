package kqbatch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"

	"github.com/segmentio/kafka-go"
)

// Decoded is a message, and its value as a T.
type Decoded[T any] struct {
	Value   T // zero for a tombstone, whose Message.Value is nil
	Message kafka.Message
}

// Decode returns a processor that reads each value with unmarshal, such as json.Unmarshal, and gives
// those that decode to write, if there are any. write answers as a processor does.
//
// A message that does not decode fails permanently, and alone. Its error wraps that of unmarshal,
// but has a text of its own, because the other's may quote the value.
func Decode[T any](unmarshal func([]byte, any) error, write func(context.Context, []Decoded[T]) error) BatchProcessor {
	if unmarshal == nil || write == nil {
		return nil // for Start to report
	}
	return ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
		var failed BatchError
		decoded, good := make([]Decoded[T], len(msgs)), make([]kafka.Message, 0, len(msgs))
		for _, m := range msgs {
			d := &decoded[len(good)]
			if *d = (Decoded[T]{Message: m}); m.Value != nil {
				if err := unmarshal(m.Value, &d.Value); err != nil {
					failed.Add(m, Permanent(&undecodable{reflect.TypeFor[T](), err}))
					continue
				}
			}
			good = append(good, m)
		}
		if len(good) == 0 {
			return failed.Err()
		}
		err := write(ctx, decoded[:len(good)])
		if failed.Err() == nil {
			return err
		}
		return merge(&failed, err, good, good)
	})
}

type undecodable struct {
	as    reflect.Type
	cause error
}

func (e *undecodable) Unwrap() error { return e.cause }

func (e *undecodable) Error() string {
	why := fmt.Sprintf("%T", e.cause)
	if syntax, ok := errors.AsType[*json.SyntaxError](e.cause); ok {
		why = fmt.Sprintf("it is not JSON at byte %d", syntax.Offset)
	} else if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](e.cause); ok {
		why = fmt.Sprintf("the JSON before byte %d is no %v", mismatch.Offset, mismatch.Type)
	}
	return fmt.Sprintf("the value does not decode as %v: %s", e.as, why)
}
