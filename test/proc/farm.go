// Package proc runs consumers as processes, which can be killed and frozen. They
// reach the brokers through a tap in the parent, which reads their ledger to its
// end before it records each commit.
package proc

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/check"
	"github.com/kqbatch/kqbatch/test/sink"
	"github.com/kqbatch/kqbatch/test/tap"
)

// A Farm is consumer processes of one topic. Start and Close belong to one goroutine.
type Farm struct {
	// Binary is what Start runs: at first, this program.
	Binary string

	dir       string
	brokers   []string
	ledger    *reader
	processes []*Process
}

// A Process is one consumer.
type Process struct {
	*tap.Tap
	cmd   *exec.Cmd
	proxy net.Listener
}

// NewFarm keeps the ledger and the processes' logs in dir.
func NewFarm(dir string, brokers []string, topic string, history *check.History) (*Farm, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	file, err := os.Create(filepath.Join(dir, "ledger"))
	return &Farm{Binary: self, dir: dir, brokers: brokers, ledger: &reader{topic: topic, history: history, file: file, calls: map[callID]*check.Call{}}}, err
}

// CatchUp brings the history up to date with the ledger.
func (f *Farm) CatchUp() { f.ledger.catchUp() }

// Start starts a consumer.
func (f *Farm) Start(cfg kqbatch.Config, plan sink.Plan) (*Process, error) {
	name := fmt.Sprintf("consumer-%d", len(f.processes))
	log, err := os.Create(filepath.Join(f.dir, name+".log"))
	if err != nil {
		return nil, err
	}
	defer log.Close()
	p := &Process{Tap: tap.New(name, f.ledger.history, new(net.Dialer).DialContext), cmd: exec.Command(f.Binary)}
	p.Before = f.CatchUp
	p.proxy, err = net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	f.processes = append(f.processes, p)
	go p.serve()
	text, err := json.Marshal(spec{name, f.ledger.file.Name(), p.proxy.Addr().String(), f.brokers, cfg, plan})
	if err != nil {
		return nil, err
	}
	p.cmd.Env, p.cmd.Stderr = append(os.Environ(), specVar+"="+string(text)), log
	if _, err := p.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	return p, p.cmd.Start()
}

// Close kills what is still running, and reads the rest of the ledger.
func (f *Farm) Close() {
	for _, p := range f.processes {
		_ = p.End(os.Kill) // most have ended already
		p.Close()
	}
	f.CatchUp()
	_ = f.ledger.file.Close()
}

func (p *Process) serve() {
	for {
		conn, err := p.proxy.Accept()
		if err != nil {
			return
		}
		go func() {
			var address string
			_, _ = fmt.Fscanln(conn, &address) // without one, the dial fails
			if p.Relay(context.Background(), conn, address) == nil {
				_, _ = conn.Write([]byte{0})
			}
		}()
	}
}

// Signal sends the process a signal.
func (p *Process) Signal(signal os.Signal) error { return p.cmd.Process.Signal(signal) }

// Wait waits for the process to end by itself, and returns its exit code.
func (p *Process) Wait() int {
	defer p.proxy.Close()
	_ = p.cmd.Wait() // the code says as much
	return p.cmd.ProcessState.ExitCode()
}

// End sends a signal and waits for the process to exit. Requests that it has
// already sent still reach the broker.
func (p *Process) End(signal os.Signal) error {
	defer p.proxy.Close()
	if p.cmd.Process == nil {
		return os.ErrProcessDone
	}
	if err := p.Signal(signal); err != nil {
		return err
	}
	if err := p.cmd.Wait(); signal != os.Kill {
		return err
	}
	if p.cmd.ProcessState.Exited() {
		return fmt.Errorf("a consumer had already ended: %v", p.cmd.ProcessState)
	}
	return nil
}
