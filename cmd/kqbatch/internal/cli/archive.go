package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/segmentio/kafka-go"
	"gocloud.dev/blob"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqblob"
	"github.com/kqbatch/kqbatch/kqhttp"
)

type archiveCommand struct {
	Topics []string `arg:"" name:"topic" help:"The topics, which are read from their beginning."`
	To     string   `required:"" placeholder:"URL" help:"A folder, or a bucket: s3://NAME?region=R&prefix=P/, gs://NAME or azblob://NAME."`
	Group  string   `required:"" placeholder:"NAME" help:"A consumer group for this archive alone. It remembers what is done."`
	Format string   `enum:"parquet,jsonl" default:"parquet" help:"parquet, or jsonl for JSON lines with gzip."`
	ToEnd  bool     `help:"Stop at the ends that the topics have now. Without this it runs until a signal."`
	Force  bool     `help:"Go on although the bucket's files do not fit the group's commits, as after they were moved away."`
	Listen string   `placeholder:"HOST:PORT" help:"Serve the page, /healthz, /livez and /stats here."`
	Set    []string `sep:"none" placeholder:"NAME=VALUE" help:"Set a field of kqbatch.Config, such as chunk_bytes=64MiB or flush_interval=5m."`
}

type archiveReport struct {
	Messages int64 `json:"messages"`
	Batches  int64 `json:"batches"`
}

func (a *archiveCommand) config() (kqbatch.Config, error) {
	cfg := kqbatch.Config{
		Offset: "first", Repeatable: true, Rebalance: kqbatch.Cooperative, Workers: 1, Processors: 4,
		ChunkSize: 200_000, ChunkBytes: 32 << 20, FlushInterval: 60, BufferBytes: 256 << 20,
		ProcessTimeout: 5 * time.Minute, DrainTimeout: 20 * time.Second, StallTimeout: 10 * time.Minute,
	}
	var errs []error
	for _, setting := range a.Set {
		name, value, ok := strings.Cut(setting, "=")
		if !ok {
			return cfg, fmt.Errorf("--set is %.60q; want NAME=VALUE", setting)
		}
		errs = append(errs, cfg.Set(name, value))
	}
	if !cfg.Repeatable {
		return cfg, errors.New("--set cannot turn Repeatable off: it is what makes the archive exact")
	}
	if cfg.Topic+cfg.TopicPattern+cfg.Group != "" || cfg.Topics != nil || cfg.StopAtEnd {
		return cfg, errors.New("--set cannot choose the topics, the group or --to-end; they have their own arguments")
	}
	cfg.StopAtEnd = a.ToEnd
	errs = append(errs, cfg.Set("Topics", strings.Join(a.Topics, ",")), cfg.Set("Group", a.Group))
	return cfg, cmp.Or(errors.Join(errs...), cfg.Validate())
}

func (a *archiveCommand) Run(ctx context.Context, c *connection, out *output) error {
	cfg, err := a.config()
	if err != nil {
		return usage(err)
	}
	starts, ends, err := c.bounds(ctx, cfg.Topics...)
	if err != nil {
		return err
	}
	bucket, err := openBucket(ctx, a.To, c.timeout)
	if err != nil {
		return err
	}
	defer bucket.Close()
	if !a.Force {
		for _, topic := range cfg.Topics {
			if err := a.checkMatch(ctx, c, bucket, cfg.Group, topic, starts); err != nil {
				return err
			}
		}
	}
	commits, err := c.commits(ctx, cfg.Group)
	if err != nil {
		return err
	}
	return a.copy(ctx, c, out, cfg, bucket, newGoal(starts, ends, commits))
}

func (a *archiveCommand) copy(ctx context.Context, c *connection, out *output, cfg kqbatch.Config, bucket *blob.Bucket, goal goal) error {
	sink := &trialSink{sink: kqblob.New(bucket, formats[a.Format])}
	log := slog.New(slog.NewTextHandler(out.stderr, &slog.HandlerOptions{Level: sink}))
	consumer := kqbatch.New(kqbatch.NewKafka(c.cfg), cfg, sink, kqbatch.WithLogger(log))
	if a.Listen != "" {
		listener, err := net.Listen("tcp", a.Listen)
		if err != nil {
			return usage(fmt.Errorf("--listen: %w", err))
		}
		server := &http.Server{Handler: kqhttp.Handler(consumer), ReadHeaderTimeout: 5 * time.Second}
		defer server.Close()
		go server.Serve(listener) //nolint:errcheck // ends with Close
	}
	stopBar := func() {}
	if cfg.StopAtEnd {
		stopBar = goal.showProgress(out.stderr, consumer)
	}
	err := consumer.Run(ctx)
	stopBar()
	if refusal := sink.refusal.Load(); refusal != nil {
		return exitError{bucketError(a.To, "cannot write to", *refusal), exitFailed}
	}
	if err != nil && ctx.Err() != nil {
		return errors.New("a signal has cut the archive short; run it again to go on")
	}
	if err != nil {
		return err
	}
	totals := consumer.Stats().Totals
	if out.json {
		return out.printJSON(archiveReport{totals.Messages, totals.Batches})
	}
	_, err = fmt.Fprintf(out.stdout, "Archived %d messages in %d files.\n", totals.Messages, totals.Batches)
	return err
}

// A trialSink stops the consumer if the bucket fails before it has taken anything, which is far likelier
// a wrong setting than an outage. After that, a failure is retried for as long as it takes.
type trialSink struct {
	sink    kqbatch.BatchProcessor
	proven  atomic.Bool
	refusal atomic.Pointer[error]
}

func (s *trialSink) ProcessBatch(ctx context.Context, msgs []kafka.Message) error {
	err := s.sink.ProcessBatch(ctx, msgs)
	_, blamesMessages := errors.AsType[*kqbatch.BatchError](err)
	switch {
	case err == nil:
		s.proven.Store(true)
	case s.proven.Load(), blamesMessages, errors.Is(ctx.Err(), context.Canceled):
	default:
		s.refusal.CompareAndSwap(nil, &err)
		return kqbatch.Fatal(err)
	}
	return err
}

// Level is that of the log, which falls silent after a refusal so that the command's own line is the only one.
func (s *trialSink) Level() slog.Level {
	if s.refusal.Load() != nil {
		return slog.LevelError + 1
	}
	return slog.LevelWarn
}
