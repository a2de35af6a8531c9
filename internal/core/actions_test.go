package core

import (
	"slices"
	"time"

	"github.com/kqbatch/kqbatch/internal/flow"
	"github.com/kqbatch/kqbatch/internal/record"
	"github.com/kqbatch/kqbatch/internal/retry"
)

// An action is one thing that can happen to a worker. Its weight is how often it does.
type action struct {
	weight uint32
	do     func(*world, dice)
}

// dice are an action's choices: which partition or step, and bits for the rest.
type dice struct {
	which int
	bits  uint32
}

var (
	traffic = []action{
		{68, (*world).fetchSome},
		{112, (*world).answerSome},
		{28, func(w *world, _ dice) { w.acknowledge(0) }},
		{8, func(w *world, d dice) { w.acknowledge(d.bits) }},
	}
	everyAction = slices.Concat(traffic, []action{
		{14, (*world).wait},
		{4, func(w *world, d dice) { w.suspend(d.bits & (d.bits >> 4)) }},
		{4, func(w *world, d dice) { w.core.SetPaused(d.bits%3 == 0) }},
		{2, (*world).seek},
		{2, func(w *world, d dice) { w.reset(w.pick(d), 0) }},
		{2, (*world).truncate},
		{4, (*world).revoke},
		{4, (*world).stop},
		{2, (*world).lose},
		{1, (*world).fatal},
		{4, (*world).neighbourCalls},
		{5, (*world).neighbourReturns},
	})
)

// play makes one of the actions happen.
func (w *world) play(choice uint32, actions []action) {
	choice *= 0x9e3779b1 // rapid favours small numbers
	var total uint32
	for _, a := range actions {
		total += a.weight
	}
	lot := (choice >> 20) % total
	for _, a := range actions {
		if lot < a.weight {
			a.do(w, dice{int(choice >> 12 & 0xff), choice * 0x85ebca6b >> 2})
			break
		}
		lot -= a.weight
	}
	w.advance()
}

func (w *world) pick(d dice) int { return d.which % len(w.Logs) }

func (w *world) fetchSome(d dice) {
	w.open(w.pick(d))
	w.fetch(w.pick(d), 1+int(d.bits%9))
}

func (w *world) answerSome(d dice) {
	if len(w.steps) == 0 {
		w.acknowledge(0)
		return
	}
	passing, permanent := retry.Fault{Err: errSink}, retry.Fault{Err: errSink, Permanent: true}
	leftOut := retry.Fault{Err: errSink, NotAttempted: true}
	results := []Result{succeeded, succeeded, succeeded, succeeded, failed(passing), failed(permanent), panicked, {Outcome: NotCalled}, throttling}
	i := d.which % len(w.steps)
	if res := int(d.bits % 11); res < len(results) && (w.steps[i].kind == calling || res < 5) {
		w.answer(i, results[res], nil)
		return
	}
	w.answer(i, succeeded, func(k int, _ delivery) retry.Fault {
		return []retry.Fault{{}, {}, {}, {}, passing, passing, permanent, leftOut}[d.bits>>(4+3*k)&7]
	})
}

func (w *world) wait(d dice) {
	w.now = w.now.Add(time.Duration([]int{10, 300, 1100, 4000}[d.bits%4]) * time.Millisecond)
}

func (w *world) seek(d dice) {
	i := w.pick(d)
	if s := w.core.Seek(w.now, w.stored[i].Partition, int64(int(d.bits)%(len(w.Logs[i])+1)), Direction(d.which/4%3)); s != nil {
		w.seeks = append(w.seeks, s)
	}
}

// truncate cuts a log back to somewhere in what has been fetched. It then grows again as it was.
func (w *world) truncate(d dice) { w.reset(w.pick(d), int64(d.bits)%(w.tenures[w.pick(d)].next+1)) }

func (w *world) revoke(d dice) {
	w.draining = true
	w.core.Revoke(w.now, []record.Partition{w.stored[w.pick(d)].Partition, w.stored[d.bits%2%uint32(len(w.Logs))].Partition})
}

// stop has no deadline, or one that cancels the running calls at once.
func (w *world) stop(d dice) {
	w.draining = true
	if d.bits%2 == 0 {
		w.core.Stop(w.now, time.Time{}, time.Time{})
	} else {
		w.core.Stop(w.now, w.now, w.now.Add(time.Minute))
	}
}

func (w *world) lose(dice) {
	for _, t := range w.tenures {
		t.live = false
	}
	w.core.Lose()
}

func (w *world) fatal(d dice) {
	i := slices.IndexFunc(w.steps, func(s *pending) bool { return s.kind == calling && !s.cancelled })
	if i < 0 {
		return
	}
	w.halted = true
	w.limiter.Halt()
	w.stop(d)
	w.answer(i, Result{Outcome: Fatal, Answer: retry.Answer{Fault: retry.Fault{Err: errSink}}}, nil)
}

// neighbourCalls has a second worker of the consumer start a call, or try to.
func (w *world) neighbourCalls(dice) {
	permit, ok := w.neighbour.Acquire(w.now, flow.Request{})
	if !ok {
		w.neighbour.Apply(w.now, []flow.Report{{Event: flow.Withdrawn}})
		return
	}
	if t := w.core.search.trial; t.partition != nil {
		broken("bounds", "another worker's call starts beside a trial")
	}
	w.neighbours = append(w.neighbours, permit)
}

func (w *world) neighbourReturns(d dice) {
	if len(w.neighbours) == 0 {
		return
	}
	outcome := flow.Outcome{Answer: flow.Taken, Messages: 1}
	if d.bits%3 == 1 {
		outcome = flow.Outcome{Answer: flow.Throttled, Hold: throttling.Hold}
		w.heldUntil = w.now.Add(outcome.Hold)
	}
	w.neighbour.Apply(w.now, []flow.Report{{Event: flow.Returned, Permit: w.neighbours[0], Outcome: outcome}})
	w.neighbours = w.neighbours[1:]
}
