package group

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kqbatch/kqbatch/internal/cluster"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/source"
)

// startPatience is how long a session's other partitions wait for one whose
// start position cannot be resolved.
const startPatience = time.Second

// A starter finds where partitions begin, and commits the positions that are new.
// Without that commit, a restart under Offset "last" would skip what arrived
// meanwhile.
type starter struct {
	*session
	// metadata is from before any offset was read. If a topic is created again later, its
	// positions then have the old id, and are never taken for the new log's.
	metadata cluster.Metadata
	chosen   map[record.Partition]source.Start // not yet committed; a retry must not move a "last"
	passed   map[record.Partition]int64        // how many messages each of those passes over
	faults   map[record.Partition]source.Fault
}

// start fills in the session's first starts, and leaves any that take longer to reconcile.
//
// A rebalance does not interrupt it, and a stop only ends its retries: partitions
// left without a commit beside others that have one would look newly added.
func (s *session) start(ctx context.Context, metadata cluster.Metadata) error {
	st := &starter{session: s, metadata: metadata, chosen: map[record.Partition]source.Start{}, passed: map[record.Partition]int64{}}
	var backoff cluster.Backoff
	for began := time.Now(); ; {
		starts, err := st.attempt()
		s.first.Starts = append(s.first.Starts, starts...)
		if s.live.Err() != nil {
			return context.Cause(s.live)
		}
		if len(st.faults) == 0 || err == nil && time.Since(began) >= startPatience {
			break
		}
		if err != nil {
			s.m.observe(&s.m.status.Join, time.Now(), err)
		}
		if time.Since(began) >= s.m.cfg.RebalanceTimeout || !cluster.Sleep(ctx, backoff.Next()) {
			return cmp.Or(err, ctx.Err(), errUnanswered)
		}
	}
	slices.SortFunc(s.first.Starts, func(a, b source.Start) int { return a.Partition.Compare(b.Partition) })
	g, _ := s.currentGrant()
	s.first.Generation = g.generation
	s.m.setUnstarted(st.faults)
	s.running.Go(func() { s.reconcile(st) })
	return nil
}

// forget drops what it has of partitions that are no longer to be started.
func (s *starter) forget(partitions []record.Partition) {
	s.faults = maps.Clone(s.faults)
	for _, p := range partitions {
		delete(s.chosen, p)
		delete(s.faults, p)
	}
}

// attempt returns the starts that it has resolved. The error is one that concerns
// the group, and not some of its partitions.
func (s *starter) attempt() (starts []source.Start, groupErr error) {
	left := s.at(starting)
	if len(left) == 0 {
		return nil, nil
	}
	s.refreshTopics()
	_ = s.m.survey(s.live, s.metadata, 0) // of a topic that could not be read at the join; its partitions fail below
	unknown := slices.DeleteFunc(slices.Clone(left), func(p record.Partition) bool { _, ok := s.chosen[p]; return ok })
	committed, failures, groupErr := s.m.fetchOffsets(s.live, unknown)
	if groupErr != nil {
		failures = cluster.Failures{}
		failures.Add(groupErr, unknown...)
	}
	owned := s.ownedPartitions()
	var marked, uncommitted []record.Partition
	for _, p := range unknown {
		if topic := s.metadata[p.Topic]; topic.Err != nil || !owned[p].covers(topic.ID) { // its id is not known, or is not ours
			failures[p] = cmp.Or[error](topic.Err, kafka.UnknownTopicID)
			delete(committed, p)
		}
		switch pos, ok := committed[p]; {
		case failures[p] != nil:
		case ok && pos.Metadata != "" && s.m.cfg.ReadMetadata:
			marked = append(marked, p)
		case ok:
		default:
			uncommitted = append(uncommitted, p)
		}
	}
	s.choose(uncommitted, failures)
	starts, commitErr := s.commitChosen(failures)
	ends, _ := s.m.client.ListOffsets(s.live, marked, cluster.LogEnd, false) // without one, SkipFinished skips nothing, and cuts are checked as they are read
	for _, p := range unknown {
		if pos, ok := committed[p]; ok {
			end, known := ends[p]
			if !known {
				end.At = -1
			}
			pos.TopicID = s.m.history.topicOf(pos, s.metadata[p.Topic].ID, s.m.client.ClusterID())
			starts = append(starts, source.Start{Position: pos, LogEnd: end.At})
		}
	}
	s.started(starts)
	s.recordFaults(left, failures)
	if groupErr == nil {
		groupErr = commitErr
	}
	return starts, groupErr
}

// refreshTopics takes in the topics that have been created, or created again, since the metadata was made.
func (s *starter) refreshTopics() {
	s.metadata = maps.Clone(s.metadata)
	latest, _ := s.m.lookAtTopics(s.live, 100*time.Millisecond) // the requests that follow report the same fault
	for name, topic := range latest {
		if topic.Replaces(s.metadata[name].ID) {
			maps.DeleteFunc(s.chosen, func(p record.Partition, _ source.Start) bool { return p.Topic == name })
		}
		if topic.Err == nil {
			s.metadata[name] = topic
		}
	}
}

// choose finds positions for partitions that have no commit.
func (s *starter) choose(partitions []record.Partition, failures cluster.Failures) {
	m := s.m
	if halt := m.cfg.Fetch.Halt; halt != nil {
		partitions = s.haltWithoutCommit(partitions, failures, halt)
	}
	for _, p := range partitions {
		if m.history.sawNoCommit(p) {
			m.log.Seldom("a commit of the group has been erased; reading from the beginning", "topic", p.Topic, "partition", p.ID)
		}
	}
	beginnings, failed := m.client.ListOffsets(s.live, partitions, cluster.LogStart, false)
	maps.Copy(failures, failed)
	fresh := slices.DeleteFunc(slices.Clone(partitions), func(p record.Partition) bool { return !m.history.isFresh(p) })
	origins, failed := m.origins(s.live, fresh)
	maps.Copy(failures, failed)

	for _, p := range partitions {
		if m.history.awaitsSurvey(p.Topic) {
			failures[p] = errUnanswered
		}
		if failures[p] != nil {
			continue
		}
		offset := beginnings[p]
		if origin := origins[p]; m.history.isFresh(p) && origin.At > offset.At {
			offset = origin
		}
		s.passed[p] = offset.At - beginnings[p].At
		s.chosen[p] = source.Start{Position: source.Position{Partition: p, TopicID: s.metadata[p.Topic].ID, Offset: offset.At, Epoch: offset.Epoch}}
	}
}

// haltWithoutCommit is Offset "none". It returns the partitions whose start needs no guess.
func (s *starter) haltWithoutCommit(partitions []record.Partition, failures cluster.Failures, halt func(error)) []record.Partition {
	return slices.DeleteFunc(partitions, func(p record.Partition) bool {
		if !s.m.history.sawNoCommit(p) && !s.m.history.isFresh(p) {
			return false
		}
		failures[p] = errNoCommit
		halt(fmt.Errorf("topic %q, partition %d: %w", p.Topic, p.ID, errNoCommit))
		return true
	})
}

// commitChosen commits the chosen positions, and returns those that were stored.
func (s *starter) commitChosen(failures cluster.Failures) (starts []source.Start, groupErr error) {
	var positions []source.Position
	for _, p := range slices.SortedFunc(maps.Keys(s.chosen), record.Partition.Compare) {
		positions = append(positions, s.chosen[p].Position)
	}
	if len(positions) == 0 {
		return nil, nil
	}
	passed := map[string]int64{}
	for i, result := range s.Commit(s.live, positions) {
		start := s.chosen[positions[i].Partition]
		if result.Err == nil {
			start.JustCommitted = true
			starts = append(starts, start)
			passed[start.Partition.Topic] += s.passed[start.Partition]
			delete(s.chosen, start.Partition)
			continue
		}
		failures[start.Partition] = result.Err
		if !result.Refused {
			start.CommitUnknown = true
			groupErr = result.Err
		}
		s.chosen[start.Partition] = start
	}
	for _, topic := range slices.Sorted(maps.Keys(passed)) {
		if passed[topic] > 0 {
			s.m.log.Warn(`the topic is new to the group, so Offset passes over its older messages; "first" would have read them`, "topic", topic, "messages", passed[topic])
		}
	}
	return starts, groupErr
}

// recordFaults keeps the partitions that have failed, and logs why.
func (s *starter) recordFaults(left []record.Partition, failures cluster.Failures) {
	left = slices.DeleteFunc(left, func(p record.Partition) bool { return failures[p] == nil || s.m.client.Dropped(s.live, p.Topic) })
	faults := map[record.Partition]source.Fault{} // a new one: Status shares it
	for _, p := range left {
		fault := s.faults[p]
		fault.Observe(time.Now(), failures[p])
		faults[p] = fault
	}
	s.faults = faults
	if len(left) > 0 && s.live.Err() == nil && !coordinatorStarting(faults[left[0]]) {
		p := left[0]
		s.m.log.Retrying("cannot settle a start position", failures[p], "topic", p.Topic, "partition", p.ID, "partitions", len(left))
	}
}
