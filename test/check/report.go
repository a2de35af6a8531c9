package check

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"
)

// A Guarantee is something that a run can violate.
type Guarantee string

// The guarantees, and what Ordering and the start positions promise.
const (
	NoLoss       Guarantee = "no loss"
	NoRegression Guarantee = "no regression"
	Progress     Guarantee = "progress"
	HandOver     Guarantee = "clean hand-over"
	Bounds       Guarantee = "bounds"
	Isolation    Guarantee = "isolation"
	Pinned       Guarantee = "start position"
	NoSkip       Guarantee = "no skip"
	Batches      Guarantee = "batches"
	Bytes        Guarantee = "bytes"
	LaneOrder    Guarantee = "lane order"
	LaneOverlap  Guarantee = "lane overlap"

	// These are what Repeatable promises.
	OneRange Guarantee = "one range for each id"
	OneID    Guarantee = "one id for each offset"
	Once     Guarantee = "exactly once"
)

// Lanes says which messages must keep their order.
type Lanes int

// The kinds of lane.
const (
	NoLanes Lanes = iota
	PartitionLanes
	KeyLanes
)

// Rules say what holds in a run, beyond what always does.
type Rules struct {
	Lanes Lanes
	// Window, if set, is the most messages that a member may have begun and not
	// committed. It also bounds the repeats for each generation that ended so.
	Window int
	// Complete says that faults have stopped and the consumers have caught up.
	Complete bool
	// Graceful says that every generation ended with a full drain.
	Graceful bool
	// Fenced says that no consumer was frozen, so each lane ends on its newest message.
	Fenced bool
	// Frozen says that a consumer was, so its first call of a batch may follow another's.
	Frozen bool
	// Rewound says that a log was cut or replaced, or a position was past its end,
	// so offsets may fall.
	Rewound bool
	// Older has the number of messages that each partition had before the group began under "last".
	Older map[Partition]int64
	// Shared says that other clients are in the group, whose commits are not recorded.
	Shared bool
}

// A Stall is a time in which a partition had a message to settle, and settled none.
type Stall struct {
	Partition
	From, To time.Time
}

// A Report is the result of a check.
type Report struct {
	Produced, Lost, Repeated int
	Commits, LateCommits     int   // LateCommits set a stored offset back
	Unclean                  int   // generations that ended with begun messages uncommitted
	Isolated                 int   // messages that had to get past a stuck partition
	Compared                 int   // times that a message's bytes were checked
	Convicted                []Ref // by CrashLimit
	Ignored                  int   // calls whose id the sink had
	WidestWindow             int
	Stalls                   []Stall // of a second or more

	Violations map[Guarantee]int
	first      map[Guarantee]string
}

func (r *Report) violate(g Guarantee, format string, args ...any) {
	r.Violations[g]++
	if r.Violations[g] == 1 {
		r.first[g] = fmt.Sprintf(format, args...)
	}
}

// Err describes the first violation of each guarantee, or is nil.
func (r *Report) Err() error {
	var errs []error
	for _, g := range slices.Sorted(maps.Keys(r.first)) {
		errs = append(errs, fmt.Errorf("violated %q %d times, first: %s", g, r.Violations[g], r.first[g]))
	}
	return errors.Join(errs...)
}
