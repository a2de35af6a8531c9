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
	Listen string   `placeholder:"HOST:PORT" help:"Serve the page, /healthz, /livez and /stats here."`
	Set    []string `sep:"none" placeholder:"NAME=VALUE" help:"Set a field of kqbatch.Config, such as chunk_bytes=64MiB or flush_interval=5m."`
}

type archiveReport struct {
	Messages int64 `json:"messages"`
	Batches  int64 `json:"batches"`
}

func (a *archiveCommand) config() (kqbatch.Config, error) {
	cfg := kqbatch.Config{
		Offset: "first", StopAtEnd: a.ToEnd, Repeatable: true, Rebalance: kqbatch.Cooperative, Workers: 1, Processors: 4,
		ChunkSize: 200_000, ChunkBytes: 32 << 20, FlushInterval: 60, BufferBytes: 256 << 20,
	}
	errs := []error{cfg.Set("Topics", strings.Join(a.Topics, ",")), cfg.Set("Group", a.Group)}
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
	return cfg, cmp.Or(errors.Join(errs...), cfg.Validate())
}

func (a *archiveCommand) Run(ctx context.Context, c *connection, out *output) error {
	cfg, err := a.config()
	if err != nil {
		return usage(err)
	}
	goal, err := newGoal(ctx, c, cfg)
	if err != nil {
		return err
	}
	bucket, err := openBucket(ctx, a.To, c.timeout)
	if err != nil {
		return err
	}
	defer bucket.Close()

	format := kqblob.Parquet()
	if a.Format == "jsonl" {
		format = kqblob.JSONLines()
	}
	sink := &trialSink{sink: kqblob.New(bucket, format)}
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
	err = consumer.Run(ctx)
	stopBar()
	if refusal := sink.refusal.Load(); refusal != nil {
		return bucketError(a.To, "cannot write to", *refusal)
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
	case s.proven.Load(), blamesMessages, ctx.Err() != nil:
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
