package tap

import (
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// staleDelay stands for the long poll of a fetch that finds nothing.
const staleDelay = 100 * time.Millisecond

// Stale has one broker act as if it were cut off from the controller. It gives the metadata and the
// coordinator that were last seen, has nothing new for a fetch, and cannot store
// a commit. The zero value is ready, and a nil one does nothing.
type Stale struct {
	mu          sync.Mutex
	address     string
	until       time.Time
	metadata    *kmsg.MetadataResponse
	coordinator *kmsg.FindCoordinatorResponse
}

// Freeze cuts the broker at address off for d.
func (s *Stale) Freeze(address string, d time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.address, s.until = address, time.Now().Add(d)
}

func (s *Stale) remember(key kmsg.Key, request, response []byte) {
	if s == nil || key != kmsg.Metadata && key != kmsg.FindCoordinator {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Now().Before(s.until) {
		return
	}
	switch r := parseResponse(parse(request), response).(type) {
	case *kmsg.MetadataResponse:
		s.metadata = r
	case *kmsg.FindCoordinatorResponse:
		s.coordinator = r
	}
}

// answer returns what fills in the response, or nil if the broker is to answer itself.
func (s *Stale) answer(address string, key kmsg.Key, frame []byte) func(kmsg.Response) {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if address != s.address || !time.Now().Before(s.until) || s.metadata == nil || s.coordinator == nil {
		return nil
	}
	metadata, coordinator := *s.metadata, *s.coordinator
	switch key {
	case kmsg.Metadata:
		return func(r kmsg.Response) { *r.(*kmsg.MetadataResponse) = metadata }
	case kmsg.FindCoordinator:
		return func(r kmsg.Response) { *r.(*kmsg.FindCoordinatorResponse) = coordinator }
	case kmsg.Fetch:
		return func(kmsg.Response) {}
	case kmsg.OffsetCommit:
		return refusal(parse(frame).(*kmsg.OffsetCommitRequest), kerr.RequestTimedOut.Code)
	}
	return nil
}
