//go:build unix

// Package page drives kqhttp's page in headless Chromium.
package page

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"regexp"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/kqhttp"
	"github.com/kqbatch/kqbatch/test/rig"
)

type browser struct {
	ctx    context.Context
	t      *testing.T
	server *httptest.Server
}

// open shows the page of a consumer, under a prefix.
func open(t *testing.T, c *kqbatch.Consumer) browser {
	mux := http.NewServeMux()
	mux.Handle("/ops/kafka/", kqhttp.Handler(c))
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)

	ctx, cancel := chromedp.NewExecAllocator(context.Background(), append(chromedp.DefaultExecAllocatorOptions[:], // which have no sandbox only for root
		chromedp.WindowSize(1200, 700), chromedp.WSURLReadTimeout(rig.Patience), chromedp.Flag("disable-component-update", true),
		chromedp.Flag("no-proxy-server", true), chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"))...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	require.NoError(t, chromedp.Do(ctx, chromedp.Navigate(server.URL+"/ops/kafka")), ".ci/servers installs Chromium")
	return browser{ctx, t, server}
}

func (b browser) eval(expression string) string {
	result, err := chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+expression+")"))
	require.NoError(b.t, err)
	return result
}

// shows waits until the text of an element matches.
func (b browser) shows(selector, pattern string) {
	b.t.Helper()
	text := fmt.Sprintf(`document.querySelector(%q)?.innerText.replace(/\s+/g, " ")`, selector)
	defer func() {
		if b.t.Failed() {
			b.t.Log(b.eval("document.body.innerText"))
		}
	}()
	rig.Until(b.t, selector+" shows "+pattern, func() bool { return regexp.MustCompile(pattern).MatchString(b.eval(text)) })
}

func start(t *testing.T, cluster *rig.Cluster, cfg kqbatch.Config, process kqbatch.ProcessorFunc) *kqbatch.Consumer {
	cfg.Offset, cfg.Workers, cfg.OrderedCommit, cfg.DrainTimeout = "first", 1, true, time.Second
	c := kqbatch.New(kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: cluster.Addrs}), cfg, process, kqbatch.WithLogger(slog.New(slog.DiscardHandler)))
	require.NoError(t, c.Start(context.Background()))
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = c.Stop(ctx) // which cuts short the calls that hang
	})
	return c
}

// refuse fails one message of a call, if the call has it.
func refuse(msgs []kafka.Message, partition int, offset int64, text string) error {
	var failed kqbatch.BatchError
	for _, m := range msgs {
		if m.Partition == partition && m.Offset == offset {
			failed.Add(m, errors.New(text))
		}
	}
	return failed.Err()
}

func TestThePageShowsAHeldPartitionAndARebalance(t *testing.T) {
	rig.NeedReal(t)
	cluster := rig.New(t)
	topic := cluster.Topic(6)
	var records []*kgo.Record
	for i := range int32(6 * 1200) {
		records = append(records, &kgo.Record{Topic: topic, Partition: i % 6})
	}
	cluster.Produce(records...)
	const cause = `row <b>450</b> is locked`
	process := func(ctx context.Context, msgs []kafka.Message) error {
		if first := msgs[0]; first.Partition == 1 && first.Offset == 200 {
			<-ctx.Done()
			return ctx.Err()
		}
		return refuse(msgs, 4, 450, cause)
	}
	cfg := kqbatch.Config{Topic: topic, Group: topic + "-indexer", ChunkSize: 100, BatchBy: kqbatch.PerPartition, Rebalance: kqbatch.Cooperative, SessionTimeout: 6 * time.Second}
	c := start(t, cluster, cfg, process)
	b := open(t, c)

	b.shows("#partitions > :nth-child(1)", "^"+topic+`/1 0 200 100 1,000 \d+ s held at 200 for \d+ s: slow_call$`)
	b.shows("#partitions > :nth-child(2)", "^"+topic+`/4 0 450 1 750 \d+ s held at 450 for \d+ s: no_handler · .*`+cause)
	b.shows("#totals", "^Partitions 6 Held 2 Pending 101 Lag 1,750 ")
	b.shows("#health", "^Healthy$")
	assert.Equal(t, "0", b.eval(`document.querySelectorAll("b").length`), "an error stays text")
	assert.Equal(t, "finished 0% 100%,held 0% 10%", b.eval(`[...document.querySelector(".window").children].map(i => [i.className, i.style.left, i.style.width].join(" "))`))
	assert.Equal(t, b.server.URL, b.eval(`[...new Set(performance.getEntriesByType("resource").map(r => new URL(r.name).origin))]`))

	start(t, cluster, cfg, process)
	b.shows("#totals", "^Partitions 3 .* Rebalances [2-9]")
	assert.Equal(t, "3", b.eval(`document.querySelector("#partitions").children.length`))

	c.Pause()
	b.shows("#partitions > :nth-child(3)", "paused")
	b.server.Close()
	b.shows("#health", "does not answer")
}

func TestThePageFindsOnePartitionAmongThousands(t *testing.T) {
	rig.NeedReal(t) // for the browser's sake
	cluster := rig.NewFake(t, kfake.SeedTopics(3000, "wide"))
	cluster.Produce(&kgo.Record{Topic: "wide", Partition: 2500})
	b := open(t, start(t, cluster, kqbatch.Config{Topic: "wide", Group: "g"}, func(_ context.Context, msgs []kafka.Message) error {
		return refuse(msgs, 2500, 0, "locked")
	}))
	b.shows("#partitions > :first-child", "^wide/2500 .*no_handler")
	b.shows("#totals", "^Partitions 3,000 Held 1 ")
	b.shows("#more", "^2,800 more")
	require.NoError(t, chromedp.Do(b.ctx, chromedp.SendKeys(chromedp.CSS("#filter"), "/2999")))
	b.shows("#partitions", "^wide/2999 0 0 0 0 0 s$")
}
