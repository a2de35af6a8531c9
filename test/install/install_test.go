//go:build unix

// Package install tries the README's install steps on the committed HEAD, from a
// module outside the checkout.
package install

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch/test/rig"
)

const module = "github.com/kqbatch/kqbatch"

// modules has the folder of each one that users get.
var modules = []string{"", "/kqotel", "/kqpg", "/kqblob", "/kqclickhouse"}

func getAll(version string) []string {
	command := []string{"go", "get"}
	for _, dir := range modules {
		command = append(command, module+dir+"@"+version)
	}
	return command
}

func run(t *testing.T, dir string, env []string, args ...string) string {
	cmd := exec.Command(args[0], args[1:]...)
	var stderr strings.Builder
	cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), env...), &stderr
	out, err := cmd.Output()
	require.NoError(t, err, "%v\n%s", args, &stderr)
	return strings.TrimSpace(string(out))
}

// A checkout is what the go command needs to get this repository's HEAD, as users get it from its host.
type checkout struct {
	root, head, cache, proxy string
	env, fromGit             []string
}

func newCheckout(t *testing.T) checkout {
	c := checkout{root: run(t, ".", nil, "git", "rev-parse", "--show-toplevel"), head: run(t, ".", nil, "git", "rev-parse", "HEAD"), cache: filepath.Join(t.TempDir(), "cache")}
	c.proxy = "file://" + filepath.Join(run(t, ".", nil, "go", "env", "GOMODCACHE"), "cache", "download") + "," + run(t, ".", nil, "go", "env", "GOPROXY")
	c.env = []string{"GOWORK=off", "GOFLAGS=-modcacherw -trimpath -buildvcs=false", "GOMODCACHE=" + c.cache, "GOPROXY=" + c.proxy, "GONOSUMDB=*"}
	c.fromGit = []string{"GOPRIVATE=" + module, "GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://" + c.root + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module}
	return c
}

func TestProgramsOutsideTheCheckoutConsumeATopic(t *testing.T) {
	rig.NeedReal(t) // not for the broker's sake: `make test` should not need git or a module proxy
	cluster, db, clickHouse := rig.New(t), rig.StartPostgres(t), rig.Serve(t, rig.ClickHouse)
	c, work := newCheckout(t), t.TempDir()

	try := func(route string, env []string, steps ...[]string) {
		dir, topic := filepath.Join(work, route), cluster.Topic(1)
		require.NoError(t, os.CopyFS(dir, os.DirFS("testdata")))
		require.NoError(t, os.CopyFS(filepath.Join(dir, "events"), os.DirFS("../../examples/events")))
		env = slices.Concat(c.env, env)
		run(t, dir, env, "go", "mod", "init", "example.com/app")
		for _, step := range steps {
			run(t, dir, env, step...)
		}
		run(t, dir, env, "go", "mod", "tidy")
		assert.Equal(t, `got {"id":1} refused`, run(t, dir, env, "go", "run", "./base", cluster.Addrs[0], topic), route)
		assert.Equal(t, `got {"id":1}`, run(t, dir, env, "go", "run", "./otel", cluster.Addrs[0], topic), route)
		assert.Equal(t, `got {"id":1}`, run(t, dir, env, "go", "run", "./pg", cluster.Addrs[0], topic, db.URL), route)
		assert.Equal(t, "1 .parquet", run(t, dir, env, "go", "run", "./blob", cluster.Addrs[0], topic), route)
		assert.Equal(t, `got {"id":1}`, run(t, dir, env, "go", "run", "./clickhouse", cluster.Addrs[0], topic, clickHouse.Addr), route)
		assert.EqualValues(t, 1, cluster.Committed(topic, topic)[0], route)
		if route == "clone" {
			tryEvents(t, cluster, dir, env)
		}
	}

	replace := []string{"go", "mod", "edit"}
	for _, dir := range modules {
		replace = append(replace, "-replace", module+dir+"="+c.root+dir)
	}
	try("clone", nil, replace)
	try("git", c.fromGit, getAll(c.head))

	// That left module zips in the cache, which has the layout of a proxy.
	version := run(t, filepath.Join(work, "git"), []string{"GOWORK=off", "GOMODCACHE=" + c.cache}, "go", "list", "-m", "-f", "{{.Version}}", module)
	try("zip", []string{"GOMODCACHE=" + c.cache + "-2", "GOPROXY=file://" + filepath.Join(c.cache, "cache", "download") + "," + c.proxy},
		getAll(version))
}

// tryEvents runs the shortest complete example, and its unit test.
func tryEvents(t *testing.T, cluster *rig.Cluster, dir string, env []string) {
	assert.Less(t, strings.Count(run(t, dir, nil, "cat", "events/main.go", "events/main_test.go"), "\n")+1, 60)
	run(t, dir, env, "go", "test", "./events")
	topic := "events." + rig.Name()
	require.NoError(t, rig.CreateTopic(t.Context(), cluster.Admin, topic, 1))
	if err := rig.CreateTopic(t.Context(), cluster.Admin, "events.dead", 1); err != nil {
		require.ErrorIs(t, err, kerr.TopicAlreadyExists)
	}
	cluster.Produce(&kgo.Record{Topic: topic, Value: []byte(topic)}, &kgo.Record{Topic: topic, Value: []byte(`{"user":"ada","action":"login"}`)})
	env = append(env, "APP_BROKERS="+cluster.Addrs[0], "APP_GROUP="+topic, "APP_STOP_AT_END=yes")
	assert.Contains(t, run(t, dir, env, "go", "run", "./events"), topic+`: {"ada" "login"}`)
	assert.True(t, slices.ContainsFunc(cluster.Read("events.dead"), func(r *kgo.Record) bool { return string(r.Value) == topic }))
}
