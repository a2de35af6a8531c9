package cluster

import (
	"context"
	"net"
	"time"
)

// loginTimeout bounds the SASL exchange.
const loginTimeout = 5 * time.Second

// A DialFunc opens a connection.
type DialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

// dialUntil ties dials and sockets to open. The Transport closes only idle
// connections; one that waits for a silent broker would outlive Close.
func dialUntil(open context.Context, dial DialFunc) DialFunc {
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
		return &socket{conn, context.AfterFunc(open, func() { _ = conn.Close() })}, nil
	}
}

type socket struct {
	net.Conn
	untie func() bool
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
