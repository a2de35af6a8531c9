//go:build unix

package rig

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A Server is a program on loopback that can be killed and started again, with its data kept.
type Server struct {
	Addr string

	dir     string
	owner   *syscall.Credential
	command []string
	env     []string
	ready   func() bool // beyond an open port, if it is set
	cmd     *exec.Cmd
	ended   chan struct{}
}

// newServer makes a folder that the server may write to, and picks ports for it. The first is that of Addr.
func newServer(name string, ports int) (_ *Server, picked []string, err error) {
	addrs, err := FreeAddrs(ports)
	if err != nil {
		return nil, nil, err
	}
	for _, addr := range addrs {
		_, port, _ := net.SplitHostPort(addr)
		picked = append(picked, port)
	}
	s := &Server{Addr: addrs[0]}
	s.dir, err = os.MkdirTemp("", "kqbatch-"+name) // a test's TempDir is closed to other users
	return s, picked, err
}

// dropRoot gives a folder to the user nobody, and returns that user, if this process is root's.
func dropRoot(dir string) (*syscall.Credential, error) {
	if os.Geteuid() != 0 {
		return nil, nil //nolint:nilnil // which is this process's own user
	}
	nobody, err := user.Lookup("nobody")
	if err != nil {
		return nil, err
	}
	uid, _ := strconv.Atoi(nobody.Uid)
	gid, _ := strconv.Atoi(nobody.Gid)
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}, os.Chown(dir, uid, gid)
}

func (s *Server) prepare(command ...string) *exec.Cmd {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Dir = s.dir
	cmd.Env = append(os.Environ(), s.env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: s.owner, Setpgid: true}
	return cmd
}

// Start starts the server, and waits until it answers.
func (s *Server) Start() error {
	log, err := os.Create(filepath.Join(s.dir, "server.log"))
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := s.prepare(s.command...)
	cmd.Stdout = log
	cmd.Stderr = log
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("%w; .ci/servers installs it", err)
	}
	s.cmd = cmd
	s.ended = make(chan struct{}, 1)
	go func() {
		_ = cmd.Wait() // the log says more
		s.ended <- struct{}{}
	}()
	for deadline := time.Now().Add(2 * Patience); time.Now().Before(deadline) && len(s.ended) == 0; time.Sleep(50 * time.Millisecond) {
		if s.listens() && (s.ready == nil || s.ready()) {
			return nil
		}
	}
	text, _ := os.ReadFile(log.Name())
	return fmt.Errorf("%s does not answer: %s", s.command[0], bytes.TrimSpace(text[max(len(text)-2000, 0):]))
}

func (s *Server) listens() bool {
	conn, err := new(net.Dialer).DialContext(context.Background(), "tcp", s.Addr)
	return err == nil && conn.Close() == nil
}

// Kill ends the server with no warning.
func (s *Server) Kill() {
	if s.cmd != nil {
		_ = syscall.Kill(-s.cmd.Process.Pid, syscall.SIGKILL)
		<-s.ended
		s.cmd = nil
	}
}

// Close kills the server, and removes its data.
func (s *Server) Close() {
	s.Kill()
	_ = os.RemoveAll(s.dir)
}

// Serve starts a server that ends with the test, given what makes it.
func Serve(t testing.TB, build func() (*Server, error)) *Server {
	NeedReal(t)
	s, err := build()
	require.NoError(t, err)
	t.Cleanup(s.Close)
	require.NoError(t, s.Start())
	return s
}

// MariaDB makes a server from Debian's package, with the database test and no logins.
func MariaDB() (*Server, error) {
	s, ports, err := newServer("mariadb", 1)
	if err != nil {
		return nil, err
	}
	s.owner, err = dropRoot(s.dir)
	if err != nil {
		return nil, err
	}
	data := "--datadir=" + filepath.Join(s.dir, "data")
	if out, err := s.prepare("mariadb-install-db", "--no-defaults", data).CombinedOutput(); err != nil {
		return nil, fmt.Errorf("mariadb-install-db: %w: %s", err, out)
	}
	s.command = []string{"/usr/sbin/mariadbd", "--no-defaults", data, "--bind-address=127.0.0.1", "--port=" + ports[0], "--socket=socket", "--skip-grant-tables"}
	return s, nil
}
