package sched

import (
	"cmp"
	"slices"
	"time"
)

// queues has each partition that offers messages, by what it offers. A partition that changes is
// taken out of them, and filed again before the next decision.
type queues struct {
	ready   queue // a full batch, or a partial one that is due
	filling queue // a partial batch of a healthy partition, which waits only for the broker
	cramped queue // any other partial batch
	jammed  queue // in addition: see Status.Jammed
	timers  queue // in addition: the partial batches that are not due, by when they will be

	pools     map[string]*pool
	fullPools []*pool
	unfiled   []*Partition
}

func newQueues() queues {
	claims := queue{compare: byClaim}
	return queues{ready: claims, filling: claims, cramped: claims, jammed: claims, timers: queue{compare: byFlush}, pools: map[string]*pool{}}
}

// A queue is partitions in order. What they are ordered by must not change while they are in it.
type queue struct {
	compare    func(a, b *Partition) int
	partitions []*Partition
}

func byFlush(a, b *Partition) int {
	return cmp.Or(a.status.FlushAt.Compare(b.status.FlushAt), cmp.Compare(a.arrival, b.arrival))
}

func (q *queue) add(p *Partition) {
	i, _ := slices.BinarySearchFunc(q.partitions, p, q.compare)
	q.partitions = slices.Insert(q.partitions, i, p)
	p.queues = append(p.queues, q)
}

// remove closes the gap from the nearer end. That is mostly the front.
func (q *queue) remove(p *Partition) {
	i, _ := slices.BinarySearchFunc(q.partitions, p, q.compare)
	if 2*i+1 >= len(q.partitions) {
		q.partitions = slices.Delete(q.partitions, i, i+1)
		return
	}
	copy(q.partitions[1:], q.partitions[:i])
	q.partitions[0] = nil
	q.partitions = q.partitions[1:]
}

func (q *queue) first(chosen func(*Partition) bool) *Partition {
	if i := slices.IndexFunc(q.partitions, chosen); i >= 0 {
		return q.partitions[i]
	}
	return nil
}

// A pool is the healthy partitions whose partial batches may share a call.
type pool struct {
	key          string
	users        int
	members      queue // whose partial batch is all that they have
	growing      queue // whose partial batch is the start of a backlog
	count, bytes int   // of the members
	full         bool  // those make a batch
}

func (s *Scheduler) joinPool(topic string) *pool {
	switch s.cfg.Scope {
	case PerPartition:
		return nil
	case Mixed:
		topic = ""
	case PerTopic:
	}
	if s.pools[topic] == nil {
		s.pools[topic] = &pool{key: topic, members: queue{compare: byClaim}, growing: queue{compare: byClaim}}
	}
	s.pools[topic].users++
	return s.pools[topic]
}

func (s *Scheduler) leavePool(p *Partition) {
	if p.pool == nil {
		return
	}
	p.pool.users--
	if p.pool.users == 0 {
		delete(s.pools, p.pool.key)
	}
}

// fillPool changes the totals of a pool.
func (s *Scheduler) fillPool(pl *pool, count, bytes int) {
	pl.count += count
	pl.bytes += bytes
	full := s.makesBatch(pl.count, pl.bytes)
	switch {
	case full && !pl.full:
		s.fullPools = append(s.fullPools, pl)
	case pl.full && !full:
		s.fullPools = slices.DeleteFunc(s.fullPools, func(other *pool) bool { return other == pl })
	}
	pl.full = full
}

func (s *Scheduler) makesBatch(count, bytes int) bool {
	return count >= s.cfg.ChunkSize || s.cfg.ChunkBytes > 0 && bytes >= s.cfg.ChunkBytes
}

// unfile takes p out of every queue, before something changes that they are ordered by.
func (s *Scheduler) unfile(p *Partition) {
	if p.unfiled || p.closed {
		return
	}
	for _, q := range p.queues {
		q.remove(p)
		if p.pool != nil && q == &p.pool.members {
			s.fillPool(p.pool, -p.status.Count, -p.status.Bytes)
		}
	}
	p.queues = p.queues[:0]
	p.unfiled = true
	s.unfiled = append(s.unfiled, p)
}

// refile files the partitions that have changed, and those whose partial batch has become due.
func (s *Scheduler) refile(now time.Time) {
	for len(s.timers.partitions) > 0 && !now.Before(s.timers.partitions[0].status.FlushAt) {
		s.unfile(s.timers.partitions[0])
	}
	for _, p := range s.unfiled {
		p.unfiled = false
		s.file(now, p)
	}
	clear(s.unfiled)
	s.unfiled = s.unfiled[:0]
	if len(s.timers.partitions) > 0 {
		s.alarm.Set(s.timers.partitions[0].status.FlushAt)
	}
}

func (s *Scheduler) file(now time.Time, p *Partition) {
	status := &p.status
	if status.Count == 0 || status.Stopped {
		return
	}
	if status.Jammed {
		s.jammed.add(p)
	}
	timed := !s.awaitsAdmission(p)
	due := status.Draining || status.Complete || timed && !now.Before(status.FlushAt)
	switch {
	case status.Full || due:
		s.ready.add(p)
		timed = false
	case status.Inbox || status.Degraded:
		s.cramped.add(p)
	default:
		s.filling.add(p)
	}
	if timed {
		s.timers.add(p)
	}
	switch {
	case p.pool == nil, status.Full, status.Degraded:
	case status.growing():
		p.pool.growing.add(p)
	default:
		p.pool.members.add(p)
		s.fillPool(p.pool, status.Count, status.Bytes)
	}
}

// awaitsAdmission reports whether the rest of p's batch has been fetched, and is next in turn for
// admission. Such a batch is not flushed by time.
func (s *Scheduler) awaitsAdmission(p *Partition) bool {
	return p.status.Inbox && p.status.Waiting < s.cfg.ChunkSize
}
