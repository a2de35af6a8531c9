//go:build unix

package install

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch/test/rig"
)

// A program is the installed command.
type program string

func (p program) command(env []string, args ...string) *exec.Cmd {
	cmd := exec.Command(string(p), args...)
	cmd.Env = slices.Concat(rig.S3Env, env) // and none of the tests' own KQBATCH_ variables
	return cmd
}

func TestTheCommandInstallsFromGit(t *testing.T) {
	rig.NeedReal(t)
	c := newCheckout(t)
	bin := t.TempDir()
	run(t, bin, slices.Concat(c.env, c.fromGit, []string{"GOBIN=" + bin}), "go", "install", module+"/cmd/kqbatch@"+c.head)
	kqbatch, cluster := program(filepath.Join(bin, "kqbatch")), rig.New(t)
	t.Run("it archives each message once, through a kill", func(t *testing.T) { kqbatch.archives(t, cluster) })
	t.Run("it shows a service under KIP-848, which a signal stops", func(t *testing.T) { kqbatch.showsService(t, cluster) })
	t.Run("a wrong address, login or bucket gives one line", func(t *testing.T) { kqbatch.namesFaults(t, cluster) })
}

func (p program) archives(t *testing.T, cluster *rig.Cluster) {
	const messages = 120_000
	topic, dir := cluster.Topic(3), t.TempDir()
	records := make([]*kgo.Record, messages)
	for i := range records {
		records[i] = &kgo.Record{Topic: topic, Partition: int32(i % 3), Key: []byte(strconv.Itoa(i))}
	}
	cluster.Produce(records...)
	env := []string{"KQBATCH_BROKERS=" + cluster.Addrs[0]}
	archive := func(more ...string) *exec.Cmd {
		cmd := p.command(env, append([]string{"archive", topic, "--to", dir, "--group", topic, "--set", "session_timeout=6s"}, more...)...)
		cmd.Stderr = t.Output()
		return cmd
	}
	lag := func() string {
		out, _ := p.command(env, "group", topic).Output()
		line, _, _ := strings.Cut(string(out), "\n")
		return line
	}

	// With one commit a second, it is killed with files that no commit has passed.
	service := archive("--set", "chunk_size=300", "--set", "commit_interval=1s")
	require.NoError(t, service.Start())
	defer service.Process.Kill() //nolint:errcheck // it is over by then, unless the test has failed
	rig.Until(t, "there are files", func() bool {
		files, _ := filepath.Glob(dir + "/*/*/*/*.parquet")
		return len(files) > 20
	})
	require.NoError(t, service.Process.Kill())
	require.Error(t, service.Wait())
	assert.Regexp(t, `with a lag of [1-9]`, lag())

	out, err := archive("--to-end", "--set", "chunk_size=7000").Output()
	require.NoError(t, err)
	assert.Regexp(t, `^Archived \d+ messages`, string(out))
	assert.Regexp(t, `is Empty, with a lag of 0,`, lag())
	assert.Equal(t, fmt.Sprintf("[(%d, %[1]d)]", messages), rig.DuckDB(t, dir, `SELECT count(*), count(DISTINCT key) FROM read_parquet('**/*.parquet')`))
}

func (p program) showsService(t *testing.T, cluster *rig.Cluster) {
	topic, env := cluster.Topic(1), []string{"KQBATCH_BROKERS=" + cluster.Addrs[0]}
	cluster.Produce(&kgo.Record{Topic: topic})
	service := p.command(env, "archive", topic, "--to", t.TempDir(), "--group", topic, "--set", "rebalance=server_side", "--set", "flush_interval=1")
	service.Stderr = t.Output()
	require.NoError(t, service.Start())
	defer service.Process.Kill() //nolint:errcheck // it is over by then, unless the test has failed
	rig.Until(t, "member 1 has committed the message", func() bool {
		out, _ := p.command(env, "group", topic).Output()
		return regexp.MustCompile(`\n` + topic + ` +0 +1 +1 +1 +0 +0 +-\n`).Match(out)
	})
	require.NoError(t, service.Process.Signal(syscall.SIGTERM))
	assert.NoError(t, service.Wait())
}

func (p program) namesFaults(t *testing.T, cluster *rig.Cluster) {
	topic, s3 := cluster.Topic(1), rig.Serve(t, rig.S3)
	cluster.Produce(&kgo.Record{Topic: topic})
	closed, err := rig.FreeAddrs(1)
	require.NoError(t, err)
	login := []string{"KQBATCH_BROKERS=" + os.Getenv(rig.SecureVar), "KQBATCH_CA_FILE=" + os.Getenv(rig.CertVar), "KQBATCH_SASL=plain", "KQBATCH_USERNAME=" + rig.User, "KQBATCH_PASSWORD=" + rig.Password}
	archive := func(bucket string, env ...string) *exec.Cmd {
		return p.command(slices.Concat(login, env), "archive", topic, "--to-end", "--group", rig.Name(), "--to", bucket)
	}
	good := rig.BucketURL(s3)
	for want, cmd := range map[string]*exec.Cmd{
		"cannot connect to .*refused":                 archive(good, "KQBATCH_BROKERS="+closed[0]),
		"cannot connect to .*SASL Authentication":     archive(good, "KQBATCH_PASSWORD=hunter2"),
		"cannot connect to .*TLS":                     archive(good, "KQBATCH_CA_FILE="),
		"cannot open the bucket s3://typo: .*NoSuch":  archive(strings.Replace(good, rig.Bucket, "typo", 1)),
		"cannot open the bucket .*SignatureDoesNot":   archive(good, "AWS_SECRET_ACCESS_KEY=hunter2"),
		"cannot open the bucket .*(refused|deadline)": archive(rig.BucketURL(&rig.Server{Addr: closed[0]})),
		"cannot connect to .*unknown authority":       archive(good, "KQBATCH_CA_FILE=", "KQBATCH_TLS=on"),
	} {
		out, _ := cmd.CombinedOutput()
		assert.Regexp(t, "^kqbatch: ("+want+").*\n$", string(out))
		assert.NotContains(t, string(out), "hunter2")
		assert.Equal(t, 1, cmd.ProcessState.ExitCode(), want)
	}
	out, err := archive(good).CombinedOutput()
	require.NoError(t, err, "%s", out)
	assert.Equal(t, "Archived 1 messages in 1 files.\n", string(out))
}
