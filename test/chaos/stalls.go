//go:build unix

package main

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/kqbatch/kqbatch/test/check"
)

// maxStall fails a run.
const maxStall = session + 10*time.Second

// strikes is when each fault struck. It is safe for concurrent use.
type strikes struct {
	mu   sync.Mutex
	list []strike
}

type strike struct {
	at   time.Time
	what string
}

func (s *strikes) note(what string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.list = append(s.list, strike{time.Now(), what})
}

// awaitRecovery holds the next fault back while a partition has been stalled for longer than a
// kill explains. Faults still overlap, but cannot draw one stall out for ever by following each other.
func (r *chaos) awaitRecovery(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, maxStall)
	defer cancel()
	until(ctx, func() bool {
		r.farm.CatchUp()
		for id := range int32(partitions) {
			held := id == 0 && time.Now().Before(r.sink.StuckUntil)
			if !held && time.Since(r.history.SettledAt(check.Partition{Topic: topic, ID: id})) > session {
				return r.history.Count() >= r.messages // then there is nothing to settle
			}
		}
		return true
	})
}

func length(s check.Stall) time.Duration { return s.To.Sub(s.From) }

// stalls returns the longest stall of the partition that the sink refuses on purpose, and the
// longest of the rest. What is left of the first, once the sink relents, counts among the rest.
func (r *chaos) stalls(report check.Report) (held, longest check.Stall) {
	for _, s := range report.Stalls {
		if s.ID == 0 && s.From.Before(r.sink.StuckUntil) {
			if length(s) > length(held) {
				held = s
			}
			s.From = r.sink.StuckUntil
		}
		if length(s) > length(longest) {
			longest = s
		}
	}
	return held, longest
}

func (r *chaos) describe(s check.Stall) string {
	if length(s) == 0 {
		return "under 1s"
	}
	return fmt.Sprintf("%.1f s, of partition %d, from %.1f s into the run", length(s).Seconds(), s.ID, s.From.Sub(r.began).Seconds())
}

// causes lists the faults that struck during a stall, or within a session before it.
func (r *chaos) causes(s check.Stall) string {
	var causes []string
	for _, fault := range r.strikes.list {
		if fault.at.After(s.From.Add(-session)) && fault.at.Before(s.To) {
			causes = append(causes, fmt.Sprintf("%s at %+.1f s", fault.what, fault.at.Sub(s.From).Seconds()))
		}
	}
	if len(causes) == 0 {
		return "no fault"
	}
	return strings.Join(causes, ", ")
}
