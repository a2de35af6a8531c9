//go:build unix

package main

import (
	"context"
	"errors"
	"log"
	"math/rand/v2"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// strikeConsumers spreads the kills, freezes, cuts and silences over the run.
func (r *chaos) strikeConsumers(ctx context.Context) error {
	type fault func(ctx context.Context, slot int) error
	dice := rand.New(rand.NewPCG(r.seed, 2))
	faults := slices.Concat(slices.Repeat([]fault{r.kill}, r.kills), slices.Repeat([]fault{r.freeze}, r.freezes), slices.Repeat([]fault{r.cut}, r.cuts),
		slices.Repeat([]fault{r.silence}, r.silences))
	dice.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
	for i, strike := range faults {
		if !r.at(ctx, i+1, len(faults)+1) {
			break
		}
		r.awaitRecovery(ctx)
		if err := strike(ctx, dice.IntN(consumers)); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// kill waits, for a while, until the group is at work: killing a consumer that is
// waiting out the last rebalance would show little.
func (r *chaos) kill(ctx context.Context, slot int) error {
	r.farm.CatchUp()
	settled := r.history.Count()
	working, cancel := context.WithTimeout(ctx, 2*session)
	defer cancel()
	until(working, func() bool { r.farm.CatchUp(); return r.history.Count() > settled })
	r.strikes.note("a kill")
	if err := r.live[slot].End(os.Kill); err != nil {
		return err
	}
	return r.start(slot)
}

func (r *chaos) freeze(ctx context.Context, slot int) error {
	r.strikes.note("a freeze")
	err := r.live[slot].Signal(syscall.SIGSTOP)
	sleep(ctx, session+time.Second)
	return errors.Join(err, r.live[slot].Signal(syscall.SIGCONT))
}

func (r *chaos) cut(_ context.Context, slot int) error {
	r.strikes.note("a cut")
	r.live[slot].Cut()
	return nil
}

// silence takes the connections for fetches, commits, heartbeats, joins and metadata in turn.
func (r *chaos) silence(_ context.Context, slot int) error {
	kinds := [][]kmsg.Key{{kmsg.Fetch}, {kmsg.OffsetCommit}, {kmsg.Heartbeat, kmsg.ConsumerGroupHeartbeat}, {kmsg.JoinGroup}, {kmsg.Metadata}}
	keys := kinds[r.silenced%len(kinds)]
	r.silenced++
	r.strikes.note("a silent " + keys[0].Name())
	r.live[slot].SilenceNext(keys...)
	return nil
}

// strikeBrokers kills one broker at a time, once every replica is in sync again.
func (r *chaos) strikeBrokers(ctx context.Context) error {
	for i := range r.brokerKills {
		var victim int32
		if !r.at(ctx, 2*i+1, 2*r.brokerKills+1) || !until(ctx, func() (ok bool) { victim, ok = r.victim(ctx, i); return ok }) {
			break
		}
		r.awaitRecovery(ctx)
		r.kafka.Kill(int(victim))
		role := []string{"a leader", "the coordinator"}[i%2]
		r.strikes.note("the kill of " + role)
		log.Printf("killed broker %d, %s", victim, role)
		sleep(ctx, 4*time.Second)
		if err := r.kafka.Start(int(victim)); err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (r *chaos) victim(ctx context.Context, i int) (broker int32, ok bool) {
	metadata, err := r.admin.Metadata(ctx, topic, "__consumer_offsets")
	if err != nil || metadata.Topics.Error() != nil {
		return 0, false
	}
	for _, t := range metadata.Topics {
		for _, p := range t.Partitions {
			if len(p.ISR) < 3 {
				return 0, false
			}
		}
	}
	if i%2 == 0 {
		return metadata.Topics[topic].Partitions[int32(i%partitions)].Leader, true
	}
	coordinator := r.admin.FindGroupCoordinators(ctx, group)[group]
	return coordinator.NodeID, coordinator.Err == nil
}
