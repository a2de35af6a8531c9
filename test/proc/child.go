package proc

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/sink"
)

const specVar = "KQBATCH_CHILD"

type spec struct {
	Name, Ledger, Proxy string
	Brokers             []string
	Config              kqbatch.Config
	Plan                sink.Plan
}

// RunIfChild does not return in a process that a Farm has started. Call it first
// in main or TestMain.
func RunIfChild() {
	if text := os.Getenv(specVar); text != "" {
		if err := child(text); err != nil {
			log.Fatal(err)
		}
		os.Exit(0)
	}
}

func child(text string) error {
	var s spec
	if err := json.Unmarshal([]byte(text), &s); err != nil {
		return err
	}
	ledger, err := os.OpenFile(s.Ledger, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	go func() { // do not outlive the parent
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: s.Brokers, Dial: s.dial})
	out := &sink.Sink{Plan: s.Plan, Ordering: s.Config.Ordering, Recorder: &writer{file: ledger, consumer: s.Name}}
	return kqbatch.New(k, s.Config, out, append(out.Options(),
		kqbatch.WithFlushInterval(50*time.Millisecond),
		kqbatch.WithBackoff(kqbatch.ExponentialBackoff(10*time.Millisecond, time.Second)))...).Run(ctx)
}

// dial names the broker to the parent's tap, which answers with a byte once connected.
func (s spec) dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, s.Proxy)
	if err != nil {
		return nil, err
	}
	_, err = fmt.Fprintln(conn, address)
	if err == nil {
		_, err = conn.Read(make([]byte, 1))
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}
