package main

import (
	"net"
	"time"
)

// delayProxy relays connections to one broker, adding half of roundTrip each way.
// It does not limit the bandwidth.
func delayProxy(broker string, roundTrip time.Duration) (net.Listener, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", broker)
			if err != nil {
				_ = client.Close()
				continue
			}
			go delay(server, client, roundTrip/2)
			go delay(client, server, roundTrip/2)
		}
	}()
	return listener, nil
}

func delay(to, from net.Conn, by time.Duration) {
	type packet struct {
		due  time.Time
		data []byte
	}
	packets := make(chan packet, 4096)
	go func() {
		defer to.Close()
		for p := range packets {
			time.Sleep(time.Until(p.due))
			_, _ = to.Write(p.data) // the other direction notices a closed peer
		}
	}()
	defer close(packets)
	for buf := make([]byte, 256<<10); ; {
		n, err := from.Read(buf)
		if err != nil {
			return
		}
		packets <- packet{time.Now().Add(by), append([]byte(nil), buf[:n]...)}
	}
}
