package flow

import "time"

// The types of this file are plain data, and are all that a core knows of the limiter, with State.

// A Request describes a call that a worker would start.
type Request struct {
	// Degraded says that its partition has calls that fail or hang, so its own failure says little.
	Degraded bool
	// Hanging says that some do hang. Only the other partitions get the places of such calls.
	Hanging bool
	// Alone asks that no other call runs, from now until the worker reports Shared.
	// With BesideHung, those that hang already do not count.
	Alone, BesideHung bool
}

// A Permit is held by a call that has been admitted. The zero value is none.
type Permit struct {
	Request
	valid, hung bool
	era, round  uint64
	beside      int // the calls that were running when it started, itself among them
}

// MarkHung notes that the call is overdue or cancelled. It reports whether that is news for the limiter.
func (p *Permit) MarkHung() bool {
	news := p.valid && !p.hung
	p.hung = p.valid
	return news
}

// An Answer is what a call says about the sink.
type Answer int

// The answers.
const (
	Nothing     Answer = iota // it was not made, or was cancelled
	Taken                     // every message was written
	PartlyTaken               // the sink is at work, but refused some messages
	Failed                    // as a whole, in a way that may pass
	Throttled                 // the sink asked for a pause
)

// An Outcome is how a call ended.
type Outcome struct {
	Answer   Answer
	Messages int
	Took     time.Duration
	Hold     time.Duration
}

// A Report is something that a worker tells the limiter.
type Report struct {
	Event   Event
	Permit  Permit // these two go with Returned
	Outcome Outcome
}

// An Event is a kind of Report.
type Event int

// The events.
const (
	Returned    Event = iota + 1 // a permit comes back
	Hung                         // a call may not end soon: see MarkHung
	Shared                       // what a Request with Alone began is over
	Withdrawn                    // the worker no longer waits for a permit
	FoundPoison                  // a message that ended the process has been found
)
