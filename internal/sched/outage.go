package sched

// An Outage keeps a sink that is down from using up the retries of a whole backlog.
//
// A batch whose call fails as a whole becomes a spender: its calls count against MaxRetry. Once
// there are as many spenders as calls may run, the sink is taken to be down. The other batches then
// only probe it, one at a time, and those calls do not count. Any success ends all of that.
type Outage struct {
	spenders  int
	successes uint64
}

// A Spender is a batch's part of the Outage. The zero value does not spend.
type Spender struct{ era uint64 }

// Down reports whether the sink is taken to be down, for a worker that may have width calls.
func (o *Outage) Down(width int) bool { return o.spenders >= width }

// Spends reports whether the batch is a spender.
func (o *Outage) Spends(b Spender) bool { return b.era == o.successes+1 }

// Spend makes a spender of a batch that has failed as a whole, unless the sink is down. It reports
// whether the batch is one.
func (o *Outage) Spend(b *Spender, width int) bool {
	if !o.Spends(*b) && !o.Down(width) {
		b.era = o.successes + 1
		o.spenders++
	}
	return o.Spends(*b)
}

// Withdraw says that a batch can show nothing more of the sink.
func (o *Outage) Withdraw(b *Spender) {
	if o.Spends(*b) {
		o.spenders--
	}
	*b = Spender{}
}

// SinkIsUp says that a call has written something.
func (o *Outage) SinkIsUp() {
	o.successes++
	o.spenders = 0
}
