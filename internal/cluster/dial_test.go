package cluster

import (
	"context"
	"net"
	"testing"

	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/stretchr/testify/assert"
)

func TestAPlainLoginGoesToNoOtherHostThatTheMetadataNames(t *testing.T) {
	cfg := Config{SASL: plain.Mechanism{}, Dial: func(context.Context, string, string) (net.Conn, error) { return nil, net.ErrClosed }}
	_, err := cfg.dial(t.Context(), "tcp", "kafka.invalid:9092")
	assert.ErrorContains(t, err, "AllowPlaintextLogin")
}
