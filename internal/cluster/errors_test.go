package cluster

import (
	"testing"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
)

func TestACodeThatKafkaGoDoesNotKnowHasItsName(t *testing.T) {
	assert.ErrorContains(t, Err(110), "[110] FENCED_MEMBER_EPOCH")
	assert.ErrorIs(t, Err(110), kafka.Error(110))
	assert.Equal(t, kafka.Error(30_000), Err(30_000))
}
