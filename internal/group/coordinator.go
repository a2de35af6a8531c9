package group

import (
	"context"
	"errors"
	"fmt"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol/findcoordinator"

	"github.com/kqbatch/kqbatch/internal/cluster"
)

// An ack is the start of a Heartbeat or LeaveGroup response. kafka-go's types
// have these two fields the wrong way round, which hides every error.
type ack struct {
	ThrottleMs int32 `kafka:"min=v1,max=v3"`
	ErrorCode  int16 `kafka:"min=v0,max=v3"`
}

func (a ack) code() int16 { return a.ErrorCode }

// ask sends a call to the group's coordinator. code finds the response's error.
func ask[T any](ctx context.Context, m *Member, call cluster.Call, code func(T) int16) (response T, err error) {
	if call.Broker, err = m.findCoordinator(ctx); err != nil {
		return response, err
	}
	if response, err = cluster.Do[T](ctx, m.client, call); err != nil {
		m.coordinator.Store(cluster.AnyBroker)
		return response, err
	}
	if err = cluster.Err(code(response)); err == nil {
		return response, nil
	}
	if errors.Is(err, kafka.NotCoordinatorForGroup) || errors.Is(err, kafka.GroupCoordinatorNotAvailable) {
		m.coordinator.Store(cluster.AnyBroker)
	}
	return response, fmt.Errorf("%v request: %w", call.Request.ApiKey(), err)
}

func (m *Member) findCoordinator(ctx context.Context) (int32, error) {
	if broker := m.coordinator.Load(); broker != cluster.AnyBroker {
		return broker, nil
	}
	call := cluster.Call{Broker: cluster.AnyBroker, Request: &findcoordinator.Request{Key: m.cfg.Group}}
	found, err := cluster.Do[findcoordinator.Response](ctx, m.client, call)
	if err != nil {
		return 0, err
	}
	if err := cluster.Err(found.ErrorCode); err != nil {
		return 0, fmt.Errorf("FindCoordinator request: %w", err)
	}
	m.coordinator.Store(found.NodeID)
	return found.NodeID, nil
}
