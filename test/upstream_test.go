package test

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/consumer"
	"github.com/segmentio/kafka-go/protocol/heartbeat"
	"github.com/segmentio/kafka-go/protocol/leavegroup"
	"github.com/segmentio/kafka-go/protocol/metadata"
	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch"
	"github.com/kqbatch/kqbatch/test/rig"
)

// These tests pin faults of kafka-go that the library works around. If one fails
// after an upgrade, upstream has mended it, and DESIGN.md is out of date.

func (w *world) reader(group string) *kafka.Reader {
	reader := kafka.NewReader(kafka.ReaderConfig{Brokers: w.Addrs, Topic: w.cfg.Topic, GroupID: group, MaxWait: 100 * time.Millisecond, HeartbeatInterval: 200 * time.Millisecond})
	w.t.Cleanup(func() { _ = reader.Close() })
	return reader
}

func TestUpstreamReaderDeliversMarkersAndAbortedRecordsAndLosesEmptyValues(t *testing.T) {
	w := newWorld(t, 1)
	w.transact(w.NewClient(kgo.TransactionalID(rig.Name())), 1, kgo.TryAbort)
	w.until("the marker is written", func() bool { return w.Ends(w.cfg.Topic)[0] == 2 })
	w.Produce(&kgo.Record{Topic: w.cfg.Topic, Value: []byte{}})
	reader := kafka.NewReader(kafka.ReaderConfig{Brokers: w.Addrs, Topic: w.cfg.Topic, IsolationLevel: kafka.ReadCommitted, MaxWait: 100 * time.Millisecond})
	defer reader.Close()
	var got batch
	for range 3 {
		ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
		m, err := reader.FetchMessage(ctx)
		cancel()
		require.NoError(t, err)
		got = append(got, m)
	}
	assert.Equal(t, []int64{0, 1, 2}, offsets(got))
	assert.Nil(t, got[2].Value)
}

func TestUpstreamReaderCommitsAnOldMessageInANewGeneration(t *testing.T) {
	w := newWorld(t, 1)
	w.Produce(w.records(0, 10)...)
	reader := w.reader(w.cfg.Group)
	old, err := reader.FetchMessage(t.Context())
	require.NoError(t, err)

	w.untapped(kqbatch.KafkaConfig{Brokers: w.Addrs, ClientID: "z"}) // the highest member id takes the partition
	w.commitReaches(10)
	require.NoError(t, reader.CommitMessages(t.Context(), old))
	assert.EqualValues(t, 1, w.committed())
}

func TestUpstreamMisreadsHeartbeatAndLeaveErrors(t *testing.T) {
	var beat heartbeat.Response
	require.NoError(t, protocol.Unmarshal((&kmsg.HeartbeatResponse{Version: 3, ErrorCode: 27}).AppendTo(nil), 3, &beat))
	assert.Zero(t, beat.ErrorCode)
	var leave leavegroup.Response
	require.NoError(t, protocol.Unmarshal((&kmsg.LeaveGroupResponse{Version: 3, ErrorCode: 25}).AppendTo(nil), 3, &leave))
	assert.Zero(t, leave.ErrorCode)
	assert.NotImplements(t, (*protocol.GroupMessage)(nil), &heartbeat.Request{}, "it is not routed to the coordinator")
	assert.EqualValues(t, 1, consumer.MaxVersionSupported, "other clients write subscriptions of version 3")
}

func TestUpstreamTransportAnswersMetadataFromItsCache(t *testing.T) {
	w := newWorld(t, 0)
	transport := &kafka.Transport{MetadataTTL: 10000 * time.Hour}
	defer transport.CloseIdleConnections()
	missing := func() bool {
		response, err := transport.RoundTrip(t.Context(), kafka.TCP(w.Addrs...), &metadata.Request{TopicNames: []string{w.cfg.Topic}})
		require.NoError(t, err)
		return response.(*metadata.Response).Topics[0].ErrorCode != 0
	}
	require.True(t, missing())
	require.NoError(t, rig.CreateTopic(t.Context(), w.Admin, w.cfg.Topic, 1))
	assert.True(t, missing())
}

func TestUpstreamWriterFailsABatchOfMessagesThatEachFit(t *testing.T) {
	w := newWorld(t, 1, "max.message.bytes=1000")
	transport := &kafka.Transport{}
	defer transport.CloseIdleConnections()
	writer := &kafka.Writer{Addr: kafka.TCP(w.Addrs...), Topic: w.cfg.Topic, RequiredAcks: kafka.RequireAll, BatchSize: 2, Transport: transport}
	defer writer.Close()
	m := kafka.Message{Value: make([]byte, 600)}
	assert.ErrorContains(t, writer.WriteMessages(t.Context(), m, m), "Message Size Too Large")
}

func TestUpstreamFetchDoesNotSayWhereABatchWithoutRecordsEnds(t *testing.T) {
	w := newWorld(t, 1)
	w.transact(w.NewClient(kgo.TransactionalID(rig.Name())), 1, kgo.TryCommit)
	w.until("the marker is written", func() bool { return w.Ends(w.cfg.Topic)[0] == 2 })
	transport := &kafka.Transport{}
	defer transport.CloseIdleConnections()
	client := &kafka.Client{Addr: kafka.TCP(w.Addrs...), Transport: transport}
	response, err := client.Fetch(t.Context(), &kafka.FetchRequest{Topic: w.cfg.Topic, Offset: 1, MaxBytes: 1 << 20, MaxWait: time.Second})
	require.NoError(t, err)
	_, err = response.Records.ReadRecord()
	require.ErrorIs(t, err, io.EOF)
	assert.EqualValues(t, 2, response.HighWatermark, "the next fetch would be at offset 1 again")
}

// A deadlineConn notes the deadline that is in force at a SASL handshake.
type deadlineConn struct {
	net.Conn
	deadline  time.Time
	handshake *list[time.Time]
}

func (c *deadlineConn) SetDeadline(t time.Time) error { c.deadline = t; return c.Conn.SetDeadline(t) }

func (c *deadlineConn) Write(p []byte) (int, error) {
	if isHandshake(p) {
		c.handshake.add(c.deadline)
	}
	return c.Conn.Write(p)
}

func TestUpstreamTransportLogsInWithoutADeadline(t *testing.T) {
	_, cfg, _ := secureWorld(t)
	var deadlines list[time.Time]
	transport := &kafka.Transport{
		SASL: plain.Mechanism{Username: rig.User, Password: rig.Password},
		Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := (&tls.Dialer{Config: cfg.TLS}).DialContext(ctx, network, address)
			return &deadlineConn{Conn: conn, handshake: &deadlines}, err
		},
	}
	defer transport.CloseIdleConnections()
	_, err := transport.RoundTrip(t.Context(), kafka.TCP(cfg.Brokers...), &metadata.Request{})
	require.NoError(t, err)
	assert.Zero(t, deadlines.all()[0])
}
