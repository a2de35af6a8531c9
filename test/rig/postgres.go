//go:build unix

package rig

import (
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// Postgres is a PostgreSQL server on loopback, from Debian's package.
type Postgres struct {
	URL string

	t              testing.TB
	bin, dir, port string
	owner          *syscall.Credential
}

// StartPostgres starts a server that ends with the test.
func StartPostgres(t testing.TB) *Postgres {
	bins, _ := filepath.Glob("/usr/lib/postgresql/*/bin/pg_ctl")
	require.NotEmpty(t, bins, "PostgreSQL is not installed: apt-get install postgresql")
	addrs, err := FreeAddrs(1)
	require.NoError(t, err)
	p := &Postgres{URL: "postgres://postgres@" + addrs[0] + "/postgres?sslmode=disable", t: t, bin: bins[len(bins)-1]}
	_, p.port, _ = net.SplitHostPort(addrs[0])
	p.dir, err = os.MkdirTemp("", "kqbatch-postgres") // t.TempDir is closed to other users
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(p.dir) })
	if os.Geteuid() == 0 { // which PostgreSQL refuses
		nobody, err := user.Lookup("nobody")
		require.NoError(t, err)
		uid, _ := strconv.Atoi(nobody.Uid)
		gid, _ := strconv.Atoi(nobody.Gid)
		p.owner = &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
		require.NoError(t, os.Chown(p.dir, uid, gid))
	}
	p.ctl("initdb", "-o", "--auth=trust --username=postgres --encoding=UTF8 --locale=C --no-sync")
	p.Start()
	t.Cleanup(p.Crash)
	return p
}

func (p *Postgres) ctl(args ...string) {
	cmd := exec.Command(p.bin, append(args, "-D", filepath.Join(p.dir, "data"))...)
	cmd.Dir, cmd.SysProcAttr = p.dir, &syscall.SysProcAttr{Credential: p.owner}
	out, err := cmd.CombinedOutput()
	require.NoError(p.t, err, "%s", out)
}

// Start starts the server, and waits until it accepts connections.
func (p *Postgres) Start() {
	p.ctl("start", "-l", "log", "-o", "-h 127.0.0.1 -p "+p.port+" -k "+p.dir)
}

// Crash stops the server without a checkpoint.
func (p *Postgres) Crash() { p.ctl("stop", "-m", "immediate") }
