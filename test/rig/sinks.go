//go:build unix

package rig

import (
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// Installed returns a path in the folder to which .ci/servers installs.
func Installed(path string) string {
	return filepath.Join(cmp.Or(os.Getenv("KQBATCH_SERVERS"), "/var/tmp/kqbatch-servers"), path)
}

// curl reports whether a request succeeds.
func curl(args ...string) bool {
	return exec.Command("curl", append([]string{"--silent", "--fail", "--noproxy", "*", "--max-time", "30"}, args...)...).Run() == nil
}

//go:embed clickhouse.py
var clickHouseServer []byte

// ClickHouse makes the real engine, behind a stand-in for its HTTP interface. It has no replicated tables.
func ClickHouse() (*Server, error) {
	s, ports, err := newServer("clickhouse", 1)
	if err != nil {
		return nil, err
	}
	s.command = []string{Installed("bin/python"), "clickhouse.py", ports[0]}
	return s, os.WriteFile(filepath.Join(s.dir, "clickhouse.py"), clickHouseServer, 0o600)
}

// Bucket is the one that S3 has.
const Bucket = "archive"

// S3Env has the key that S3 takes, and keeps the SDK from looking for any other.
var S3Env = []string{"AWS_ACCESS_KEY_ID=test", "AWS_SECRET_ACCESS_KEY=test-secret", "AWS_REGION=us-east-1", "AWS_EC2_METADATA_DISABLED=true",
	"AWS_RESPONSE_CHECKSUM_VALIDATION=when_required"} // SeaweedFS sends none, which the SDK would log

// BucketURL is what gocloud opens Bucket by.
func BucketURL(s3 *Server) string {
	return "s3://" + Bucket + "?use_path_style=true&endpoint=http://" + s3.Addr
}

// S3 makes a SeaweedFS.
func S3() (*Server, error) {
	s, ports, err := newServer("s3", 8)
	if err != nil {
		return nil, err
	}
	s.command = []string{Installed("bin/weed"), "server", "-dir=.", "-s3", "-s3.config=s3.json", "-ip=127.0.0.1", "-ip.bind=127.0.0.1",
		"-master.peers=none", "-master.telemetry=false", "-s3.port.iceberg=0", "-volume.max=0", "-master.volumeSizeLimitMB=1024"}
	for i, part := range []string{"s3", "filer", "master", "volume"} {
		s.command = append(s.command, fmt.Sprintf("-%s.port=%s", part, ports[2*i]), fmt.Sprintf("-%s.port.grpc=%s", part, ports[2*i+1]))
	}
	signed := func(args ...string) bool {
		return curl(append(args, "--aws-sigv4", "aws:amz:us-east-1:s3", "--user", "test:test-secret", "--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD")...)
	}
	bucket := "http://" + s.Addr + "/" + Bucket
	writes := func() bool {
		probe := bucket + "/" + Name()
		return signed("-X", "PUT", "--header", "If-None-Match: *", "--data", "x", probe) && signed("-X", "DELETE", probe)
	}
	s.ready = func() bool { // its master takes one write, and then warms up for 15 s
		signed("-X", "PUT", bucket) // which is there already after a restart
		first := writes()
		return first && writes()
	}
	const identities = `{"identities": [{"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test-secret"}], "actions": ["Admin", "Read", "Write", "List"]}]}`
	return s, os.WriteFile(filepath.Join(s.dir, "s3.json"), []byte(identities), 0o600)
}

// OpenSearch makes a single node with no logins.
func OpenSearch() (*Server, error) {
	s, ports, err := newServer("opensearch", 2)
	if err != nil {
		return nil, err
	}
	home := Installed("libexec/opensearch")
	const options = "-Xms512m\n-Xmx512m\n-XX:+UseSerialGC\n-XX:TieredStopAtLevel=1\n-javaagent:agent/opensearch-agent.jar\n--add-opens=java.base/java.nio=ALL-UNNAMED\n"
	config := filepath.Join(s.dir, "config")
	if err := os.CopyFS(config, os.DirFS(filepath.Join(home, "config"))); err != nil {
		return nil, fmt.Errorf("%w; .ci/servers installs it", err)
	}
	s.env = []string{"OPENSEARCH_PATH_CONF=" + config, "OPENSEARCH_JAVA_HOME=" + Installed("lib/jvm"), "OPENSEARCH_TMPDIR=" + s.dir}
	s.command = []string{filepath.Join(home, "bin/opensearch"), "-Ediscovery.type=single-node", "-Enetwork.host=127.0.0.1", "-Ehttp.port=" + ports[0],
		"-Etransport.port=" + ports[1], "-Epath.data=" + s.dir + "/data", "-Epath.logs=" + s.dir + "/logs", "-Ecluster.routing.allocation.disk.threshold_enabled=false"}
	s.ready = func() bool {
		return curl("http://" + s.Addr + "/_cluster/health?wait_for_status=yellow")
	}
	_, configErr := dropRoot(config) // where it makes its keystore
	s.owner, err = dropRoot(s.dir)
	return s, errors.Join(err, configErr, os.WriteFile(filepath.Join(config, "jvm.options"), []byte(options), 0o644))
}

// DuckDB runs a query in a folder, and returns its rows as Python prints them.
func DuckDB(t testing.TB, dir, query string) string {
	cmd := exec.Command(Installed("bin/python"), "-c", `import duckdb, sys; print(duckdb.connect(config={"autoinstall_known_extensions": False}).sql(sys.argv[1]).fetchall())`, query)
	cmd.Dir = dir
	cmd.Stderr = t.Output()
	out, err := cmd.Output()
	require.NoError(t, err)
	return strings.TrimSpace(string(out))
}
