package produce

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
)

// lastErrorCode is above every code that Kafka has.
const lastErrorCode = 200

// A witness follows a client through its hooks and its log. franz-go retries in silence, and
// tells only its log why.
type witness struct {
	// Of the present attempt.
	last     atomic.Pointer[kgo.Record]
	buffered atomic.Pointer[chan struct{}]
	trouble  atomic.Pointer[error] // the latest
	stored   atomic.Bool           // a batch has been, since this was cleared
	verbose  atomic.Bool
	produced atomic.Bool // a produce request has been sent

	askedForID atomic.Bool // and got an answer
	hasID      atomic.Bool
}

// begin starts an attempt, and returns what is signalled once its last record is with its partition.
func (w *witness) begin(last *kgo.Record) chan struct{} {
	buffered := make(chan struct{}, 1)
	w.buffered.Store(&buffered)
	w.last.Store(last)
	w.trouble.Store(nil)
	w.stored.Store(false)
	w.verbose.Store(false)
	w.produced.Store(false)
	return buffered
}

// cause returns the latest error of the attempt, or nil.
func (w *witness) cause() error {
	if err := w.trouble.Load(); err != nil {
		return *err
	}
	return nil
}

func (w *witness) note(err error) {
	if err == nil || errors.Is(err, context.Canceled) || errors.Is(err, kgo.ErrClientClosed) {
		return
	}
	err = cluster.Translate(err)
	if !Unacceptable(err) {
		w.trouble.Store(&err)
	}
}

// refusedID reports whether the client has failed for want of a producer id.
func (w *witness) refusedID() bool {
	code, refused := errors.AsType[kafka.Error](w.cause())
	return refused && !code.Temporary() && w.askedForID.Load() && !w.hasID.Load()
}

// OnProduceRecordPartitioned implements a hook of kgo.
func (w *witness) OnProduceRecordPartitioned(r *kgo.Record, _ int32) {
	if r == w.last.Load() {
		signal(*w.buffered.Load())
	}
}

// OnProduceBatchWritten implements a hook of kgo.
func (w *witness) OnProduceBatchWritten(kgo.BrokerMetadata, string, int32, kgo.ProduceBatchMetrics) {
	w.stored.Store(true)
}

// OnBrokerE2E implements a hook of kgo.
func (w *witness) OnBrokerE2E(_ kgo.BrokerMetadata, key int16, e2e kgo.BrokerE2E) {
	w.note(e2e.Err())
	if key == kmsg.Produce.Int16() {
		w.produced.Store(true)
		w.hasID.Store(true)
	}
	if key == kmsg.InitProducerID.Int16() && e2e.Err() == nil {
		w.askedForID.Store(true)
	}
}

// Level implements kgo.Logger.
func (w *witness) Level() kgo.LogLevel {
	if w.verbose.Load() {
		return kgo.LogLevelDebug
	}
	return kgo.LogLevelInfo
}

// Log implements kgo.Logger. Only the debug line "produced" names a refusal that will be retried.
func (w *witness) Log(_ kgo.LogLevel, msg string, keyvals ...any) {
	if strings.Contains(msg, "producer ID failed") || strings.Contains(msg, "fail producer id") {
		return // the result of a failure, and not its cause
	}
	for _, value := range keyvals {
		if err, ok := value.(error); ok {
			w.note(err)
		}
		if text, ok := value.(string); ok && msg == "produced" {
			w.note(errorNamedIn(text))
		}
	}
}

func errorNamedIn(text string) error {
	for code := int16(1); code < lastErrorCode; code++ {
		if err := kerr.TypedErrorForCode(code); strings.Contains(text, "("+err.Message+":") {
			return err
		}
	}
	return nil
}
