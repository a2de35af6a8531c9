package produce

import (
	"cmp"
	"context"
	"errors"
	"math"
	"sync/atomic"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/logs"
)

const (
	requestTimeout = 10 * time.Second
	// batchBytes is under a broker's default message.max.bytes, and requestBytes is the size above
	// which Event Hubs hangs up.
	batchBytes    = 1_000_000
	batchOverhead = 400
	requestBytes  = 1_046_528
	// largestRequest is a broker's default socket.request.max.bytes.
	largestRequest = 100 << 20
	// stickyBytes is how much of the messages with no key goes to one partition before the next.
	stickyBytes = 4 << 10
	// lookPeriod is how often an attempt that gets nowhere looks for the cause.
	lookPeriod = 500 * time.Millisecond
	// electionTime is how long messages with no key wait for their partition to get a leader.
	electionTime = 3 * time.Second
)

var errInterrupted = errors.New("the attempt was interrupted")

// A client is one of franz-go's, which serves one attempt at a time.
type client struct {
	witness
	kgo   *kgo.Client
	kind  kind
	log   *logs.Logger
	open  context.Context
	abort context.CancelFunc
}

func (p *pool) newClient(k kind) (_ *client, err error) {
	c := &client{kind: k, log: p.log}
	c.open, c.abort = context.WithCancel(p.open)
	opts := append(p.cfg.Options(c.open, requestTimeout),
		kgo.SeedBrokers(p.cfg.Brokers...),
		kgo.DefaultProduceTopic(p.topic),
		kgo.AllowAutoTopicCreation(),
		kgo.UnknownTopicRetries(-1),
		kgo.RecordPartitioner(kgo.UniformBytesPartitioner(stickyBytes, false, true, nil)),
		kgo.ManualFlushing(),
		kgo.MaxBufferedRecords(math.MaxInt32),
		kgo.ProduceRequestTimeout(requestTimeout/2),
		kgo.RequestTimeoutOverhead(requestTimeout/2),
		kgo.MetadataMinAge(100*time.Millisecond),
		kgo.MetadataMaxAge(15*time.Second),
		kgo.WithLogger(&c.witness),
		kgo.WithHooks(&c.witness),
	)
	if k.alone {
		opts = append(opts, kgo.ProducerBatchCompression(kgo.GzipCompression()), kgo.ProducerBatchMaxBytes(largestRequest), kgo.BrokerMaxWriteBytes(largestRequest))
	} else {
		opts = append(opts, kgo.ProducerBatchCompression(p.cfg.Compression), kgo.ProducerBatchMaxBytes(batchBytes), kgo.BrokerMaxWriteBytes(requestBytes))
	}
	if k.anonymous {
		opts = append(opts, kgo.DisableIdempotentWrite())
	}
	c.kgo, err = kgo.NewClient(opts...)
	if err != nil {
		c.abort()
		return nil, err
	}
	return c, nil
}

func (c *client) close() {
	c.abort()
	c.kgo.Close()
}

// send returns the error of each chosen message, once franz-go no longer reads any of them.
//
// The client is not reusable if a batch that failed may have been stored. The broker would take
// the next batch, which has the same sequence number, for a repeat of that one.
func (c *client) send(ctx context.Context, msgs []kafka.Message, chosen []int, progress *progress) (errs []error, reusable bool) {
	var (
		records = toRecords(msgs, chosen)
		left    atomic.Int64
		keyless atomic.Int64 // of those
		done    = make(chan struct{})
	)
	errs = make([]error, len(chosen))
	left.Store(int64(len(chosen)))
	buffered := c.begin(&records[len(records)-1])
	for i := range records {
		if records[i].Key == nil {
			keyless.Add(1)
		}
		c.kgo.Produce(c.open, &records[i], func(r *kgo.Record, err error) {
			errs[i] = err
			if r.Key == nil {
				keyless.Add(-1)
			}
			if err != nil {
				signal(buffered)
			}
			if left.Add(-1) == 0 {
				close(done)
			}
		})
	}
	flushed := make(chan struct{})
	go func() {
		defer close(flushed)
		// Not sooner: a message that is buffered after its partition has failed would overtake those before it.
		select {
		case <-buffered:
			_ = c.kgo.Flush(c.open) // each message has its own error
		case <-done:
		}
	}()
	interrupted := c.await(ctx, done, progress, func() bool { return keyless.Load() > 0 })
	<-flushed

	reusable = !interrupted
	trouble := c.cause()
	for i, err := range errs {
		switch {
		case err == nil:
		case errors.Is(err, kgo.ErrClientClosed), errors.Is(err, context.Canceled):
			errs[i] = cmp.Or(trouble, errInterrupted)
			reusable = false
		default:
			errs[i] = cluster.Translate(err)
			reusable = reusable && Unacceptable(errs[i]) && trouble == nil
		}
	}
	return errs, reusable
}

// await waits for done. It closes the client, which ends the attempt, if ctx ends, if the cause of
// a delay will not pass, or if messages with no key could go to a partition that has a leader.
func (c *client) await(ctx context.Context, done <-chan struct{}, progress *progress, hasKeyless func() bool) (interrupted bool) {
	looks := time.NewTicker(lookPeriod)
	defer looks.Stop()
	for movedAt := time.Now(); !interrupted; {
		select {
		case <-done:
			if c.stored.Load() {
				progress.note()
			}
			return false
		case <-ctx.Done():
			interrupted = true
		case <-c.open.Done():
			interrupted = true
		case <-looks.C:
			if c.stored.Swap(false) {
				progress.note()
				movedAt = time.Now()
				continue
			}
			c.verbose.Store(true)
			cause := c.cause()
			hopeless := needsAnOperator(cause) && !c.produced.Load()
			divertible := errors.Is(cause, kafka.LeaderNotAvailable) && hasKeyless() && time.Since(movedAt) >= electionTime
			interrupted = hopeless || divertible
			if cause != nil && progress.age() > requestTimeout {
				c.log.Retrying("the brokers are not taking messages", cause)
			}
		}
	}
	c.close()
	<-done
	return true
}

func toRecords(msgs []kafka.Message, chosen []int) []kgo.Record {
	records := make([]kgo.Record, len(chosen))
	for i, index := range chosen {
		m := &msgs[index]
		records[i] = kgo.Record{Key: m.Key, Value: m.Value, Timestamp: m.Time}
		for _, h := range m.Headers {
			records[i].Headers = append(records[i].Headers, kgo.RecordHeader(h))
		}
	}
	return records
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
