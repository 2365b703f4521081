// Package inspect answers people's questions about the fleet, and the calls that
// replicas make to each other for those answers. It changes no view, and checks
// no credentials: package server does that first.
package inspect

import (
	"context"
	"sync/atomic"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/barrier"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/drain"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/feed"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/fleet"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/guard"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/history"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/streams"
	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Service is the gRPC services Inspect and Peer.
type Service struct {
	pb.UnimplementedInspectServer
	pb.UnimplementedPeerServer

	Replica string
	Store   *store.Store
	Feed    *feed.Feed
	Fleet   *fleet.Fleet
	Peers   *fleet.Peers
	Streams *streams.Service
	Barrier *barrier.Service
	Drains  *drain.Service
	Guard   *guard.Guard
	Past    *history.History
	// Problems returns what is wrong with a Service, as its Events say.
	Problems func(state.Name) []objects.Problem

	listing atomic.Pointer[fleet.Status]
}

// Wait returns once a Service is in every node's kernel, or the time is up.
func (s *Service) Wait(ctx context.Context, request *pb.WaitRequest) (*pb.WaitResponse, error) {
	return s.Barrier.Wait(ctx, request)
}
