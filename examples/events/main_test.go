package main

import (
	"testing"

	"github.com/kqbatch/kqbatch/kqtest"
	"github.com/segmentio/kafka-go"
)

func TestOnlyBadJSONIsGivenUpOn(t *testing.T) {
	result := kqtest.Run(t, cfg, write, []kafka.Message{{Value: []byte(`{"user":"ada"}`)}, {Value: []byte(`{"user"`)}})
	if len(result.Failed) != 1 || result.Failed[0].Message.Offset != 1 {
		t.Errorf("gave up on %v", result.Failed)
	}
}
