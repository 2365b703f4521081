package streams

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/feed"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// maxTransfers is how many snapshots are sent at once; each takes a slot. In a storm of
	// reconnections it is better that some finish soon than that all finish late.
	maxTransfers = 32
	// slotHold is how long a slow agent can keep others waiting for its slot.
	slotHold       = time.Second
	catchUpTimeout = time.Minute
	bucketsTimeout = time.Minute
)

// resume brings the agent to the newest revision, sending only what it lacks.
// held is nil if the agent's digests are not known.
func (s *session) resume(ctx context.Context, held *state.Digests) error {
	snapshot := s.Snapshot()
	// If the views are equal their versions do not matter: a replica that listed later
	// has higher versions for the very same objects.
	if held != nil && *held == snapshot.Digests && !s.hello.GetOutdated() {
		s.service.metrics.resumedEqual.Inc()
		return s.sendUpdate(snapshot.Update(feed.Holdings{Digests: held}))
	}
	versions := s.agentVersions
	if err := s.waitFor(ctx, func(ctx context.Context) error { return s.catchUp(ctx, versions) }); err != nil {
		return err
	}
	s.agentVersions = state.Versions{}

	ctx, freeSlot := context.WithCancel(ctx)
	defer freeSlot()
	if err := s.waitFor(ctx, s.service.takeSlot); err != nil {
		return err
	}
	snapshot = s.Snapshot()
	holdings := feed.Holdings{Digests: held}
	if levels := snapshot.ToCompare(held); len(levels) > 0 {
		if err := s.askForSums(ctx, levels, &holdings); err != nil {
			return err
		}
	}
	if held != nil && held[state.Cluster] == (state.Digest{}) {
		s.service.metrics.resumedWhole.Inc()
	} else {
		s.service.metrics.resumedPartly.Inc()
	}
	return s.sendUpdate(snapshot.Update(holdings))
}

// catchUp waits until this replica is no older than what the agent has seen.
func (s *session) catchUp(ctx context.Context, versions state.Versions) error {
	ctx, cancel := context.WithTimeout(ctx, catchUpTimeout)
	defer cancel()
	ctx, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	s.service.Spawn(func(context.Context) {
		for pause.For(ctx, time.Second) && !s.service.Stale() {
		}
		giveUp(errors.New("it has lost the API server"))
	})
	if err := s.service.Source.CatchUp(ctx, s.hello.GetNode(), versions); err != nil {
		return s.service.refuse(refusedBehind, codes.FailedPrecondition, "this replica is behind the agent and cannot catch up: %v", cmp.Or(context.Cause(ctx), err))
	}
	return nil
}

// takeSlot waits for a transfer slot, which is held until ctx ends or its time is up.
func (s *Service) takeSlot(ctx context.Context) error {
	select {
	case s.transfers <- struct{}{}:
		release := sync.OnceFunc(func() { <-s.transfers })
		context.AfterFunc(ctx, release)
		time.AfterFunc(slotHold, release)
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (s *session) askForSums(ctx context.Context, levels []state.Level, holdings *feed.Holdings) error {
	question := &pb.WatchResponse{}
	for _, level := range levels {
		question.WantBuckets = append(question.WantBuckets, level.Proto())
	}
	if err := s.send(feed.Encode(question)); err != nil {
		return err
	}
	var answer *pb.Buckets
	if err := s.waitFor(ctx, func(ctx context.Context) error {
		select {
		case answer = <-s.buckets:
			return nil
		case <-time.After(bucketsTimeout):
			return status.Errorf(codes.DeadlineExceeded, "no buckets within %s", bucketsTimeout)
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}); err != nil {
		return err
	}
	for _, layer := range answer.GetLayers() {
		if level, err := state.ParseLevel(layer.GetLayer()); err == nil {
			holdings.Sums[level] = layer.GetSums()
		}
	}
	return nil
}

// waitFor runs wait, and keeps heartbeats going until it returns.
func (s *session) waitFor(ctx context.Context, wait func(context.Context) error) error {
	done := make(chan error, 1)
	s.service.Spawn(func(context.Context) { done <- wait(ctx) })
	for {
		select {
		case err := <-done:
			return err
		case <-s.heartbeat.C:
			if err := s.sendHeartbeat(); err != nil {
				return err
			}
		}
	}
}
