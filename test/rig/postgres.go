//go:build unix

package rig

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// Postgres is a PostgreSQL server on loopback, from Debian's package.
type Postgres struct {
	URL string

	bin, dir, port string // bin is the folder of its programs
	owner          *syscall.Credential
}

// StartPostgres starts a server that ends with the test.
func StartPostgres(t testing.TB) *Postgres {
	p, err := NewPostgres()
	require.NoError(t, err)
	t.Cleanup(p.Close)
	return p
}

// NewPostgres starts a server with no data.
func NewPostgres() (*Postgres, error) {
	return newPostgres(func(p *Postgres) error {
		if err := p.ctl("initdb", "-o", "--auth=trust --username=postgres --encoding=UTF8 --locale=C --no-sync"); err != nil {
			return err
		}
		return p.Start()
	})
}

// StartStandby starts a server that replicates primary, and ends with the test.
func StartStandby(t testing.TB, primary *Postgres) *Postgres {
	p, err := newPostgres(func(p *Postgres) error { return p.Follow(primary) })
	require.NoError(t, err)
	t.Cleanup(p.Close)
	return p
}

// Follow replaces the data of a server that is not running by a copy of primary's, and starts it as a standby.
func (p *Postgres) Follow(primary *Postgres) error {
	if err := os.RemoveAll(filepath.Join(p.dir, "data")); err != nil {
		return err
	}
	if err := p.run("pg_basebackup", "-d", primary.URL, "--write-recovery-conf", "--checkpoint=fast", "--no-sync"); err != nil {
		return err
	}
	return p.Start()
}

// Promote makes a standby the primary.
func (p *Postgres) Promote() error { return p.ctl("promote") }

// EitherURL reaches whichever of two servers is the primary.
func EitherURL(a, b *Postgres) string {
	return fmt.Sprintf("postgres://postgres@127.0.0.1:%s,127.0.0.1:%s/postgres?sslmode=disable&target_session_attrs=read-write", a.port, b.port)
}

func newPostgres(start func(*Postgres) error) (*Postgres, error) {
	bins, _ := filepath.Glob("/usr/lib/postgresql/*/bin/pg_ctl")
	if len(bins) == 0 {
		return nil, errors.New("PostgreSQL is not installed: apt-get install postgresql")
	}
	addrs, err := FreeAddrs(1)
	if err != nil {
		return nil, err
	}
	p := &Postgres{URL: "postgres://postgres@" + addrs[0] + "/postgres?sslmode=disable", bin: filepath.Dir(bins[len(bins)-1])}
	_, p.port, _ = net.SplitHostPort(addrs[0])
	p.dir, err = os.MkdirTemp("", "kqbatch-postgres")
	if err != nil { // a test's TempDir is closed to other users
		return nil, err
	}
	p.owner, err = dropRoot(p.dir) // PostgreSQL refuses to run as root
	if err == nil {
		err = start(p)
	}
	if err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *Postgres) ctl(args ...string) error { return p.run("pg_ctl", args...) }

func (p *Postgres) run(program string, args ...string) error {
	cmd := exec.Command(filepath.Join(p.bin, program), append(args, "-D", filepath.Join(p.dir, "data"))...)
	cmd.Dir, cmd.SysProcAttr = p.dir, &syscall.SysProcAttr{Credential: p.owner}
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s %s: %w: %s", program, args[0], err, out)
	}
	return nil
}

// Start starts the server, and waits until it accepts connections.
func (p *Postgres) Start() error {
	return p.ctl("start", "-l", "log", "-o", "-h 127.0.0.1 -p "+p.port+" -k "+p.dir)
}

// Crash stops the server without a checkpoint.
func (p *Postgres) Crash() error { return p.ctl("stop", "-m", "immediate") }

// Close stops the server, if it is running, and removes its data.
func (p *Postgres) Close() {
	_ = p.Crash()
	_ = os.RemoveAll(p.dir)
}
