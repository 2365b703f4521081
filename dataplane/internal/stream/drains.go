package stream

import (
	"context"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// drainsGap keeps a node that stops all its pods within a replica's limit on messages.
const drainsGap = 50 * time.Millisecond

// handleDrains passes a replica's answers on, and starts asking once the replica can answer.
func (s *session) handleDrains(ctx context.Context, response *pb.WatchResponse) {
	s.capability = max(s.capability, response.GetWelcome().GetCapability())
	able := s.served && s.capability >= state.DrainCapability
	if able && !s.askingDrains {
		s.askingDrains = true
		s.background.Go(func() { s.askDrains(ctx) })
	}
	// A stale replica would not learn that a pod has been deleted.
	s.Drains.SetAnswerable(able && s.stopSearch == nil)
	for _, drained := range response.GetDrained() {
		s.Drains.Drained(drained)
	}
}

func (s *session) askDrains(ctx context.Context) {
	for first := true; ; first = false {
		if waiting := s.Drains.Waiting(); !first || len(waiting.GetAddresses()) > 0 {
			s.enqueue(ctx, &pb.WatchRequest{Kind: &pb.WatchRequest_Draining{Draining: waiting}})
		}
		if !pause.For(ctx, drainsGap) {
			return
		}
		select {
		case <-s.Drains.Changed():
		case <-ctx.Done():
			return
		}
	}
}
