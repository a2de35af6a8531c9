package main

import (
	"cmp"
	"context"
	_ "embed"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch/test/rig"
)

//go:embed java/Peer.java
var javaPeer []byte

const javaWarm, javaDuration = 10 * time.Second, 18 * time.Second

func isJava(contender string) bool { return strings.HasPrefix(contender, "parallel-consumer") }

// A sample is the figures of one job.
type sample struct {
	Rate, SinkSeconds    float64
	Committed            float64 // beside a stuck partition, the share of the other messages
	CPU, Allocs, PeakRSS float64
	Heap, Buffered       float64
}

// run runs a job in a new process, and checks that it skipped no message.
func (j job) run(ctx context.Context) (sample, error) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute)
	defer cancel()
	command := j.goCommand
	if isJava(j.Contender) {
		j.Warm, j.Duration = javaWarm, javaDuration
		command = j.javaCommand
	}
	cmd, err := command(ctx)
	if err != nil {
		return sample{}, err
	}
	cmd.Stderr = os.Stderr
	text, err := cmd.Output()
	var out outcome
	if err == nil {
		err = json.Unmarshal(text, &out)
	}
	if err == nil && out.Missing > 0 {
		err = fmt.Errorf("it skipped %d messages", out.Missing)
	}
	if err != nil {
		return sample{}, fmt.Errorf("%s on %s: %w", j.Contender, j.Topic, err)
	}
	s := sample{Rate: out.Rate, CPU: out.CPU, Allocs: out.Allocs, PeakRSS: out.PeakRSS, Heap: out.Heap, Buffered: out.Buffered}
	if len(out.Calls) > 0 {
		first := slices.MinFunc(out.Calls, func(a, b call) int { return cmp.Compare(a.Start, b.Start) }).Start
		s.Rate, s.SinkSeconds = steady(out.Calls, first+j.Warm.Seconds(), min(first+j.Duration.Seconds(), j.end(out.Calls)))
	}
	if j.Stuck != "" {
		s.Committed, err = j.committed(ctx)
	}
	return s, err
}

func (j job) committed(ctx context.Context) (share float64, err error) {
	admin, err := kadm.NewOptClient(kgo.SeedBrokers(j.Brokers...))
	if err != nil {
		return 0, err
	}
	defer admin.Close()
	commits, err := admin.FetchOffsets(ctx, j.Group)
	commits.Each(func(o kadm.OffsetResponse) { share += float64(max(o.At, 0)) / float64(j.due()) })
	return share, err
}

// end is when the topic ran out, if it did. The last thousandth does not count:
// every batcher waits there for its flush interval.
func (j job) end(calls []call) float64 {
	left := j.due() - j.due()/1000
	for _, c := range calls {
		left -= c.Messages
		if left <= 0 {
			return c.End
		}
	}
	return math.Inf(1)
}

func (j job) goCommand(ctx context.Context) (*exec.Cmd, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	if name, earlier := strings.CutSuffix(j.Contender, beforeMark); earlier {
		self, j.Contender = *before, name
	}
	text, err := json.Marshal(j)
	cmd := exec.CommandContext(ctx, self)
	cmd.Env = append(os.Environ(), jobVar+"="+string(text))
	return cmd, err
}

func (j job) javaCommand(ctx context.Context) (*exec.Cmd, error) {
	classPath, err := rig.ClassPath(append([]string{"io.confluent.parallelconsumer:parallel-consumer-core:0.5.3.3"}, rig.Logging...)...)
	if err != nil {
		return nil, err
	}
	source := filepath.Join(filepath.Dir(classPath), "..", "Peer.java")
	ordering, straggler := "UNORDERED", time.Duration(0)
	if strings.HasSuffix(j.Contender, "-key") {
		ordering = "KEY"
	}
	if j.Stragglers {
		straggler = straggle
	}
	args := fmt.Sprintln(j.Brokers[0], j.Topic, j.Group, ordering, j.Processors, chunkSize, j.Sink.Milliseconds(), straggler.Milliseconds(), j.Duration.Milliseconds(), cmp.Or(j.Stuck, "none"))
	return exec.CommandContext(ctx, "java", append([]string{"-XX:+UseParallelGC", "-Xms6g", "-Xmn4g", "-Dorg.slf4j.simpleLogger.defaultLogLevel=error", "-cp", classPath, source}, strings.Fields(args)...)...),
		os.WriteFile(source, javaPeer, 0o644)
}
