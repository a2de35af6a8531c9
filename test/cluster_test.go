package test

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/check"
	"github.com/kqbatch/kqbatch/test/rig"
	"github.com/kqbatch/kqbatch/test/tap"
)

func TestABrokerThatReturnsOnAnotherPortIsFoundWithoutTheSeed(t *testing.T) {
	t.Parallel()
	w := worldOn(t, rig.NewFake(t), 1)
	relay := tap.New("c", &check.History{}, dial)
	t.Cleanup(relay.Close)
	m, _ := w.untapped(kqbatch.KafkaConfig{Brokers: w.Addrs[:1], Dial: relay.Dial})
	m.owns(1)
	fake := w.Fake
	require.NoError(t, fake.RemoveNode(0))
	require.NoError(t, fake.RemoveNode(1))
	relay.Cut() // kfake goes on serving the connections of a node that it has removed
	_, _, err := fake.AddNode(1, 0)
	require.NoError(t, err)
	require.NoError(t, fake.MoveTopicPartition(w.cfg.Topic, 0, 1))
	w.Cluster = rig.Connect(t, w.Addrs[2:])
	w.Produce(w.records(0, 10)...)
	w.commitReaches(10)
}

// A meteredConn counts what it reads.
type meteredConn struct {
	net.Conn
	bytes *atomic.Int64
}

func (c meteredConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.bytes.Add(int64(n))
	return n, err
}

func TestRackFetchesFromTheFollower(t *testing.T) {
	t.Parallel()
	cluster := rig.NewFake(t, kfake.NumBrokers(2))
	cluster.Fake.ControlKey(kmsg.Fetch.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) { // kfake has no replica selector
		request := r.(*kmsg.FetchRequest)
		if request.Rack != "rack-1" || cluster.Fake.CurrentNode() != 0 {
			return nil, nil, false
		}
		cluster.Fake.KeepControl()
		response := request.ResponseKind().(*kmsg.FetchResponse)
		response.Topics = []kmsg.FetchResponseTopic{{TopicID: request.Topics[0].TopicID, Partitions: []kmsg.FetchResponseTopicPartition{{PreferredReadReplica: 1}}}}
		return response, nil, true
	})
	testFollowerFetching(t, cluster, cluster.Addrs)
}

// testFollowerFetching needs broker 1 to be in rack-1.
func testFollowerFetching(t *testing.T, cluster *rig.Cluster, addrs []string) {
	const size = 50_000
	w := worldOn(t, cluster, 0)
	w.Place(w.cfg.Topic, []int32{0, 1})
	var fromFollower atomic.Int64
	m, got := w.untapped(kqbatch.KafkaConfig{Brokers: addrs, Rack: " rack-1", Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err == nil && address == addrs[1] {
			conn = meteredConn{conn, &fromFollower}
		}
		return conn, err
	}})
	m.owns(1)
	for i := range int32(20) {
		records := w.records(0, 1)
		records[0].Value = make([]byte, size)
		w.Produce(records...)
		w.until("it has the message", func() bool { return got.Load() == i+1 })
	}
	assert.Greater(t, fromFollower.Load(), int64(15*size))
	t.Logf("%d bytes came from the follower, for %d of values", fromFollower.Load(), 20*size)
	m.stop()
}

// The rig's broker ends a login after 3 s.
func TestLoginsAreRenewedWithNoFailedRequest(t *testing.T) {
	rig.NeedReal(t)
	t.Parallel()
	var tokens atomic.Int32
	for name, login := range map[string]func(*testing.T, *kqbatch.KafkaConfig, string){
		"PLAIN": func(_ *testing.T, cfg *kqbatch.KafkaConfig, _ string) {
			cfg.SASL = plain.Mechanism{Username: rig.User, Password: rig.Password}
		},
		"SCRAM": func(t *testing.T, cfg *kqbatch.KafkaConfig, user string) {
			cfg.SASL = scramLogin(t, user, rig.Password)
		},
		"OAuthToken": func(_ *testing.T, cfg *kqbatch.KafkaConfig, user string) {
			cfg.OAuthToken = func(context.Context) (string, error) { // an unsigned JWT, which Kafka's default validator takes
				tokens.Add(1)
				claims := fmt.Appendf(nil, `{"sub":%q,"exp":%d}`, user, time.Now().Unix()+600)
				return base64.RawURLEncoding.EncodeToString([]byte(`{"alg":"none"}`)) + "." + base64.RawURLEncoding.EncodeToString(claims) + ".\n", nil
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			w, cfg, user := secureWorld(t)
			login(t, &cfg, user)
			w.allow(user, kadm.NewACLs().Groups(w.cfg.Group).Topics(w.cfg.Topic))
			var dials atomic.Int32
			cfg.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
				dials.Add(1)
				return dial(ctx, network, address)
			}
			w.cfg.SessionTimeout = 30 * time.Second
			w.untapped(cfg)
			w.commitReaches(10)
			time.Sleep(2 * time.Second) // for the first heartbeat, which opens the last connection
			connections, failures, asked := dials.Load(), w.logs.count("ERROR"), tokens.Load()
			for end := int64(20); end <= 150; end += 10 {
				time.Sleep(500 * time.Millisecond)
				w.Produce(w.records(0, 10)...)
				w.commitReaches(end)
			}
			assert.Equal(t, connections, dials.Load())
			assert.Equal(t, failures, w.logs.count("ERROR"))
			if cfg.OAuthToken != nil {
				assert.Greater(t, tokens.Load(), asked)
			}
		})
	}
}

func TestAFailingOAuthTokenIsNamed(t *testing.T) {
	rig.NeedReal(t) // kfake has no OAUTHBEARER
	w, cfg, _ := secureWorld(t)
	expired := errors.New("the credentials have expired")
	cfg.OAuthToken = func(context.Context) (string, error) { return "", expired }
	m, _ := w.untapped(cfg)
	assert.ErrorIs(t, w.unhealthy(m, "OAuthToken"), expired)
}

func TestAFetchQuotaDelaysNeitherCommitsNorHeartbeats(t *testing.T) {
	rig.NeedReal(t)
	w := newWorld(t, 1)
	w.clientID, w.cfg.ChunkSize = rig.Name(), 1
	altered, err := w.Admin.AlterClientQuotas(t.Context(), []kadm.AlterClientQuotaEntry{{
		Entity: kadm.ClientQuotaEntity{{Type: "client-id", Name: &w.clientID}}, Ops: []kadm.AlterClientQuotaOp{{Key: "consumer_byte_rate", Value: 50_000}},
	}})
	require.NoError(t, err)
	require.NoError(t, altered[0].Err)
	var took list[time.Duration]
	m := w.start(func(_ context.Context, msgs batch) error {
		time.Sleep(time.Duration(msgs[0].Offset%8) * time.Second) // so that commits are due while it is throttled
		return nil
	}, kqbatch.WithHooks(kqbatch.Hooks{OnCommit: func(e kqbatch.CommitEvent) { took.add(e.Duration) }}))
	m.owns(1)
	w.produce(0, 8)
	w.until("they run", func() bool { return m.Stats().Workers[0].Running > 0 })
	for range 3 {
		records := w.records(0, 1)
		records[0].Value = make([]byte, 900_000)
		w.send(records...)
	}
	fetches := m.Count(kmsg.Fetch)
	w.until("the small ones are committed", func() bool { return w.committed() >= 8 })
	assert.Less(t, m.Count(kmsg.Fetch)-fetches, 20, "the quota was in force")
	assert.Less(t, slices.Max(took.all()), 2*time.Second)
	assert.Zero(t, w.logs.count("ERROR"))
}
