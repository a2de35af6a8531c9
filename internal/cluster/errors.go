package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kerr"
)

// Err turns an error code of a response into an error that is, or wraps, a kafka.Error.
func Err(code int16) error {
	if code == 0 {
		return nil
	}
	if known := kerr.TypedErrorForCode(code); kafka.Error(code).Title() == "" && known.Code == code {
		return newerError{known}
	}
	return kafka.Error(code)
}

// A newerError is a code that kafka-go has no name for.
type newerError struct{ known *kerr.Error }

func (e newerError) Error() string { return fmt.Sprintf("[%d] %v", e.known.Code, e.known) }
func (e newerError) Unwrap() error { return kafka.Error(e.known.Code) }

// TimedOut reports whether a broker has been silent for too long.
func TimedOut(err error) bool {
	return errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded)
}

// Translate lets errors.Is match franz-go's errors against kafka-go's, which are the ones that users hold.
func Translate(err error) error {
	if code, ok := errors.AsType[*kerr.Error](err); ok {
		if err.Error() == code.Error() {
			return Err(code.Code)
		}
		return fmt.Errorf("%w (%v)", Err(code.Code), err) //nolint:errorlint // franz-go's types are not part of the API
	}
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, io.EOF):
		return fmt.Errorf("the broker closed the connection (if it always does, check TLS and SASL): %w", io.EOF)
	case strings.Contains(err.Error(), "broker is too old"): // franz-go does not export this one
		return fmt.Errorf("%w: %w", ErrUnsupported, err)
	}
	return err
}
