package test

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/check"
	"github.com/kqbatch/kqbatch/test/proc"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/sink"
	"github.com/kqbatch/kqbatch/test/tap"
)

var (
	protocols = map[string]kqbatch.Rebalance{"eager": kqbatch.Eager, "cooperative": kqbatch.Cooperative, "server-side": kqbatch.ServerSide}
	// protocol is that of every test that does not choose its own.
	protocol = protocols[os.Getenv("KQBATCH_REBALANCE")]
)

func TestMain(m *testing.M) {
	proc.RunIfChild()
	if err := flag.Set("test.parallel", "12"); err != nil { // the tests mostly wait
		panic(err)
	}
	os.Exit(m.Run())
}

type (
	batch   = []kafka.Message
	process = func(context.Context, batch) error
)

var dial = new(net.Dialer).DialContext

// noise returns bytes that do not compress.
func noise(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func succeed(context.Context, batch) error { return nil }

// modes sets each commit mode.
var modes = map[string]func(*kqbatch.Config){
	"default": func(c *kqbatch.Config) { c.OrderedCommit = false },
	"clamped": func(c *kqbatch.Config) { c.OrderedCommit, c.ManualCommit = false, true },
	"ordered": func(*kqbatch.Config) {},
}

// inModes runs a test on one partition in each of the named modes, or in all.
func inModes(t *testing.T, test func(t *testing.T, w *world), names ...string) {
	t.Parallel()
	if names == nil {
		names = []string{"default", "clamped", "ordered"}
	}
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 1)
			modes[name](&w.cfg)
			test(t, w)
		})
	}
}

// A world is one test's topic, group and history.
type world struct {
	*rig.Cluster
	t        *testing.T
	cfg      kqbatch.Config
	rules    check.Rules
	history  *check.History
	logs     *logbook
	clientID string
	life     int // of what is written: see check.Ref
	cuts     *tap.Cuts
}

// newWorld makes a test parallel. With no partitions, the topic does not exist.
func newWorld(t *testing.T, partitions int, settings ...string) *world {
	t.Parallel()
	return worldOn(t, rig.New(t), partitions, settings...)
}

func worldOn(t *testing.T, cluster *rig.Cluster, partitions int, settings ...string) *world {
	w := &world{Cluster: cluster, t: t, history: &check.History{}, logs: &logbook{}}
	w.cfg = kqbatch.Config{
		Topic: rig.Name(), Group: rig.Name(), Offset: "first", OrderedCommit: true, MinBytes: 1,
		Rebalance: protocol, Workers: 1, Processors: 8, ChunkSize: 10, SessionTimeout: 6 * time.Second,
	}
	if partitions > 0 {
		w.cfg.Topic = w.Topic(partitions, settings...)
	}
	t.Cleanup(func() {
		report := w.report()
		assert.NoError(t, report.Err())
		if t.Failed() {
			t.Log(w.logs.String())
		}
	})
	return w
}

func (w *world) report() check.Report {
	w.rules.Lanes = sink.Lanes(w.cfg.Ordering)
	return w.history.Check(w.rules)
}

func (w *world) records(partition, n int) []*kgo.Record {
	records := make([]*kgo.Record, n)
	for i := range records {
		records[i] = &kgo.Record{Topic: w.cfg.Topic, Partition: int32(partition), Value: fmt.Appendf(nil, "payload-%d", i)}
		if w.life > 0 {
			records[i].Headers = []kgo.RecordHeader{{Key: check.LifeHeader, Value: []byte{byte(w.life)}}}
		}
	}
	return records
}

// produce writes n messages that must be delivered.
func (w *world) produce(partition, n int) { w.send(w.records(partition, n)...) }

// keyed writes a message to partition 0 for each character of keys; '-' is a nil key.
func (w *world) keyed(keys string) {
	records := w.records(0, len(keys))
	for i, r := range records {
		if keys[i] != '-' {
			r.Key = []byte{keys[i]}
		}
	}
	w.send(records...)
}

func (w *world) send(records ...*kgo.Record) {
	w.Produce(records...)
	w.expect(records...)
}

func (w *world) expect(records ...*kgo.Record) {
	for _, r := range records {
		ref := check.Ref{Partition: check.Partition{Topic: r.Topic, ID: r.Partition}, Offset: r.Offset, Life: w.life}
		if w.cuts != nil {
			ref.Offset, _ = w.cuts.Logical(ref.Partition, ref.Offset)
		}
		w.history.Produced(ref, r.Key)
	}
}

// load produces to every partition until the returned function is called.
func (w *world) load(partitions int) (stop func()) {
	ctx, cancel := context.WithTimeout(context.Background(), 3*rig.Patience)
	var producing sync.WaitGroup
	producing.Go(func() {
		for round := 0; ctx.Err() == nil; round++ {
			records := w.records(round%partitions, 7)
			for i, r := range records {
				r.Key = fmt.Appendf(nil, "key-%d", (round+i*i)%23)
			}
			w.send(records...)
			time.Sleep(5 * time.Millisecond)
		}
	})
	stop = func() { cancel(); producing.Wait() }
	w.t.Cleanup(stop)
	return stop
}

// seed stores an offset for partition 0, as an operator would.
func (w *world) seed(offset int64, metadata string) {
	var offsets kadm.Offsets
	offsets.Add(kadm.Offset{Topic: w.cfg.Topic, At: offset, LeaderEpoch: -1, Metadata: metadata})
	w.until("the offset is stored", func() bool { return w.Admin.CommitAllOffsets(w.t.Context(), w.cfg.Group, offsets) == nil })
	w.history.Seeded(check.Ref{Partition: check.Partition{Topic: w.cfg.Topic}, Offset: offset})
}

// A member is a consumer behind its tap.
type member struct {
	*kqbatch.Consumer
	*tap.Tap
	t *testing.T
}

// consumer makes a consumer whose calls are recorded, and settle their batch if they return nil.
func (w *world) consumer(f process, opts ...kqbatch.Option) *member {
	name := rig.Name()
	m := &member{Tap: tap.New(name, w.history, dial), t: w.t}
	m.Cuts = w.cuts
	recorder := sink.Direct{History: w.history, Consumer: name}
	recorded := kqbatch.ProcessorFunc(func(ctx context.Context, msgs batch) error {
		refs := check.Refs(msgs...)
		ended := recorder.Began(refs)
		defer func() { ended(sink.CutShort(ctx)) }()
		err := f(ctx, msgs)
		if err == nil {
			recorder.Settled(refs, sink.CutShort(ctx))
		}
		return err
	})
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: w.Addrs, ClientID: w.clientID, Dial: m.Dial})
	m.Consumer = kqbatch.New(k, w.cfg, recorded, append(w.options(), opts...)...)
	w.t.Cleanup(m.crash)
	return m
}

// plain starts a consumer whose calls are not recorded.
func (w *world) plain(cfg kqbatch.KafkaConfig, f process) *member {
	m := &member{t: w.t, Consumer: kqbatch.New(kqbatch.NewKafka(cfg), w.cfg, kqbatch.ProcessorFunc(f), w.options()...)}
	require.NoError(w.t, m.Start(context.Background()))
	w.t.Cleanup(func() { _ = m.stopWithin(0) })
	return m
}

func (w *world) options() []kqbatch.Option {
	return []kqbatch.Option{
		kqbatch.WithLogger(w.logs.logger()), kqbatch.WithFlushInterval(50 * time.Millisecond),
		kqbatch.WithBackoff(func(int, error) time.Duration { return 20 * time.Millisecond }),
	}
}

func (w *world) start(f process, opts ...kqbatch.Option) *member {
	m := w.consumer(f, opts...)
	require.NoError(w.t, m.Start(context.Background()))
	return m
}

// settle records messages that a test's own code has written or taken.
func (w *world) settle(msgs ...kafka.Message) { w.history.Settled(check.Refs(msgs...), false) }

// handler settles what it is given, and lists it.
func (w *world) handler(into *list[kqbatch.Failure]) kqbatch.Option {
	return kqbatch.WithErrorHandler(func(_ context.Context, m kafka.Message, err error) {
		w.settle(m)
		into.add(kqbatch.Failure{Message: m, Err: err})
	})
}

func (w *world) deadLetters(into *list[kqbatch.Failure]) kqbatch.Option {
	return kqbatch.WithDeadLetter(func(_ context.Context, failures []kqbatch.Failure) error {
		for _, f := range failures {
			w.settle(f.Message)
			into.add(f)
		}
		return nil
	})
}

func (m *member) stopWithin(d time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	defer cancel()
	return m.Stop(ctx)
}

func (m *member) stop() {
	m.t.Helper()
	require.NoError(m.t, m.stopWithin(rig.Patience))
}

// crash ends a consumer with no last word to the broker.
func (m *member) crash() {
	m.Close()
	_ = m.stopWithin(0)
}

func (m *member) owns(partitions int) {
	m.t.Helper()
	rig.Until(m.t, "the consumer has its partitions", func() bool { return len(m.Stats().Partitions) == partitions && m.Healthy() == nil })
}

func (w *world) until(what string, condition func() bool) {
	w.t.Helper()
	rig.Until(w.t, what, condition)
}

// holds checks that something stays true for a while.
func (w *world) holds(what string, d time.Duration, condition func() bool) {
	w.t.Helper()
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(20 * time.Millisecond) {
		require.True(w.t, condition(), "expected that %s", what)
	}
}

// committed returns the offset of partition 0, or -1.
func (w *world) committed() int64 {
	if offset, ok := w.Committed(w.cfg.Group, w.cfg.Topic)[0]; ok {
		return offset
	}
	return -1
}

func (w *world) commitReaches(offset int64) {
	w.t.Helper()
	w.until(fmt.Sprint("the commit is at ", offset), func() bool { return w.committed() == offset })
}

// commitStays also outlasts a tick of default mode.
func (w *world) commitStays(offset int64) {
	w.t.Helper()
	w.commitReaches(offset)
	d := 300 * time.Millisecond
	if !w.cfg.OrderedCommit && !w.cfg.ManualCommit {
		d += time.Second
	}
	w.holds(fmt.Sprint("the commit stays at ", offset), d, func() bool { return w.committed() == offset })
}

func (w *world) settled(n int) {
	w.t.Helper()
	w.until(fmt.Sprint(n, " messages are settled"), func() bool { return w.history.Count() >= n })
}

// caughtUp waits for a lag of 0, and has the final check demand that nothing is lost.
func (w *world) caughtUp() {
	w.t.Helper()
	ends := w.Ends(w.cfg.Topic)
	w.until("the lag is 0", func() bool { return maps.Equal(ends, w.Committed(w.cfg.Group, w.cfg.Topic)) })
	w.until("the tap has seen the last commit", func() bool {
		return w.history.Check(check.Rules{Complete: true}).Violations[check.Progress] == 0
	})
	w.rules.Complete = true
}

func (w *world) logged(text string) {
	w.t.Helper()
	w.until("the log has "+text, func() bool { return w.logs.count(text) > 0 })
}

// holding returns a processor that holds the batch with offset until release is called.
func holding(offset int64) (f process, release func()) {
	released := make(chan struct{})
	return func(ctx context.Context, msgs batch) error {
		if msgs[0].Offset <= offset && offset <= msgs[len(msgs)-1].Offset {
			select {
			case <-released:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		return nil
	}, sync.OnceFunc(func() { close(released) })
}

func offsets(msgs batch) (out []int64) {
	for _, m := range msgs {
		out = append(out, m.Offset)
	}
	return out
}

func failedOffsets(failures *list[kqbatch.Failure]) (out []int64) {
	for _, f := range failures.all() {
		out = append(out, f.Message.Offset)
	}
	return out
}

// A list is safe for concurrent use.
type list[T any] struct {
	mu    sync.Mutex
	items []T
}

func (l *list[T]) add(items ...T) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.items = append(l.items, items...)
	return len(l.items)
}

func (l *list[T]) all() []T {
	l.mu.Lock()
	defer l.mu.Unlock()
	return append([]T(nil), l.items...)
}

func (l *list[T]) len() int { return l.add() }

// A gauge notes the most calls that were in it at once.
type gauge struct {
	mu        sync.Mutex
	now, most int
}

func (g *gauge) add(n int) (most int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.now += n
	g.most = max(g.most, g.now)
	return g.most
}

func (g *gauge) current() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.now
}

// A logbook keeps lines of level Info and above.
type logbook struct{ list[string] }

func (l *logbook) Write(p []byte) (int, error) { l.add(string(p)); return len(p), nil }
func (l *logbook) logger() *slog.Logger        { return slog.New(slog.NewTextHandler(l, nil)) }
func (l *logbook) String() string              { return strings.Join(l.all(), "") }
func (l *logbook) count(text string) int       { return strings.Count(l.String(), text) }
