package group

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kqbatch/kqbatch/internal/cluster"
)

// askCoordinator sends a call to the group's coordinator. code finds the response's error.
func askCoordinator[T kmsg.Response](ctx context.Context, m *Member, pool *cluster.ConnPool, call cluster.Call, code func(T) int16) (response T, err error) {
	call.Broker, err = m.findCoordinator(ctx)
	if err != nil {
		return response, err
	}
	response, err = cluster.Do[T](ctx, pool, call)
	if err != nil {
		m.coordinator.Store(cluster.AnyBroker)
		return response, err
	}
	err = cluster.Err(code(response))
	if err == nil {
		return response, nil
	}
	if errors.Is(err, kafka.NotCoordinatorForGroup) || errors.Is(err, kafka.GroupCoordinatorNotAvailable) {
		m.coordinator.Store(cluster.AnyBroker)
	}
	return response, fmt.Errorf("%s request: %w", kmsg.NameForKey(call.Request.Key()), err)
}

// awaitCoordinator is ask for a request that the coordinator holds until the group's other members are ready.
// From here that looks like a connection that has gone silent, so the request is sent again on a
// new one, at growing intervals. The coordinator lets the second take the place of the first.
func awaitCoordinator[T kmsg.Response](ctx context.Context, m *Member, request func() kmsg.Request, code func(T) int16) (T, error) {
	deadline := time.Now().Add(m.cfg.RebalanceTimeout)
	for wait := time.Duration(0); ; wait = 2*wait + m.client.Timeout() {
		call := cluster.Call{Request: request(), Wait: min(wait, max(time.Until(deadline), 0))}
		response, err := askCoordinator(ctx, m, m.membership, call, code)
		if !cluster.TimedOut(err) || ctx.Err() != nil || time.Now().After(deadline) {
			return response, err
		}
	}
}

func (m *Member) findCoordinator(ctx context.Context) (int32, error) {
	if broker := m.coordinator.Load(); broker != cluster.AnyBroker {
		return broker, nil
	}
	return m.locateCoordinator(ctx)
}

// locateCoordinator asks, whether or not the coordinator is known.
func (m *Member) locateCoordinator(ctx context.Context) (int32, error) {
	call := cluster.Call{Broker: cluster.AnyBroker, Request: &kmsg.FindCoordinatorRequest{CoordinatorKey: m.cfg.Group}}
	found, err := cluster.Do[*kmsg.FindCoordinatorResponse](ctx, m.client.ConnPool, call)
	if err != nil {
		return 0, err
	}
	if err := cluster.Err(found.ErrorCode); err != nil {
		return 0, fmt.Errorf("FindCoordinator request: %w", err)
	}
	m.client.Locate(found.NodeID, found.Host, found.Port)
	m.coordinator.Store(found.NodeID)
	return found.NodeID, nil
}
