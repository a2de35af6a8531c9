// Package quarantine is the policy of CrashLimit, which finds a message that ends the process.
//
// A process cannot say that it has died. So each commit has a crash marker, as that should read if
// the process died now:
//
//  1. A partition is committed with one crash more than it had, before anything is delivered. The
//     last commit of a drain takes that crash back.
//  2. From CrashLimit crashes on, the partition is isolated. Each of its calls runs alone in the
//     process, between a commit that blames it and one that clears it.
//  3. A blamed call of many messages sets the marker's Until. The messages below that are then
//     called singly, or in smaller pieces first if they are many.
//  4. A blamed call of one message is a strike. At two, the message is poison: it is given up on
//     without another call.
//
// The caller makes the commits and the calls. docs/crashes.md has the marker's format.
package quarantine

import (
	"math"
	"slices"

	"github.com/kqbatch/kqbatch/internal/resume"
)

const (
	poisonStrikes = 2
	// maxSingles is the most suspects that are called one by one. Of n that are more, each call
	// has √n, which costs one more crash. Halving them would cost one for each halving.
	maxSingles = 256
)

// Config is validated.
type Config struct {
	CrashLimit int
	Window     int // the worker's, in batches
}

// Progress is how far a partition and its consumer have come.
type Progress struct {
	Watermark int64 // of the partition
	Batches   int64 // that the worker has settled
	Poisons   int   // that the consumer has found
}

// A Partition is one partition's part of the search. A nil one is never suspected.
type Partition struct {
	cfg     Config
	found   resume.CrashMarker // at its start; zero once that is forgiven
	blame   resume.CrashMarker // for the call that runs alone; zero if there is none
	start   Progress
	logEnd  int64 // at its start, or -1
	drained bool
}

// Open takes the marker that was stored with a partition's commit.
func Open(cfg Config, stored resume.CrashMarker, start Progress, logEnd int64) *Partition {
	p := &Partition{cfg: cfg, start: start, logEnd: logEnd}
	if !p.atLogEnd(start) {
		p.found = stored
	}
	return p
}

// Moved returns the same partition at another position, with the crashes that it began with.
func (p *Partition) Moved(start Progress) *Partition { return Open(p.cfg, p.found, start, p.logEnd) }

func (p *Partition) atLogEnd(now Progress) bool { return p.logEnd >= 0 && now.Watermark >= p.logEnd }

// Suspected reports whether the partition has crashes that are not forgiven.
func (p *Partition) Suspected() bool { return p != nil && p.found != resume.CrashMarker{} }

// Isolated reports whether the partition's calls must run alone.
func (p *Partition) Isolated() bool { return p != nil && p.found.Crashes >= int64(p.cfg.CrashLimit) }

// Marker returns what the next commit must store.
func (p *Partition) Marker() resume.CrashMarker {
	marker := p.found
	if p.blame != (resume.CrashMarker{}) {
		marker = p.blame
	}
	if !p.drained {
		marker.Crashes++
	}
	return marker
}

// Pieces returns the sizes of the calls into which a batch with these offsets is divided.
func (p *Partition) Pieces(offsets []int64) []int {
	suspects, _ := slices.BinarySearch(offsets, p.found.Until)
	size := 1
	if suspects > maxSingles {
		size = int(math.Sqrt(float64(suspects)))
	}
	var sizes []int
	for left := suspects; left > 0; left -= size {
		sizes = append(sizes, min(size, left))
	}
	if rest := len(offsets) - suspects; rest > 0 {
		sizes = append(sizes, rest)
	}
	return sizes
}

// Blame has the marker name the call of the messages from first to last. Only a call of one message
// that has never come back from another is a strike: retries fill the time in which a process that
// has stalled is killed from outside.
func (p *Partition) Blame(first, last int64, fresh bool) {
	p.blame = p.found
	if first < last {
		p.blame.Until = last + 1
		return
	}
	p.blame.Until = max(p.found.Until, last+1)
	if !fresh {
		return
	}
	p.blame.Suspect = last
	p.blame.Strikes = 1
	if p.found.Suspect == last {
		p.blame.Strikes += p.found.Strikes
	}
}

// Clear takes back the blame.
func (p *Partition) Clear() { p.blame = resume.CrashMarker{} }

// Poison reports whether the message at an offset ends the process, and how often it has.
func (p *Partition) Poison(offset int64) (strikes int, poison bool) {
	return int(p.found.Strikes), p.Isolated() && p.found.Suspect == offset && p.found.Strikes >= poisonStrikes
}

// Drained has the marker count no crash. It reports whether that changes the marker.
func (p *Partition) Drained() bool {
	if p == nil || p.drained {
		return false
	}
	p.drained = true
	return true
}

// Forgive forgets the crashes if the partition has passed what could have caused them, and reports
// whether it has. That is the end of the log, or twice the batches that a window holds. A poison
// message that was found elsewhere explains them too.
func (p *Partition) Forgive(now Progress) bool {
	survived := now.Watermark > p.start.Watermark && now.Batches-p.start.Batches >= 2*int64(p.cfg.Window)
	explained := survived || now.Poisons > p.start.Poisons
	if explained && now.Watermark >= p.found.Until || p.atLogEnd(now) {
		p.found = resume.CrashMarker{}
		return true
	}
	return false
}
