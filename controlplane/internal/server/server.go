// Package server is the replica's gRPC server: its limits, its check of each
// caller, health and reflection. Packages streams and inspect answer the calls.
package server

import (
	"context"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/mem"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/auth"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/feed"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/inspect"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/streams"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// maxRequestBytes is well above the largest report, and a list of buckets.
const maxRequestBytes = 256 << 10

// Server serves Feed, Inspect, Peer, health and reflection.
type Server struct {
	streams *streams.Service
	guard   *auth.Guard
	grpc    *grpc.Server
	health  *health.Server
}

// New returns a server that does nothing until Serve. With a nil guard, anyone may do anything.
func New(agents *streams.Service, inspection *inspect.Service, guard *auth.Guard, extra ...grpc.ServerOption) *Server {
	s := &Server{streams: agents, guard: guard, health: health.NewServer()}
	s.grpc = grpc.NewServer(append(extra,
		grpc.UnaryInterceptor(s.guardUnary),
		grpc.StreamInterceptor(s.guardStream),
		grpc.WaitForHandlers(true),
		grpc.MaxHeaderListSize(32<<10),
		grpc.ForceServerCodecV2(codec{encoding.GetCodecV2(proto.Name)}),
		grpc.MaxRecvMsgSize(maxRequestBytes),
		grpc.MaxConcurrentStreams(64),
		grpc.ConnectionTimeout(30*time.Second),
		// Agents say little, so fixed windows do; sizing them would cost a ping for each message.
		grpc.StaticStreamWindowSize(64<<10),
		grpc.StaticConnWindowSize(64<<10),
		grpc.ReadBufferSize(1<<10),
		// During a broadcast, nearly every stream holds one of these at once.
		grpc.WriteBufferSize(8<<10),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: 15 * time.Second, Timeout: 15 * time.Second, MaxConnectionIdle: 5 * time.Minute}),
	)...)
	pb.RegisterFeedServer(s.grpc, agents)
	pb.RegisterInspectServer(s.grpc, inspection)
	pb.RegisterPeerServer(s.grpc, inspection)
	healthpb.RegisterHealthServer(s.grpc, s.health)
	registerReflection(s.grpc)
	s.UpdateHealth()
	return s
}

// UpdateHealth makes the health service say whether this replica is worth moving to.
func (s *Server) UpdateHealth() {
	status := healthpb.HealthCheckResponse_NOT_SERVING
	if s.streams.CheckReady() == nil && !s.streams.Stale() {
		status = healthpb.HealthCheckResponse_SERVING
	}
	s.health.SetServingStatus("", status)
}

// Serve serves until ctx ends, and then lets the agents go. It returns once every call has ended.
func (s *Server) Serve(ctx context.Context, listener net.Listener) error {
	var running sync.WaitGroup
	defer running.Wait()
	defer s.grpc.Stop()
	ended := make(chan error, 1)
	running.Go(func() { ended <- s.grpc.Serve(listener) })
	for ticks := time.Tick(time.Second); ctx.Err() == nil; {
		select {
		case err := <-ended:
			return err
		case <-ticks:
			s.UpdateHealth()
		case <-ctx.Done():
		}
	}
	s.health.Shutdown()
	s.streams.Drain()
	// The calls that are still running get a second to end by themselves.
	running.Go(s.grpc.GracefulStop)
	select {
	case <-ended:
	case <-time.After(time.Second):
	}
	return nil
}

// codec is gRPC's protobuf codec, except that it sends a feed.Message as it is.
type codec struct{ encoding.CodecV2 }

func (c codec) Marshal(v any) (mem.BufferSlice, error) {
	if message, encoded := v.(feed.Message); encoded {
		return message, nil
	}
	return c.CodecV2.Marshal(v)
}
