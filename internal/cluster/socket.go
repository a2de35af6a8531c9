package cluster

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"time"
)

// writeChunk is how much is written between two signs of progress.
const writeChunk = 128 << 10

// A socket times out on silence. franz-go sets one deadline for a whole request or response, which
// would have to be long for a slow link, and would then be as long for a dead one. Here each piece
// that gets through renews the deadline.
type socket struct {
	net.Conn
	answered         bool
	reading, writing deadline
}

// Read refuses a first answer that is not a small Kafka frame, whatever the pool's limit is.
func (s *socket) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	if n == 0 {
		return 0, err
	}
	if !s.answered && p[0] != 0 {
		return 0, fmt.Errorf("%v does not answer as a Kafka broker; check the port, and whether it needs TLS", s.RemoteAddr())
	}
	s.answered = true
	s.reading.renew(s.Conn.SetReadDeadline)
	return n, err
}

func (s *socket) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		s.writing.renew(s.Conn.SetWriteDeadline)
		var n int
		n, err = s.Conn.Write(p[written:min(written+writeChunk, len(p))])
		written += n
	}
	return written, err
}

func (s *socket) SetReadDeadline(t time.Time) error { return s.reading.set(t, s.Conn.SetReadDeadline) }
func (s *socket) SetWriteDeadline(t time.Time) error {
	return s.writing.set(t, s.Conn.SetWriteDeadline)
}

func (s *socket) SetDeadline(t time.Time) error {
	return errors.Join(s.SetReadDeadline(t), s.SetWriteDeadline(t))
}

// A deadline is one direction's.
type deadline struct {
	mu       sync.Mutex
	patience time.Duration // not positive if there is no deadline, or it is there to interrupt
	setAt    time.Time
}

func (d *deadline) set(t time.Time, apply func(time.Time) error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.setAt = time.Now()
	d.patience = t.Sub(d.setAt)
	return apply(t)
}

func (d *deadline) renew(apply func(time.Time) error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if now := time.Now(); d.patience > 0 && now.Sub(d.setAt) > d.patience/16 {
		d.setAt = now
		_ = apply(now.Add(d.patience)) // the next read or write fails too
	}
}
