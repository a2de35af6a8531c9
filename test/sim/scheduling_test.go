//go:build !race

package sim

import (
	"context"
	"log/slog"
	"time"

	"github.com/kqbatch/kqbatch"
)

// run starts a consumer of one worker with a processor of the test's own, and stops it when the test ends.
func (w *world) run(cfg kqbatch.Config, process kqbatch.ProcessorFunc, opts ...kqbatch.Option) (c *kqbatch.Consumer, stop func()) {
	cfg.Topic, cfg.Group, cfg.Offset, cfg.Workers = topic, "g", "first", max(cfg.Workers, 1)
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.fake.ListenAddrs(), Dial: w.network.DialContext})
	c = kqbatch.New(k, cfg, process, append(opts, kqbatch.WithLogger(slog.New(slog.DiscardHandler)))...)
	must(c.Start(context.Background()))
	return c, func() {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		_ = c.Stop(ctx) // some tests leave calls running
	}
}
