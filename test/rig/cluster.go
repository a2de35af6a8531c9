package rig

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// The variables that point tests at Apache Kafka. cmd/withkafka sets them.
const (
	BrokersVar = "KQBATCH_BROKERS"
	SecureVar  = "KQBATCH_SECURE_BROKER"
	CertVar    = "KQBATCH_CERT_FILE"
)

// Patience is how long a test waits for something that should happen. It is no
// assertion about speed.
const Patience = 45 * time.Second

// A Cluster is brokers, and an independent client to arrange and inspect them.
type Cluster struct {
	Addrs  []string
	Fake   *kfake.Cluster // nil on Apache Kafka
	Client *kgo.Client    // produces to the partition that each record names
	Admin  *kadm.Client
	t      testing.TB
}

// Real reports whether tests run on Apache Kafka.
func Real() bool { return os.Getenv(BrokersVar) != "" }

// NeedReal skips a test that only `make test-kafka` can run.
func NeedReal(t testing.TB) {
	if !Real() {
		t.Skip("needs Apache Kafka: make test-kafka")
	}
}

// New returns the brokers that BrokersVar names, or else a kfake of the test's own.
func New(t testing.TB) *Cluster {
	if Real() {
		return Connect(t, strings.Split(os.Getenv(BrokersVar), ","))
	}
	return NewFake(t)
}

// NewFake returns a kfake with three brokers.
func NewFake(t testing.TB, opts ...kfake.Opt) *Cluster {
	fake, err := kfake.NewCluster(append([]kfake.Opt{kfake.NumBrokers(3), kfake.GroupMinSessionTimeout(time.Second), ServerSession(6 * time.Second)}, opts...)...)
	require.NoError(t, err)
	t.Cleanup(fake.Close)
	c := Connect(t, fake.ListenAddrs())
	c.Fake = fake
	return c
}

// ServerSession sets kfake's session timeout for KIP-848, and a heartbeat to match.
func ServerSession(timeout time.Duration) kfake.Opt {
	return kfake.BrokerConfigs(map[string]string{
		"group.consumer.session.timeout.ms": fmt.Sprint(timeout.Milliseconds()), "group.consumer.heartbeat.interval.ms": fmt.Sprint(timeout.Milliseconds() / 12),
	})
}

// Connect returns the cluster at addrs.
func Connect(t testing.TB, addrs []string, opts ...kgo.Opt) *Cluster {
	c := &Cluster{Addrs: addrs, t: t}
	c.Client = c.NewClient(append(opts, kgo.ProducerBatchCompression(kgo.NoCompression()))...)
	c.Admin = kadm.NewClient(c.Client)
	return c
}

// Reconnect replaces the clients with ones that have no metadata cached.
func (c *Cluster) Reconnect() {
	fresh := Connect(c.t, c.Addrs)
	c.Client, c.Admin = fresh.Client, fresh.Admin
}

// NewClient returns a franz-go client that is closed with the test.
func (c *Cluster) NewClient(opts ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append([]kgo.Opt{
		kgo.SeedBrokers(c.Addrs...), kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerLinger(0),
		kgo.MetadataMinAge(50 * time.Millisecond), kgo.FetchMaxWait(200 * time.Millisecond), kgo.UnknownTopicRetries(-1),
	}, opts...)...)
	require.NoError(c.t, err)
	c.t.Cleanup(client.Close)
	return client
}

// Name returns a topic or group name that no other test has.
func Name() string { return "kq-" + strings.ToLower(rand.Text()[:12]) }

// CreateTopic creates a topic, with settings of the form "key=value", and waits
// until its partitions are served.
func CreateTopic(ctx context.Context, admin *kadm.Client, topic string, partitions int, settings ...string) error {
	ctx, cancel := context.WithTimeout(ctx, Patience)
	defer cancel()
	configs := map[string]*string{}
	for _, setting := range settings {
		key, value, _ := strings.Cut(setting, "=")
		configs[key] = &value
	}
	if _, err := admin.CreateTopic(ctx, int32(partitions), -1, configs, topic); err != nil {
		return err
	}
	for ctx.Err() == nil {
		if ends, err := admin.ListEndOffsets(ctx, topic); err == nil && ends.Error() == nil && len(ends[topic]) == partitions {
			return nil
		}
		time.Sleep(20 * time.Millisecond)
	}
	return fmt.Errorf("topic %s has no leaders: %w", topic, ctx.Err())
}

// Recreate creates a deleted topic, which was not empty, again with one partition. A broker
// learns of both changes after the controller, and until then would write to the old log.
func (c *Cluster) Recreate(topic string) {
	c.Reconnect()
	Until(c.t, "the topic is created again", func() bool { return CreateTopic(c.t.Context(), c.Admin, topic, 1) == nil })
	Until(c.t, "the broker has the new log", func() bool {
		ends, err := c.Admin.ListEndOffsets(c.t.Context(), topic)
		end, listed := ends.Lookup(topic, 0)
		return err == nil && listed && end.Err == nil && end.Offset == 0
	})
	c.Reconnect() // or the client might keep the old id
}

// Topic creates a topic with a new name.
func (c *Cluster) Topic(partitions int, settings ...string) string {
	name := Name()
	require.NoError(c.t, CreateTopic(c.t.Context(), c.Admin, name, partitions, settings...))
	return name
}

// Place creates a topic of one partition on the given brokers, led by the first.
func (c *Cluster) Place(topic string, replicas []int32, settings ...string) {
	if c.Fake != nil {
		require.NoError(c.t, c.Fake.CreateTopic(topic, 1, nil))
		require.NoError(c.t, c.Fake.MoveTopicPartition(topic, 0, replicas[0]))
		c.Fake.SetFollowers(topic, 0, replicas[1:])
		return
	}
	t := kmsg.CreateTopicsRequestTopic{Topic: topic, NumPartitions: -1, ReplicationFactor: -1, ReplicaAssignment: []kmsg.CreateTopicsRequestTopicReplicaAssignment{{Replicas: replicas}}}
	for _, setting := range settings {
		key, value, _ := strings.Cut(setting, "=")
		t.Configs = append(t.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: key, Value: &value})
	}
	response, err := (&kmsg.CreateTopicsRequest{Topics: []kmsg.CreateTopicsRequestTopic{t}, TimeoutMillis: 30_000}).RequestWith(c.t.Context(), c.Client)
	require.NoError(c.t, err)
	require.Zero(c.t, response.Topics[0].ErrorCode)
}

// Produce writes records and fills in their offsets.
func (c *Cluster) Produce(records ...*kgo.Record) {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	require.NoError(c.t, c.Client.ProduceSync(ctx, records...).FirstErr())
}

// Ends returns the high-water marks of a topic.
func (c *Cluster) Ends(topic string) map[int32]int64 {
	listed, err := c.Admin.ListEndOffsets(context.Background(), topic)
	require.NoError(c.t, err)
	require.NoError(c.t, listed.Error())
	ends := map[int32]int64{}
	listed.Each(func(o kadm.ListedOffset) { ends[o.Partition] = o.Offset })
	return ends
}

// Committed returns a group's offsets on a topic; none if the broker does not answer.
func (c *Cluster) Committed(group, topic string) map[int32]int64 {
	fetched, err := c.Admin.FetchOffsets(context.Background(), group)
	if err != nil { // a client keeps a coordinator that it cannot dial, however long that has been dead
		client := c.NewClient()
		defer client.Close()
		fetched, _ = kadm.NewClient(client).FetchOffsets(context.Background(), group)
	}
	offsets := map[int32]int64{}
	for partition, o := range fetched[topic] {
		if o.Err == nil && o.At >= 0 {
			offsets[partition] = o.At
		}
	}
	return offsets
}

// Read returns a topic's records, as franz-go reads them, partition by partition.
func (c *Cluster) Read(topic string, opts ...kgo.Opt) []*kgo.Record {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	ends := c.Ends(topic)
	client := c.NewClient(append(opts, kgo.ConsumeTopics(topic), kgo.KeepControlRecords())...)
	defer client.Close()
	partitions, next := make([][]*kgo.Record, len(ends)), map[int32]int64{}
	for partition, end := range ends {
		for next[partition] < end {
			fetches := client.PollFetches(ctx)
			require.NoError(c.t, fetches.Err())
			for _, r := range fetches.Records() {
				next[r.Partition] = r.Offset + 1
				if !r.Attrs.IsControl() {
					partitions[r.Partition] = append(partitions[r.Partition], r)
				}
			}
		}
	}
	return slices.Concat(partitions...)
}

// Until waits for a condition, which it checks on the test's goroutine.
func Until(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !condition(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}
