// Command bench measures kqbatch beside other Kafka clients. BENCH_DESIGN.md has
// the method and the current figures.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/kqbatch/kqbatch/test/rig"
)

var (
	rounds    = flag.Int("rounds", 3, "runs of each contender on each row")
	rowsArg   = flag.String("rows", "", "run only the rows whose name matches this regular expression")
	whoArg    = flag.String("contenders", "", "run only the contenders whose name matches this regular expression")
	chart     = flag.String("chart", "", "draw the scale rows, or with -flow the limit, into this PNG or SVG file")
	deploys   = flag.Bool("deploy", false, "run only the rolling deploy")
	flows     = flag.Bool("flow", false, "run only the rows of flow control")
	exact     = flag.Bool("exact", false, "run only the row of exactly once into PostgreSQL")
	pipes     = flag.Bool("pipe", false, "run only the row that reads, changes and produces")
	latency   = flag.Bool("latency", false, "run only the row of latency")
	full      = flag.Bool("full", false, "run only the row of full batches in little memory")
	sinks     = flag.Bool("sinks", false, "run only the rows of kqblob and kqclickhouse, on the servers that .ci/servers installs")
	sparse    = flag.Bool("sparse", false, "run only the row of few busy partitions among many")
	brokerPID = flag.Int("broker-pid", 0, "for -sparse, the process of a broker that KQBATCH_BROKERS names")
	before    = flag.String("before", "", "pair the first contender of each row with itself in this build of the benchmark, from another commit")
	profile   = flag.String("cpuprofile", "", "write the last Go contender's CPU profile to this file")
)

// beforeMark ends the name of a contender that -before runs.
const beforeMark = ", before"

// results has the samples of each row and contender.
type results map[[2]string][]sample

func main() {
	if text := os.Getenv(jobVar); text != "" {
		if err := runChild(text); err != nil {
			log.Fatal(err)
		}
		return
	}
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func chooseRows(haveJava bool) (rows []row, err error) {
	names, err1 := regexp.Compile(*rowsArg)
	who, err2 := regexp.Compile(*whoArg)
	if err := errors.Join(err1, err2); err != nil {
		return nil, err
	}
	for _, r := range matrix() {
		r.Contenders = slices.DeleteFunc(slices.Clone(r.Contenders), func(c string) bool { return !who.MatchString(c) || isJava(c) && !haveJava })
		if names.MatchString(r.Name) && len(r.Contenders) > 0 {
			if *before != "" {
				r.Contenders = append(r.Contenders, r.Contenders[0]+beforeMark)
			}
			rows = append(rows, r)
		}
	}
	if len(rows) == 0 || *rounds < 1 {
		return nil, errors.New("-rows, -contenders and -rounds leave nothing to run; bench/matrix.go has the names")
	}
	return rows, nil
}

func startBroker(haveJava bool) (addrs []string, name string, stop func(), err error) {
	switch {
	case rig.Real():
		return strings.Split(os.Getenv(rig.BrokersVar), ","), "the given broker", func() {}, nil
	case haveJava:
		kafka, err := rig.StartApache(1)
		if err != nil {
			return nil, "", nil, err
		}
		*brokerPID = kafka.PID(0)
		return kafka.Addrs, "Apache Kafka " + rig.KafkaVersion, kafka.Close, nil
	}
	fake, err := kfake.NewCluster(kfake.NumBrokers(1))
	if err != nil {
		return nil, "", nil, err
	}
	return fake.ListenAddrs(), "kfake", fake.Close, nil
}

func run(ctx context.Context) error {
	_, noJava := exec.LookPath("mvn") // which needs Java
	rows, err := chooseRows(noJava == nil)
	if err != nil {
		return err
	}
	brokers, broker, stop, err := startBroker(noJava == nil)
	if err != nil {
		return err
	}
	defer stop()
	switch {
	case *deploys:
		return runDeploys(ctx, os.Stdout, brokers)
	case *exact:
		return runExact(ctx, os.Stdout, brokers)
	case *pipes:
		return runPipe(ctx, os.Stdout, brokers)
	case *sparse:
		return runSparse(ctx, os.Stdout, brokers)
	case *sinks:
		return runSinks(ctx, os.Stdout, brokers)
	case *full:
		return runFull(ctx, os.Stdout, brokers)
	case *latency:
		return runLatency(ctx, os.Stdout, brokers)
	case *flows:
		return runFlow(ctx, os.Stdout, brokers)
	}
	for _, r := range rows {
		if err := r.Data.fill(ctx, brokers); err != nil {
			return err
		}
	}
	syscall.Sync() // or the first rows would share the machine with the write-back

	if !rig.Real() { // a given broker is taken to be warm
		if err := warmUp(ctx, brokers); err != nil {
			return err
		}
	}

	all := results{}
	for _, r := range rows {
		for round := range *rounds + 1 {
			into := all
			if round == 0 { // brings the topic into the page cache
				into = (results{})
				if r.Data.Messages == 0 || r.Sink > 0 || r.Copy {
					continue
				}
			}
			if err := r.run(ctx, brokers, round, into); err != nil {
				return err
			}
		}
	}
	fmt.Printf("Medians of %d runs on %s.\n", *rounds, broker)
	all.print(os.Stdout, rows)
	if *chart != "" {
		return all.draw(rows, *chart)
	}
	return nil
}

// warmUp lets the broker's JIT compile its fetch and commit paths. Otherwise it
// would do that, on the same cores, during whichever runs came first.
func warmUp(ctx context.Context, brokers []string) error {
	r := row{Name: "warm-up", Contenders: []string{"clamped", "franz-wait-all", "sarama"}}
	r.workload = workload{Data: dataset{Name: "tenth", Partitions: 6, Messages: 1_500_000}, Processors: 1, Duration: 5 * time.Second}
	if err := r.Data.fill(ctx, brokers); err != nil {
		return err
	}
	return errors.Join(r.run(ctx, brokers, 0, results{}), r.run(ctx, brokers, 0, results{}))
}

// run runs each contender once. Each round begins with a different one.
func (r row) run(ctx context.Context, brokers []string, round int, all results) error {
	j := job{workload: r.workload, Topic: r.Data.topic(), Brokers: brokers, Profile: *profile}
	j.Chunk = cmp.Or(j.Chunk, chunkSize)
	if r.RoundTrip > 0 {
		proxy, err := delayProxy(brokers[0], r.RoundTrip)
		if err != nil {
			return err
		}
		defer proxy.Close()
		j.Proxy = proxy.Addr().String()
	}
	for i := range r.Contenders {
		j.Contender, j.Group = r.Contenders[(i+round)%len(r.Contenders)], rig.Name()
		s, err := j.withDatabase(ctx)
		if err != nil {
			return err
		}
		log.Printf("round %d, %s, %s: %.0f messages/s", round, r.Name, j.Contender, s.Rate)
		key := [2]string{r.Name, j.Contender}
		all[key] = append(all[key], s)
	}
	return nil
}
