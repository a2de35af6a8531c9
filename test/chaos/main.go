//go:build unix

// Command chaos runs consumer processes against three Apache Kafka brokers on
// loopback while it kills, freezes and disconnects them on a seeded schedule,
// and checks every commit against the consumers' ledger.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/check"
	"github.com/kqbatch/kqbatch/test/proc"
	"github.com/kqbatch/kqbatch/test/sink"
)

const (
	topic, group   = "chaos", "chaos"
	partitions     = 12
	consumers      = 3
	chunkSize      = 20
	timedChunkSize = 1000
	window         = 256
	session        = 2 * time.Second
	startTime      = 10 * time.Second // for the first consumers to join
)

// protocols is in the order of kqbatch.Rebalance.
var protocols = []string{"eager", "cooperative", "server-side"}

type options struct {
	seed                                        uint64
	duration, stuck                             time.Duration
	messages                                    int
	kills, brokerKills, freezes, cuts, silences int
	crashLimit                                  int
	mode, skip                                  string
	ordering                                    kqbatch.Ordering
	protocol, ids                               string
	chunkSize                                   int
	sink                                        sink.Plan
}

func parse() (o options, err error) {
	flag.Uint64Var(&o.seed, "seed", 1, "seed of the schedule and of the sink's faults")
	flag.DurationVar(&o.duration, "duration", 8*time.Minute, "time over which messages and faults are spread, an hour at most")
	flag.DurationVar(&o.stuck, "stuck", 20*time.Second, "time at the start in which the only fault is that the sink refuses partition 0; it does so for as long again")
	flag.IntVar(&o.messages, "messages", 1_000_000, "messages to produce")
	flag.IntVar(&o.kills, "kills", 100, "consumer SIGKILLs")
	flag.IntVar(&o.brokerKills, "broker-kills", 10, "broker SIGKILLs: a partition's leader and the coordinator in turn")
	flag.IntVar(&o.freezes, "freezes", 15, "consumer SIGSTOPs, each past the session timeout")
	flag.IntVar(&o.cuts, "cuts", 40, "cuts of a consumer's connections")
	flag.IntVar(&o.silences, "silences", 20, "connections that go silent for good")
	flag.IntVar(&o.crashLimit, "crash-limit", 2, "CrashLimit, which must convict nothing")
	flag.StringVar(&o.mode, "mode", "mixed", "ordered, default, clamped or mixed")
	flag.StringVar(&o.skip, "skip", "mixed", "SkipFinished: on, off or mixed")
	flag.StringVar(&o.protocol, "rebalance", "eager", "eager, cooperative or server-side")
	flag.Float64Var(&o.sink.Stragglers, "stragglers", 0.002, "share of calls that take 1.5 s")
	flag.StringVar(&o.ids, "ids", "none", "what the sink knows a batch by: none, repeatable, or offsets, which must fail")
	ordering := flag.String("ordering", "", "none, partition or key (default: key, but none for a sink that knows ids)")
	flag.Parse()

	o.sink.Seed, o.sink.Latency, o.sink.Straggle = o.seed, 10*time.Millisecond, 1500*time.Millisecond
	o.sink.Errors, o.sink.Partial, o.sink.Poison = 0.01, 0.001, 0.0005
	if *ordering == "" && o.ids == "none" {
		*ordering = "key"
	}
	var known bool
	o.ordering, known = map[string]kqbatch.Ordering{"": kqbatch.Unordered, "none": kqbatch.Unordered, "partition": kqbatch.ByPartition, "key": kqbatch.ByKey}[*ordering]
	o.chunkSize = chunkSize
	if o.ids != "none" { // every batch is cut by time
		o.chunkSize = timedChunkSize
		o.crashLimit = 0
		o.sink.OffsetIDs = o.ids == "offsets"
	}
	switch {
	case !oneOf(o.ids, "none repeatable offsets"):
		return o, errors.New("want -ids none, repeatable or offsets")
	case !known, !oneOf(o.mode, "ordered default clamped mixed"), !oneOf(o.skip, "on off mixed"), !slices.Contains(protocols, o.protocol):
		return o, errors.New("-ordering, -mode, -skip or -rebalance has a value that -help does not list")
	case o.duration <= 0 || o.duration > time.Hour || o.messages < 1 || o.messages > 20_000_000:
		return o, errors.New("want a -duration up to 1h and 1 to 20000000 -messages")
	case o.stuck < 0 || 2*o.stuck > o.duration:
		return o, errors.New("want -stuck from 0 to half of -duration")
	}
	return o, nil
}

func oneOf(value, choices string) bool { return slices.Contains(strings.Fields(choices), value) }

func main() {
	proc.RunIfChild()
	o, err := parse()
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	ctx, cancel := context.WithTimeout(ctx, 2*o.duration+5*time.Minute)
	err = run(ctx, o)
	cancel()
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func (r *chaos) print(report check.Report) {
	fmt.Printf("seed %d, %s, mode %s, ordering %v, SkipFinished %s, stragglers %v\n", r.seed, r.protocol, r.mode, r.ordering, r.skip, r.sink.Stragglers)
	fmt.Printf("faults:         %d consumer kills, %d freezes, %d cuts, %d silent connections, %d broker kills\n", r.kills, r.freezes, r.cuts, r.silences, r.brokerKills)
	fmt.Printf("produced:       %d\n", report.Produced)
	fmt.Printf("lost:           %d\n", report.Lost)
	fmt.Printf("commits:        %d checked, %d ahead of the ledger\n", report.Commits, report.Violations[check.NoLoss])
	fmt.Printf("regressions:    %d, and %d commits that landed late\n", report.Violations[check.NoRegression], report.LateCommits)
	fmt.Printf("order:          %d out of order, %d overlapping\n", report.Violations[check.LaneOrder], report.Violations[check.LaneOverlap])
	fmt.Printf("bytes:          %d of %d deliveries differ from what was written\n", report.Violations[check.Bytes], report.Compared)
	fmt.Printf("isolation:      %d of %d messages were held back by a stuck partition\n", report.Violations[check.Isolation], report.Isolated)
	fmt.Printf("convicted:      %d, with a CrashLimit of %d\n", len(report.Convicted), r.crashLimit)
	fmt.Printf("repeated:       %d, %.1f for each consumer kill\n", report.Repeated, float64(report.Repeated)/float64(max(r.kills, 1)))
	if r.ids != "none" {
		fmt.Printf("ids:            %s; %d messages written twice, %d repeated calls ignored, %d messages under a second id\n",
			r.ids, report.Violations[check.Once], report.Ignored, report.Violations[check.OneID])
	}
	fmt.Printf("window:         %d messages at its widest, of %d; %d generations ended unclean\n", report.WidestWindow, r.rules().Window, report.Unclean)
	held, longest := r.stalls(report)
	fmt.Printf("held:           %s\n", r.describe(held))
	fmt.Printf("longest stall:  %s, with %s\n", r.describe(longest), r.causes(longest))
}
