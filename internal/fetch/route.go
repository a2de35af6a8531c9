package fetch

import (
	"context"
	"fmt"
	"time"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
)

const (
	// refreshPeriod is how often leaders and log ends are checked unprompted.
	refreshPeriod = 2 * time.Second
	// rerouteGap is the least time between two checks of the leaders.
	rerouteGap = 100 * time.Millisecond
)

// route follows the partitions' leaders.
func (f *Fetcher) route(ctx context.Context) {
	for maxAge := refreshPeriod; ; {
		layout, err := f.client.Layout(ctx, maxAge)
		if ctx.Err() != nil {
			return
		}
		err = f.follow(layout, err)
		wait := refreshPeriod
		if maxAge = refreshPeriod / 2; err != nil {
			f.log.Retrying("cannot find a partition's leader", err)
			wait, maxAge = 4*rerouteGap, rerouteGap
		}
		cluster.Sleep(ctx, rerouteGap)
		select {
		case <-ctx.Done():
			return
		case <-f.reroute:
			maxAge = rerouteGap
		case <-time.After(wait):
		}
	}
}

// follow applies a layout, or the failure to get one. If some partition may lack
// a leader, it says why.
func (f *Fetcher) follow(layout cluster.Layout, err error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err == nil {
		f.layout = layout
		return f.assignLeaders()
	}
	for _, p := range f.partitions {
		if p.leader == cluster.NoLeader {
			p.fetchFault.Observe(time.Now(), err)
		}
	}
	return err
}

// assignLeaders starts a goroutine for each leader that has none. The caller holds f.mu.
func (f *Fetcher) assignLeaders() (failure error) {
	leaders := map[int32]bool{}
	for _, p := range f.partitions {
		leader, err := f.layout.Leader(p.id)
		if p.leader = leader; err != nil {
			p.fetchFault.Observe(time.Now(), err)
			failure = fmt.Errorf("topic %q, partition %d: %w", p.id.Topic, p.id.ID, err)
			continue
		}
		if leaders[leader] = true; !f.started[leader] {
			f.started[leader] = true
			f.spawn(func() { f.fetchFrom(f.ctx, leader) })
		}
	}
	f.leaders = len(leaders)
	f.canFetch.Broadcast()
	return failure
}

// askForLeaders has route look again soon.
func (f *Fetcher) askForLeaders() {
	select {
	case f.reroute <- struct{}{}:
	default:
	}
}

// watchEnds keeps the log ends current while a full buffer stops the fetches
// that would report them. That is when the lag matters most.
func (f *Fetcher) watchEnds(ctx context.Context) {
	for cluster.Sleep(ctx, refreshPeriod/2) {
		var stale []record.Partition
		f.mu.Lock()
		for _, p := range f.partitions {
			if time.Since(p.endAt) >= refreshPeriod {
				stale = append(stale, p.id)
			}
		}
		f.mu.Unlock()

		asked := time.Now()
		ends, _ := f.client.ListOffsets(ctx, stale, cluster.LogEnd, false) // route and the fetches report the same faults
		f.mu.Lock()
		for _, p := range f.partitions {
			if end, ok := ends[p.id]; ok && p.endAt.Before(asked) {
				p.end, p.endAt = end, asked
			}
		}
		f.mu.Unlock()
	}
}
