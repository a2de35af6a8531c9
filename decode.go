package kqbatch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"reflect"
	"slices"
	"syscall"

	"github.com/segmentio/kafka-go"
)

// Decoded is a message, and its value as a T.
type Decoded[T any] struct {
	Value   T // from Decode, nil for a tombstone
	Message kafka.Message
}

// Decode returns a processor that reads each value with unmarshal, such as json.Unmarshal, and gives
// those that decode to write, if there are any. write answers as a processor does.
//
// A message that does not decode fails permanently, and alone. Its error wraps that of unmarshal,
// but has a text of its own, because the other's may quote the value. An error of the network or of
// a context, and one that is Throttled or Fatal, says nothing about the message: it fails the call.
// If unmarshal can fail in other ways that may pass, as a schema registry can, use DecodeWith.
//
// A tombstone, whose Message.Value is nil, comes as a nil T. If T cannot be nil, a tombstone is
// Fatal, so that a deletion is never taken for a value of zeros: use a pointer.
func Decode[T any](unmarshal func([]byte, any) error, write func(context.Context, []Decoded[T]) error) BatchProcessor {
	if unmarshal == nil {
		return nil // for Start to report
	}
	as := reflect.TypeFor[T]()
	nilable := slices.Contains([]reflect.Kind{reflect.Pointer, reflect.Map, reflect.Slice, reflect.Interface}, as.Kind())
	return DecodeWith(func(_ context.Context, m kafka.Message) (value T, err error) {
		switch {
		case m.Value != nil:
			err = unmarshal(m.Value, &value)
		case !nilable:
			err = Fatal(fmt.Errorf("it is a tombstone, which a %v cannot stand for; decode into a pointer, *%[1]v, which is nil for one", as))
		}
		if err != nil && blamesValue(err) {
			err = Permanent(&undecodable{as, err})
		}
		return value, err
	}, write)
}

// DecodeWith is Decode for a function that needs the context or the whole message, tombstones included.
// Only a Permanent error of decode blames the message. Any other fails the call, as write's would.
// The errors are logged as they are, so they should not quote the message.
func DecodeWith[T any](decode func(context.Context, kafka.Message) (T, error), write func(context.Context, []Decoded[T]) error) BatchProcessor {
	if decode == nil || write == nil {
		return nil // for Start to report
	}
	return ProcessorFunc(func(ctx context.Context, msgs []kafka.Message) error {
		var (
			r    relay[Decoded[T]]
			last place
		)
		err := r.convert(ctx, msgs, func(m kafka.Message) (Decoded[T], error) {
			last = placeOf(m)
			value, err := decode(ctx, m)
			return Decoded[T]{value, m}, err
		})
		if err != nil {
			return fmt.Errorf("%w %v: %w", errDecoding, last, err)
		}
		if r.withholds(ctx) {
			return r.failed.Err()
		}
		return r.answer(write(ctx, r.values), r.passed)
	})
}

// errDecoding is joined to an error of decode, which therefore fails the whole call whatever it wraps.
var errDecoding = errors.New("cannot decode")

// blamesValue reports whether an error of unmarshal would come again for the same bytes.
// net.Error cannot tell: a field that holds a bad URL or IP address gives one too.
func blamesValue(err error) bool {
	if concernsConsumer(err) {
		return false
	}
	if IsPermanent(err) {
		return true
	}
	if request, ok := errors.AsType[*url.Error](err); ok {
		return request.Op == "parse"
	}
	if network, ok := errors.AsType[net.Error](err); ok && network.Timeout() {
		return false
	}
	unreachable := errors.As(err, new(*net.OpError)) || errors.As(err, new(*net.DNSError)) || errors.As(err, new(syscall.Errno))
	return !unreachable && !errors.Is(err, context.Canceled) && !errors.Is(err, net.ErrClosed)
}

type undecodable struct {
	as    reflect.Type
	cause error
}

func (e *undecodable) Unwrap() error { return e.cause }

func (e *undecodable) Error() string {
	why := fmt.Sprintf("%T", e.cause)
	if errors.Is(e.cause, io.ErrUnexpectedEOF) {
		why = io.ErrUnexpectedEOF.Error()
	} else if syntax, ok := errors.AsType[*json.SyntaxError](e.cause); ok {
		why = fmt.Sprintf("it is not JSON at byte %d", syntax.Offset)
	} else if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](e.cause); ok {
		why = fmt.Sprintf("the JSON before byte %d is no %v", mismatch.Offset, mismatch.Type)
	}
	return fmt.Sprintf("the value does not decode as %v: %s", e.as, why)
}
