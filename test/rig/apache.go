package rig

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
)

// The login of the secure listener's PLAIN user.
const (
	User     = "test"
	Password = "test-password"
)

// Apache is a cluster of Apache Kafka processes. Close ends them.
type Apache struct {
	Addrs []string
	// SecureAddr is a SASL_SSL listener with ACLs, on a single broker only.
	// CertFile is its certificate.
	SecureAddr, CertFile string

	dir   string
	nodes []*exec.Cmd
}

// StartApache starts one broker, or three with replication 3 and min ISR 2.
// settings are further lines for each broker's properties.
func StartApache(brokers int, settings ...string) (_ *Apache, err error) {
	a := &Apache{nodes: make([]*exec.Cmd, brokers)}
	a.dir, err = os.MkdirTemp("", "kqbatch-kafka")
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			a.Close()
		}
	}()
	addrs, err := FreeAddrs(2*brokers + 1)
	if err != nil {
		return nil, err
	}
	a.Addrs = addrs[:brokers]
	if brokers == 1 {
		if err := a.secure(addrs[2]); err != nil {
			return nil, err
		}
	}
	if _, err := java(KafkaVersion); err != nil { // fetch once, before the nodes race to
		return nil, err
	}
	var nodes errgroup.Group
	for id := range brokers {
		nodes.Go(func() error {
			if err := os.WriteFile(a.file(id, "properties"), []byte(a.properties(id, addrs[brokers:2*brokers], settings)), 0o644); err != nil {
				return err
			}
			format, _ := java(KafkaVersion, "-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool", "format", "-t", "a3FiYXRjaC10ZXN0LXJpZw", "-c", a.file(id, "properties"))
			if out, err := format.CombinedOutput(); err != nil {
				return fmt.Errorf("formatting Kafka's storage: %w\n%s", err, out)
			}
			return a.Start(id)
		})
	}
	return a, nodes.Wait()
}

func (a *Apache) secure(addr string) error {
	key, cert, err := NewCertificate()
	if err != nil {
		return err
	}
	a.SecureAddr, a.CertFile = addr, filepath.Join(a.dir, "cert.pem")
	return errors.Join(os.WriteFile(a.CertFile, cert, 0o644), os.WriteFile(a.file(0, "pem"), append(key, cert...), 0o600))
}

func (a *Apache) file(id int, kind string) string {
	return filepath.Join(a.dir, fmt.Sprintf("%d.%s", id, kind))
}

func (a *Apache) properties(id int, controllers, settings []string) string {
	voters := make([]string, len(controllers))
	for i, addr := range controllers {
		voters[i] = fmt.Sprintf("%d@%s", i, addr)
	}
	listeners := fmt.Sprintf("PLAINTEXT://%s,CONTROLLER://%s", a.Addrs[id], controllers[id])
	var extra string
	if a.SecureAddr != "" {
		listeners += ",SASL_SSL://" + a.SecureAddr
		extra = fmt.Sprintf(`ssl.keystore.type=PEM
ssl.keystore.location=%s
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512,OAUTHBEARER
listener.name.sasl_ssl.oauthbearer.sasl.jaas.config=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";
listener.name.sasl_ssl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_%s="%s";
listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
connections.max.reauth.ms=3000
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS;User:%[2]s
`, a.file(id, "pem"), User, Password)
	} else {
		extra = fmt.Sprintf(`broker.session.timeout.ms=3000
broker.heartbeat.interval.ms=500
broker.rack=rack-%d
replica.selector.class=org.apache.kafka.common.replica.RackAwareReplicaSelector
`, id)
	}
	return fmt.Sprintf(`process.roles=broker,controller
node.id=%d
log.dirs=%s
listeners=%s
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL
controller.listener.names=CONTROLLER
controller.quorum.voters=%s
offsets.topic.replication.factor=%[5]d
transaction.state.log.replication.factor=%[5]d
default.replication.factor=%[5]d
transaction.state.log.min.isr=%[6]d
min.insync.replicas=%[6]d
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
group.consumer.min.session.timeout.ms=1000
group.consumer.session.timeout.ms=6000
group.consumer.min.heartbeat.interval.ms=100
group.consumer.heartbeat.interval.ms=500
offsets.topic.num.partitions=3
transaction.state.log.num.partitions=1
auto.create.topics.enable=false
log.initial.task.delay.ms=500
log.cleaner.backoff.ms=500
log.cleaner.dedupe.buffer.size=16777216
`, id, a.file(id, "data"), listeners, strings.Join(voters, ","), len(voters), len(voters)/2+1) + extra + strings.Join(settings, "\n")
}

// Start starts a broker that is not running, and waits until it serves.
func (a *Apache) Start(id int) error {
	log, err := os.Create(a.file(id, "log"))
	if err != nil {
		return err
	}
	defer log.Close()
	node, err := java(KafkaVersion, "kafka.Kafka", a.file(id, "properties"))
	if err != nil {
		return err
	}
	node.Stdout, node.Stderr = log, log
	if err := node.Start(); err != nil {
		return err
	}
	a.nodes[id] = node
	var out []byte
	for deadline := time.Now().Add(2 * time.Minute); time.Now().Before(deadline); time.Sleep(200 * time.Millisecond) {
		out, _ = os.ReadFile(log.Name())
		if bytes.Contains(out, []byte("Kafka Server started")) {
			return nil
		}
	}
	return fmt.Errorf("broker %d did not start; its log ends:\n%s", id, out[max(len(out)-4000, 0):])
}

// Kill sends a broker SIGKILL.
func (a *Apache) Kill(id int) {
	if node := a.nodes[id]; node != nil {
		_ = node.Process.Kill()
		_ = node.Wait() // reports the kill
		a.nodes[id] = nil
	}
}

// Close kills the brokers and deletes their data.
func (a *Apache) Close() {
	for id := range a.nodes {
		a.Kill(id)
	}
	_ = os.RemoveAll(a.dir)
}

// FreeAddrs returns n loopback addresses on which nothing listens.
func FreeAddrs(n int) (addrs []string, err error) {
	for range n {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		defer listener.Close() // only at the end, so that the ports differ
		addrs = append(addrs, listener.Addr().String())
	}
	return addrs, nil
}

// PID returns the process of a broker that is running.
func (a *Apache) PID(id int) int { return a.nodes[id].Process.Pid }
