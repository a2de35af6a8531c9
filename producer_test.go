package kqbatch

import (
	"context"
	"net"
	"testing"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/semaphore"
)

func TestThePushQueueIsBounded(t *testing.T) {
	refuse := make(chan struct{})
	p := NewKafka(KafkaConfig{Brokers: []string{"127.0.0.1:1"}, Dial: func(context.Context, string, string) (net.Conn, error) {
		<-refuse
		return nil, kafka.SASLAuthenticationFailed
	}}).NewProducer("t")
	p.room = semaphore.NewWeighted(5 * pushed{value: []byte("1")}.weight())
	expired, cancel := context.WithCancel(context.Background())
	cancel()
	for range 5 {
		require.NoError(t, p.Push(expired, 1))
	}
	require.ErrorContains(t, p.Push(expired, 1), "the queue is full")

	close(refuse)
	assert.ErrorContains(t, p.Close(), "5 pushed messages were not delivered")
}
