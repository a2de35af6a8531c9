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

// route follows the partitions' leaders and starts a goroutine for each.
func (f *Fetcher) route(ctx context.Context) {
	started := map[int32]bool{}
	for maxAge := refreshPeriod; ; {
		layout, err := f.client.Layout(ctx, maxAge)
		if ctx.Err() != nil {
			return
		}
		leaders, err := f.follow(layout, err)
		for leader := range leaders {
			if !started[leader] {
				started[leader] = true
				f.spawn(func() { f.fetchFrom(ctx, leader) })
			}
		}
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

// follow applies a layout, or the failure to get one. It returns the leaders
// and, if some partition may lack one, why.
func (f *Fetcher) follow(layout cluster.Layout, layoutErr error) (leaders map[int32]bool, failure error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	leaders, failure = map[int32]bool{}, layoutErr
	for _, p := range f.partitions {
		err := layoutErr
		if err == nil {
			if p.leader, err = layout.Leader(p.id); err != nil {
				failure = fmt.Errorf("topic %q, partition %d: %w", p.id.Topic, p.id.ID, err)
			}
		}
		if p.leader == cluster.NoLeader {
			p.fetchFault.Observe(err)
		} else {
			leaders[p.leader] = true
		}
	}
	f.leaders = len(leaders)
	f.canFetch.Broadcast()
	return leaders, failure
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
