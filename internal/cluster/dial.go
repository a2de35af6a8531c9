package cluster

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"time"
)

// loginTimeout bounds the SASL exchange.
const loginTimeout = 5 * time.Second

// A DialFunc opens a connection.
type DialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

// dialUntil ties dials and sockets to open. The Transport closes only idle
// connections; one that waits for a silent broker would outlive Close.
func (cfg Config) dialUntil(open context.Context) DialFunc {
	dial := cfg.Dial
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(open, cancel)()
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		s := &socket{Conn: conn, untie: context.AfterFunc(open, func() { _ = conn.Close() })}
		if cfg.TLS != nil { // here, so that socket.Read sees plain text
			settings := cfg.TLS.Clone()
			host, _, _ := net.SplitHostPort(address)
			settings.ServerName = cmp.Or(settings.ServerName, host)
			s.Conn = tls.Client(conn, settings)
		}
		return s, nil
	}
}

type socket struct {
	net.Conn
	untie    func() bool
	answered bool
}

// Read refuses a first answer that is not a small Kafka frame. The Transport
// would take "HTTP/1.1 400" for lengths, and allocate gigabytes.
func (s *socket) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	if !s.answered && n > 0 {
		if p[0] != 0 {
			_ = s.Conn.Close()
			return 0, fmt.Errorf("%v does not answer as a Kafka broker; check the port, and whether it needs TLS", s.RemoteAddr())
		}
		s.answered = true
	}
	return n, err
}

func (s *socket) Close() error {
	s.untie()
	return s.Conn.Close()
}

// SetDeadline never clears the deadline. The Transport clears it just before it
// logs in, and every request after that sets its own.
func (s *socket) SetDeadline(t time.Time) error {
	if t.IsZero() {
		t = time.Now().Add(loginTimeout)
	}
	return s.Conn.SetDeadline(t)
}
