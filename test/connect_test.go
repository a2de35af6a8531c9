package test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl"
	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/segmentio/kafka-go/sasl/scram"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
	kplain "github.com/twmb/franz-go/pkg/sasl/plain"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
)

// untapped starts a consumer that connects by itself, and counts its messages.
func (w *world) untapped(cfg kqbatch.KafkaConfig) (*member, *atomic.Int32) {
	var got atomic.Int32
	return w.plain(cfg, func(_ context.Context, msgs batch) error {
		got.Add(int32(len(msgs)))
		return nil
	}), &got
}

func TestAnUnreachableBrokerIsLoggedOnceAndRetried(t *testing.T) {
	w := newWorld(t, 1)
	w.cfg.Workers = 3
	w.Produce(w.records(0, 10)...)
	var (
		dials atomic.Int32
		up    atomic.Bool
	)
	m, got := w.untapped(kqbatch.KafkaConfig{Brokers: w.Addrs, Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
		dials.Add(1)
		if !up.Load() {
			return nil, &net.OpError{Op: "dial", Net: network, Err: os.ErrDeadlineExceeded}
		}
		return new(net.Dialer).DialContext(ctx, network, address)
	}})
	w.until("it has retried", func() bool { return dials.Load() > 15*int32(len(w.Addrs)) })
	require.ErrorIs(t, m.Healthy(), kqbatch.ErrNotJoined)
	require.ErrorIs(t, m.Healthy(), os.ErrDeadlineExceeded)
	assert.Equal(t, 1, w.logs.count("i/o timeout"))
	up.Store(true)
	w.until("it consumes", func() bool { return got.Load() == 10 })
}

func TestARefusedSessionTimeoutNamesTheSetting(t *testing.T) {
	w := newWorld(t, 1)
	w.classic()
	w.cfg.SessionTimeout = 10 * time.Millisecond
	w.start(succeed)
	w.logged("SessionTimeout of 10ms is outside the broker's group.min.session.timeout.ms")
}

func TestOlderProtocolVersions(t *testing.T) {
	t.Parallel()
	for name, versions := range map[string]*kversion.Versions{"1.0": kversion.V1_0_0(), "2.1": kversion.V2_1_0(), "2.8": kversion.V2_8_0()} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := worldOn(t, rig.NewFake(t, kfake.MaxVersions(versions)), 4) // two quiet ones ask for a fetch session, which 1.0 does not have
			w.classic()
			w.cfg.Workers, w.rules.Graceful = 2, true
			w.produce(0, 25)
			m := w.start(succeed)
			w.caughtUp()
			w.produce(3, 25)
			w.caughtUp()
			m.stop()
		})
	}
}

// secureWorld has a TLS listener on which rig.User logs in with PLAIN and may do
// anything, and the returned user logs in with SCRAM and may do nothing yet.
func secureWorld(t *testing.T) (w *world, cfg kqbatch.KafkaConfig, user string) {
	t.Parallel()
	roots := x509.NewCertPool()
	cfg.TLS = &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12}
	if rig.Real() {
		if os.Getenv(rig.SecureVar) == "" {
			t.Skip("the given brokers have no known secure listener")
		}
		cert, err := os.ReadFile(os.Getenv(rig.CertVar))
		require.NoError(t, err)
		roots.AppendCertsFromPEM(cert)
		w, cfg.Brokers = worldOn(t, rig.New(t), 1), []string{os.Getenv(rig.SecureVar)}
	} else {
		key, cert, err := rig.NewCertificate()
		require.NoError(t, err)
		pair, err := tls.X509KeyPair(cert, key)
		require.NoError(t, err)
		roots.AppendCertsFromPEM(cert)
		fake, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.TLS(&tls.Config{Certificates: []tls.Certificate{pair}, MinVersion: tls.VersionTLS12}),
			kfake.EnableSASL(), kfake.EnableACLs(), kfake.Superuser("PLAIN", rig.User, rig.Password))
		require.NoError(t, err)
		t.Cleanup(fake.Close)
		cfg.Brokers = fake.ListenAddrs()
		w = worldOn(t, rig.Connect(t, cfg.Brokers, kgo.DialTLSConfig(cfg.TLS), kgo.SASL(kplain.Auth{User: rig.User, Pass: rig.Password}.AsMechanism())), 1)
	}
	user = rig.Name()
	altered, err := w.Admin.AlterUserSCRAMs(t.Context(), nil, []kadm.UpsertSCRAM{{User: user, Mechanism: kadm.ScramSha512, Iterations: 4096, Password: rig.Password}})
	require.NoError(t, err)
	require.NoError(t, altered.Error())
	w.Produce(w.records(0, 10)...)
	return w, cfg, user
}

func scramLogin(t *testing.T, user, password string) sasl.Mechanism {
	mechanism, err := scram.Mechanism(scram.SHA512, user, password)
	require.NoError(t, err)
	return mechanism
}

func (w *world) allow(user string, acl *kadm.ACLBuilder) {
	results, err := w.Admin.CreateACLs(w.t.Context(), acl.Allow("User:"+user).AllowHosts("*").ResourcePatternType(kadm.ACLPatternLiteral).Operations(kadm.OpRead))
	require.NoError(w.t, err)
	require.NoError(w.t, results[0].Err)
}

func TestTLSWithSCRAMAndADeniedTopic(t *testing.T) {
	w, cfg, user := secureWorld(t)
	w.classic() // KIP-848 refuses the whole member
	cfg.SASL = scramLogin(t, user, rig.Password)
	w.allow(user, kadm.NewACLs().Groups(w.cfg.Group))
	m, got := w.untapped(cfg)
	require.ErrorIs(t, w.unhealthy(m, "cannot fetch: topic"), kafka.TopicAuthorizationFailed)
	w.logged("Topic Authorization Failed")

	w.allow(user, kadm.NewACLs().Topics(w.cfg.Topic))
	w.until("it consumes", func() bool { return got.Load() == 10 })
	w.commitReaches(10)
	m.owns(1)
}

func TestAWrongPasswordIsNamedAndNotLogged(t *testing.T) {
	for name, login := range map[string]func(*testing.T, string) sasl.Mechanism{
		"PLAIN": func(*testing.T, string) sasl.Mechanism {
			return plain.Mechanism{Username: rig.User, Password: "hunter2"}
		},
		"SCRAM": func(t *testing.T, user string) sasl.Mechanism { return scramLogin(t, user, "hunter2") },
		"none":  func(*testing.T, string) sasl.Mechanism { return nil },
	} {
		t.Run(name, func(t *testing.T) {
			w, cfg, user := secureWorld(t)
			cfg.SASL = login(t, user)
			m, _ := w.untapped(cfg)
			err := w.unhealthy(m, "SASL")
			require.ErrorIs(t, err, kqbatch.ErrNotJoined)
			if rig.Real() && cfg.SASL != nil { // kfake only hangs up
				assert.ErrorIs(t, err, kafka.SASLAuthenticationFailed)
			}
			w.logged("SASL")
			assert.Zero(t, w.logs.count("hunter2"))
			m.stop()
		})
	}
}

func isHandshake(request []byte) bool {
	return len(request) > 6 && kmsg.Key(request[5]) == kmsg.SASLHandshake
}

// A muteConn swallows a connection's SASL handshake. It must run above TLS.
type muteConn struct {
	net.Conn
	handshakes *atomic.Int32
}

func (c muteConn) Write(p []byte) (int, error) {
	if isHandshake(p) && c.handshakes.Add(1) <= 2 {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

func TestUnansweredHandshakesAndCutConnectionsAreSurvived(t *testing.T) {
	w, cfg, _ := secureWorld(t)
	var handshakes atomic.Int32
	dialer := tls.Dialer{Config: cfg.TLS}
	cfg.TLS, cfg.SASL = nil, plain.Mechanism{Username: rig.User, Password: rig.Password}
	cfg.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dialer.DialContext(ctx, network, address)
		if err != nil {
			return nil, err
		}
		if handshakes.Load() >= 2 {
			time.AfterFunc(1500*time.Millisecond, func() { _ = conn.Close() })
		}
		return muteConn{conn, &handshakes}, nil
	}
	w.untapped(cfg)
	for end := int64(10); end <= 40; end += 10 {
		w.commitReaches(end)
		time.Sleep(500 * time.Millisecond)
		w.Produce(w.records(0, 10)...)
	}
	w.commitReaches(50)
}

func TestOtherBrokersStandInForALoneSeed(t *testing.T) {
	t.Parallel()
	w := worldOn(t, rig.NewFake(t), 1)
	m, _ := w.untapped(kqbatch.KafkaConfig{Brokers: w.Addrs[:1]})
	m.owns(1)
	require.NoError(t, w.Fake.RemoveNode(0))
	fake := w.Fake
	w.Cluster = rig.Connect(t, w.Addrs[1:])
	require.NoError(t, fake.MoveTopicPartition(w.cfg.Topic, 0, 1+fake.LeaderFor(w.cfg.Topic, 0)%2))
	w.Produce(w.records(0, 10)...)
	w.commitReaches(10)
}

func TestAWebServersPortIsNamedAsNotKafka(t *testing.T) {
	w := newWorld(t, 0)
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.Config.ReadHeaderTimeout = 50 * time.Millisecond
	server.Config.ConnState = func(conn net.Conn, state http.ConnState) {
		if state == http.StateActive { // as servers do that refuse a bad request at once
			_, _ = conn.Write([]byte("HTTP/1.1 400 Bad Request\r\n\r\n"))
		}
	}
	server.Start()
	defer server.Close()
	m, _ := w.untapped(kqbatch.KafkaConfig{Brokers: []string{server.Listener.Addr().String()}})
	require.ErrorIs(t, w.unhealthy(m, "does not answer as a Kafka broker"), kqbatch.ErrNotJoined)
	m.stop()
}

func TestAnUntrustedCertificateIsNamed(t *testing.T) {
	w, cfg, _ := secureWorld(t)
	cfg.TLS = &tls.Config{RootCAs: x509.NewCertPool(), MinVersion: tls.VersionTLS12}
	m, _ := w.untapped(cfg)
	assert.ErrorAs(t, w.unhealthy(m, "certificate"), new(x509.UnknownAuthorityError))
}
