package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
)

const jobVar = "KQBATCH_BENCH_JOB"

// A job is one run of one contender, in a process of its own.
type job struct {
	workload
	Contender, Topic, Group string
	Brokers                 []string
	Proxy                   string // if set, every connection goes here
	Profile, Database       string
}

// An outcome is what the process prints.
type outcome struct {
	Calls                []call
	Fullness             fullness
	Rate                 float64 // if it makes no calls
	Heap, Buffered       float64 // beside a blocked sink: the bytes that are live, and those in Stats
	Missing              int     // below the highest offsets that were delivered in time
	CPU, Allocs, PeakRSS float64 // seconds and counts for each message, and bytes; idle, CPU is a share of a core
}

func (j job) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if j.Proxy != "" {
		address = j.Proxy
	}
	return new(net.Dialer).DialContext(ctx, network, address)
}

func usage() (cpu float64, allocs uint64) {
	var (
		used  syscall.Rusage
		stats runtime.MemStats
	)
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &used) // cannot fail for these arguments
	runtime.ReadMemStats(&stats)
	return time.Duration(used.Utime.Nano() + used.Stime.Nano()).Seconds(), stats.Mallocs
}

// peakRSS is 0 off Linux. Getrusage's figure would include the parent's.
func peakRSS() float64 {
	status, _ := os.ReadFile("/proc/self/status")
	if match := regexp.MustCompile(`VmHWM:\s*(\d+) kB`).FindSubmatch(status); match != nil {
		kB, _ := strconv.ParseFloat(string(match[1]), 64)
		return kB * 1024
	}
	return 0
}

func runChild(text string) error {
	var j job
	if err := json.Unmarshal([]byte(text), &j); err != nil {
		return err
	}
	if j.Profile != "" {
		file, err := os.Create(j.Profile)
		if err != nil {
			return err
		}
		defer file.Close()
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	out, err := j.measure()
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(out)
}

// measure does not stop the contender: the process exits under it.
func (j job) measure() (out outcome, err error) {
	switch j.Contender {
	case decompression:
		return j.decompress()
	case bareLoop:
		return j.readBare()
	case fullBatches:
		return j.measureFullness()
	}
	s, failed := newSink(j.workload), make(chan error, 1)
	if j.Copy {
		s.database, err = pgxpool.New(context.Background(), j.Database)
		if err != nil {
			return out, err
		}
	}
	cpuBefore, allocsBefore := usage()
	go func() { failed <- errors.Join(errors.New("the contender ended"), contenders[j.Contender](j, s)) }()
	if j.Data.Messages == 0 {
		time.Sleep(j.Warm)
		cpuBefore, _ = usage()
		time.Sleep(j.Duration - j.Warm)
		cpu, _ := usage()
		return outcome{CPU: (cpu - cpuBefore) / (j.Duration - j.Warm).Seconds()}, nil
	}
	select {
	case <-s.first:
	case err := <-failed:
		return out, err
	case <-time.After(time.Minute):
		return out, fmt.Errorf("%s delivered nothing", j.Contender)
	}
	if j.Stuck != "" {
		return s.outlast(), nil
	}
	var ends []int
	select {
	case <-s.whole:
		ends = slices.Repeat([]int{j.Data.Messages / j.Data.Partitions}, j.Data.Partitions)
	case <-time.After(j.Duration):
	}
	cpu, allocs := usage()
	_, delivered := s.snapshot()
	out.PeakRSS = peakRSS()
	if j.Blocked {
		var memory runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&memory)
		out.Heap = float64(memory.HeapAlloc)
		for _, w := range s.ours.Load().Stats().Workers {
			out.Buffered += float64(w.BufferedBytes)
		}
		return out, nil
	}
	out.CPU, out.Allocs = (cpu-cpuBefore)/float64(delivered), float64(allocs-allocsBefore)/float64(delivered)

	if ends == nil {
		ends = s.reach()
		time.Sleep(2 * j.Sink)
		if j.Stragglers { // for the calls that were running
			time.Sleep(straggle)
		}
	}
	for deadline := time.Now().Add(10 * time.Second); s.missing(ends) > 0 && time.Now().Before(deadline); {
		time.Sleep(50 * time.Millisecond)
	}
	out.Missing = s.missing(ends)
	out.Calls, _ = s.snapshot()
	return out, nil
}

// outlast waits until the partitions beside a stuck one have ended or stalled, and then
// for a background commit.
func (s *sink) outlast() (out outcome) {
	for before, delivered := -1, 0; delivered > before; out.Calls, delivered = s.snapshot() {
		before = delivered
		time.Sleep(2 * stuckTime)
	}
	if _, delivered := s.snapshot(); delivered >= s.due() {
		out.Missing = s.missing(append([]int{0}, slices.Repeat([]int{s.Data.Messages / s.Data.Partitions}, s.Data.Partitions-1)...))
	}
	return out
}
