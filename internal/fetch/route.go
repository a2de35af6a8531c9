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
		_, err := f.client.Metadata(ctx, maxAge)
		if ctx.Err() != nil {
			return
		}
		err = f.applyMetadata(err)
		wait := refreshPeriod
		maxAge = refreshPeriod / 2
		if err != nil {
			f.log.Retrying("cannot find a partition's leader", err)
			wait = 4 * rerouteGap
			maxAge = rerouteGap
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

// applyMetadata applies the latest metadata, or the failure to get one. If some partition may lack
// a leader, it says why.
func (f *Fetcher) applyMetadata(err error) error {
	f.mu.Lock()
	defer f.unlockAndLog()
	if len(f.partitions) == 0 {
		return nil
	}
	if err == nil {
		f.metadata = f.client.Known()
		return f.assignLeaders()
	}
	for _, p := range f.partitions {
		if p.broker == cluster.NoLeader {
			p.fetchFault.Observe(time.Now(), err)
		}
	}
	return err
}

// assignLeaders applies f.metadata. The caller holds f.mu.
func (f *Fetcher) assignLeaders() (failure error) {
	brokers := map[int32]bool{}
	for _, p := range f.partitions {
		f.checkTopic(p)
		leader, err := f.metadata.Leader(p.id)
		if leader != p.leader {
			p.leader = leader
			f.setBroker(p, leader.Broker)
		}
		if _, wanted := f.metadata[p.id.Topic]; !wanted { // a pattern's topic has gone, and the partition soon will
			p.fetchFault.Observe(time.Now(), nil)
		} else if err != nil {
			p.fetchFault.Observe(time.Now(), err)
			failure = fmt.Errorf("topic %q, partition %d: %w", p.id.Topic, p.id.ID, err)
		} else {
			brokers[p.broker] = true
		}
	}
	f.leaders = len(brokers)
	return failure
}

// setBroker has p fetched from a broker, and starts that broker's goroutine if it has
// none. The caller holds f.mu.
func (f *Fetcher) setBroker(p *partition, broker int32) {
	if p.broker != broker {
		p.inFlight = nil // the former broker may be silent, and its answer will not count
	}
	p.broker = broker
	if broker != cluster.NoLeader && !f.started[broker] && f.ctx.Err() == nil {
		f.started[broker] = true
		f.spawn(func() { f.fetchFrom(f.ctx, broker) })
	}
	f.canFetch.Broadcast()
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
				p.setEnd(end.At, asked)
				p.endAt = asked
			}
		}
		f.mu.Unlock()
	}
}
