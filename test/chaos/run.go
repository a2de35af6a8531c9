//go:build unix

package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/sync/errgroup"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/check"
	"github.com/kqbatch/kqbatch/test/proc"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/sink"
)

type chaos struct {
	options
	kafka    *rig.Apache
	client   *kgo.Client
	admin    *kadm.Client
	history  check.History
	farm     *proc.Farm
	live     [consumers]*proc.Process
	started  int
	began    time.Time
	strikes  strikes
	silenced int
}

func run(ctx context.Context, o options) (err error) {
	r := &chaos{options: o}
	dir, err := os.MkdirTemp("", "kqbatch-chaos")
	if err != nil {
		return err
	}
	defer func() {
		if err == nil {
			err = os.RemoveAll(dir)
		} else {
			log.Print("the ledger and the consumers' logs are in ", dir)
		}
	}()
	r.kafka, err = rig.StartApache(3, fmt.Sprint("group.consumer.session.timeout.ms=", session.Milliseconds()))
	if err != nil {
		return err
	}
	defer r.kafka.Close()
	r.client, err = kgo.NewClient(kgo.SeedBrokers(r.kafka.Addrs...), kgo.DefaultProduceTopic(topic), kgo.MetadataMinAge(200*time.Millisecond),
		kgo.ProducerLinger(20*time.Millisecond), kgo.MaxBufferedRecords(100_000), kgo.UnknownTopicRetries(-1))
	if err != nil {
		return err
	}
	defer r.client.Close()
	r.admin = kadm.NewClient(r.client)
	if err := rig.CreateTopic(ctx, r.admin, topic, partitions); err != nil {
		return err
	}
	r.farm, err = proc.NewFarm(dir, r.kafka.Addrs, topic, &r.history)
	if err != nil {
		return err
	}
	err = r.play(ctx)
	r.farm.Close()
	report := r.history.Check(r.rules())
	r.print(report)
	if len(report.Convicted) > 0 {
		err = errors.Join(err, fmt.Errorf("good messages were taken to end the process: %v", report.Convicted))
	}
	if _, longest := r.stalls(report); length(longest) >= maxStall {
		err = errors.Join(err, fmt.Errorf("a partition stalled for %v or more", maxStall))
	}
	return errors.Join(err, report.Err())
}

func (r *chaos) rules() check.Rules {
	rules := check.Rules{Lanes: sink.Lanes(r.ordering), Window: window * r.chunkSize, Complete: true, Fenced: r.freezes == 0 && r.ids == "none", Frozen: r.freezes > 0}
	if r.ordering == kqbatch.ByKey {
		rules.Window += r.chunkSize
	}
	return rules
}

func (r *chaos) play(ctx context.Context) error {
	r.sink.StuckUntil = time.Now().Add(startTime + 2*r.stuck)
	for slot := range r.live {
		if err := r.start(slot); err != nil {
			return err
		}
	}
	if !until(ctx, func() bool { return len(r.lags(ctx)) == partitions }) {
		return errors.New("the consumers never started")
	}
	r.began = time.Now()
	tracks, tracksCtx := errgroup.WithContext(ctx)
	tracks.Go(func() error { return r.produce(tracksCtx) })
	if sleep(ctx, r.stuck) && r.stuck > 0 && r.mode != "clamped" {
		r.history.Isolated(check.Partition{Topic: topic}, r.stuck/2)
	}
	tracks.Go(func() error { return r.strikeConsumers(tracksCtx) })
	tracks.Go(func() error { return r.strikeBrokers(tracksCtx) })
	if err := tracks.Wait(); err != nil {
		return err
	}
	log.Print("the faults have stopped; waiting for a lag of 0")
	caughtUp := until(ctx, func() bool {
		lags, total := r.lags(ctx), int64(0)
		for _, lag := range lags {
			total += lag
		}
		return len(lags) == partitions && total == 0
	})
	if !caughtUp {
		return errors.New("the lag never reached 0")
	}
	var errs []error
	for _, p := range r.live {
		errs = append(errs, p.End(syscall.SIGTERM))
	}
	return errors.Join(errs...)
}

// lags has an entry for each partition whose end and commit are known.
func (r *chaos) lags(ctx context.Context) (lags []int64) {
	ends, _ := r.admin.ListEndOffsets(ctx, topic)
	commits, _ := r.admin.FetchOffsets(ctx, group)
	for partition, end := range ends[topic] {
		if commit, ok := commits.Lookup(topic, partition); ok && commit.Err == nil && end.Err == nil && commit.At >= 0 {
			lags = append(lags, end.Offset-commit.At)
		}
	}
	return lags
}

func (r *chaos) start(slot int) (err error) {
	mode := r.mode
	if mode == "mixed" {
		mode = []string{"ordered", "default", "ordered", "clamped"}[r.started%4]
		if mode == "clamped" && time.Now().Before(r.sink.StuckUntil) { // in which the stuck partition holds its whole worker
			mode = "default"
		}
	}
	plan := r.sink
	plan.Salt = uint64(r.started)
	batchBy := kqbatch.Mixed
	if r.ids != "none" {
		batchBy = kqbatch.PerPartition
	}
	r.live[slot], err = r.farm.Start(kqbatch.Config{
		Topic: topic, Group: group, Offset: "first", Workers: 2, Processors: 8, ChunkSize: r.chunkSize, CommitWindow: window,
		Rebalance: kqbatch.Rebalance(slices.Index(protocols, r.protocol)), OrderedCommit: mode == "ordered", ManualCommit: mode == "clamped", Ordering: r.ordering, MaxRetry: kqbatch.RetryForever,
		SkipFinished: r.skip == "on" || r.skip == "mixed" && r.started%3 > 0, SessionTimeout: session, DrainTimeout: 5 * time.Second,
		CrashLimit: r.crashLimit, ReuseBuffers: r.started%5 < 3, BatchBy: batchBy, Repeatable: r.ids == "repeatable",
	}, plan)
	r.started++
	return err
}

// at waits until i of n parts of the time for faults have passed.
func (r *chaos) at(ctx context.Context, i, n int) bool { return r.after(ctx, r.stuck, i, n) }

// after waits until i of n parts of the run's duration, from skip on, have passed.
func (r *chaos) after(ctx context.Context, skip time.Duration, i, n int) bool {
	return sleep(ctx, time.Until(r.began.Add(skip+(r.duration-skip)/time.Duration(n)*time.Duration(i))))
}

func (r *chaos) produce(ctx context.Context) error {
	const burst = 20
	var (
		dice    = rand.New(rand.NewPCG(r.seed, 1))
		once    sync.Once
		failure error
	)
	for i := 0; i < r.messages && (i%burst > 0 || r.after(ctx, 0, i, r.messages)); i++ {
		r.client.Produce(ctx, &kgo.Record{Key: fmt.Append(nil, dice.IntN(5000)), Value: fmt.Appendf(nil, "%0*d", 10+i%3*40, i)}, func(record *kgo.Record, err error) {
			if err != nil {
				once.Do(func() { failure = fmt.Errorf("producing: %w", err) })
				return
			}
			ref := check.Ref{Partition: check.Partition{Topic: topic, ID: record.Partition}, Offset: record.Offset}
			r.history.Produced(ref, record.Key)
			r.history.Wrote(ref, check.Sums(kafka.Message{Key: record.Key, Value: record.Value})[0])
		})
	}
	if err := r.client.Flush(ctx); err != nil {
		return err
	}
	return failure
}

func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

func until(ctx context.Context, condition func() bool) bool {
	for !condition() {
		if !sleep(ctx, 250*time.Millisecond) {
			return false
		}
	}
	return true
}
