package group

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// startPatience is how long a generation's other partitions wait for one whose
// start position cannot be settled.
const startPatience = time.Second

// A starter finds where partitions begin, and commits the positions that are new.
// Without that commit, a restart under Offset "last" would skip what arrived
// meanwhile.
type starter struct {
	*generation
	notes map[string]note
	// layout is from before any offset was read. If a topic is created again later, its
	// positions then have the old id, and are never taken for the new log's.
	layout cluster.Layout
	left   []record.Partition
	chosen map[record.Partition]source.Start // not yet committed; a retry must not move a "last"
	faults map[record.Partition]source.Fault
}

// start fills in the assignment's starts, and goes on in the background with any
// that take longer.
//
// A rebalance does not interrupt it, and a stop only ends its retries: partitions
// left without a commit beside others that have one would look newly added.
func (g *generation) start(ctx context.Context, partitions []record.Partition, notes map[string]note, layout cluster.Layout) error {
	s := &starter{generation: g, notes: maps.Clone(notes), layout: layout, left: partitions, chosen: map[record.Partition]source.Start{}}
	var backoff cluster.Backoff
	for began := time.Now(); ; {
		starts, err := s.attempt()
		if g.assignment.Starts = append(g.assignment.Starts, starts...); g.live.Err() != nil {
			return context.Cause(g.live)
		}
		if len(s.left) == 0 || err == nil && time.Since(began) >= startPatience {
			break
		}
		if err != nil {
			g.m.observe(&g.m.status.Join, time.Now(), err)
		}
		if time.Since(began) >= g.m.cfg.RebalanceTimeout || !cluster.Sleep(ctx, backoff.Next()) {
			return s.faults[s.left[0]].Err
		}
	}
	slices.SortFunc(g.assignment.Starts, func(a, b source.Start) int { return a.Partition.Compare(b.Partition) })
	g.m.setUnstarted(s.faults)
	g.running.Add(1)
	go func() {
		defer g.running.Done()
		for len(s.left) > 0 && cluster.Sleep(g.live, backoff.Next()) {
			if starts, _ := s.attempt(); len(starts) > 0 {
				select {
				case g.late <- starts:
				case <-g.live.Done():
				}
			}
			g.m.setUnstarted(s.faults)
		}
	}()
	return nil
}

// attempt returns the starts that it has settled. The error is one that concerns
// the group, and not some of its partitions.
func (s *starter) attempt() (starts []source.Start, groupErr error) {
	s.follow()
	unknown := slices.DeleteFunc(slices.Clone(s.left), func(p record.Partition) bool { _, ok := s.chosen[p]; return ok })
	committed, failures, groupErr := s.m.fetchOffsets(s.live, unknown)
	if groupErr != nil {
		failures = cluster.Failures{}
		failures.Add(groupErr, unknown...)
	}
	var marked, first, last []record.Partition
	for _, p := range unknown {
		if err := s.layout[p.Topic].Err; err != nil { // its id is not known
			failures[p] = err
			delete(committed, p)
		}
		switch pos, ok := committed[p]; {
		case failures[p] != nil:
		case ok && pos.Metadata != "" && s.m.cfg.ReadMetadata:
			marked = append(marked, p)
		case ok:
		case s.m.cfg.Fetch.FromFirst || p.ID >= s.notes[p.Topic].firstNew:
			first = append(first, p)
		default:
			last = append(last, p)
		}
	}
	s.choose(first, cluster.LogStart, false, failures)
	s.choose(last, cluster.LogEnd, s.m.cfg.Fetch.ReadCommitted, failures)
	starts, commitErr := s.pin(failures)
	ends, _ := s.m.client.ListOffsets(s.live, marked, cluster.LogEnd, false) // one that is missing voids the metadata
	for _, p := range unknown {
		if pos, ok := committed[p]; ok {
			end, known := ends[p]
			if !known {
				end.At = -1
			}
			pos.TopicID = s.m.history.topicOf(pos, s.layout[p.Topic].ID)
			starts = append(starts, source.Start{Position: pos, LogEnd: end.At})
		}
	}
	s.note(failures)
	if groupErr == nil {
		groupErr = commitErr
	}
	return starts, groupErr
}

// follow takes in the topics that have been created, or created again, since the
// layout was made. They are newer than the group.
func (s *starter) follow() {
	s.layout = maps.Clone(s.layout)
	latest, _ := s.m.client.Layout(s.live, 100*time.Millisecond) // the requests that follow report the same fault
	for name, topic := range latest {
		if topic.Replaces(s.layout[name].ID) || topic.Err == nil && s.layout[name].Missing() {
			s.notes[name] = note{}
			maps.DeleteFunc(s.chosen, func(p record.Partition, _ source.Start) bool { return p.Topic == name })
		}
		if topic.Err == nil {
			s.layout[name] = topic
		}
	}
}

func (s *starter) choose(partitions []record.Partition, which int64, stable bool, failures cluster.Failures) {
	offsets, failed := s.m.client.ListOffsets(s.live, partitions, which, stable)
	maps.Copy(failures, failed)
	for _, p := range partitions {
		if offset, ok := offsets[p]; ok {
			s.chosen[p] = source.Start{Position: source.Position{Partition: p, TopicID: s.layout[p.Topic].ID, Offset: offset.At, Epoch: offset.Epoch}}
		}
	}
}

// pin commits the chosen positions, and returns those that were stored.
func (s *starter) pin(failures cluster.Failures) (starts []source.Start, groupErr error) {
	var positions []source.Position
	for _, p := range slices.SortedFunc(maps.Keys(s.chosen), record.Partition.Compare) {
		positions = append(positions, s.chosen[p].Position)
	}
	if len(positions) == 0 {
		return nil, nil
	}
	for i, result := range s.Commit(s.live, positions) {
		start := s.chosen[positions[i].Partition]
		if result.Err == nil {
			starts = append(starts, start)
			delete(s.chosen, start.Partition)
			continue
		}
		if failures[start.Partition] = result.Err; !result.Refused {
			start.Unsure, groupErr = true, result.Err
		}
		s.chosen[start.Partition] = start
	}
	return starts, groupErr
}

// note keeps the partitions that have failed, and logs why.
func (s *starter) note(failures cluster.Failures) {
	s.left = slices.DeleteFunc(slices.Clone(s.left), func(p record.Partition) bool { return failures[p] == nil })
	faults := map[record.Partition]source.Fault{} // a new one: Status shares it
	for _, p := range s.left {
		fault := s.faults[p]
		fault.Observe(time.Now(), failures[p])
		faults[p] = fault
	}
	if s.faults = faults; len(s.left) > 0 && s.live.Err() == nil {
		p := s.left[0]
		s.m.log.Retrying("cannot settle a start position", failures[p], "topic", p.Topic, "partition", p.ID, "partitions", len(s.left))
	}
}
