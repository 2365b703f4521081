// Package server is the control plane's gRPC services. It moves the feed's
// bytes to agents and their reports to the fleet, and decides nothing about
// what a node forwards.
package server

import (
	"context"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/auth"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/events"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/feed"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/fleet"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/source"
	"github.com/switchyard-proxy/switchyard/internal/program"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// maxRequestBytes is well above the largest report, and a list of buckets.
	maxRequestBytes = 256 << 10
	// maxDrainTime bounds the time over which a stopping replica lets agents go.
	maxDrainTime = 5 * time.Second
	drainPace    = time.Millisecond
)

// Source is what the server needs to know of where records come from.
type Source interface {
	// ContactAge returns how long ago the records were last known to be current.
	ContactAge() time.Duration
	// CatchUp returns nil once the feed is no older than versions.
	CatchUp(ctx context.Context, versions state.Versions) error
	// Read reads one Service consistently, and Reflect returns nil once the feed includes that.
	Read(ctx context.Context, service state.Name) (source.Reading, error)
	Reflect(ctx context.Context, reading source.Reading) error
}

// Options are a Server's parts and limits.
type Options struct {
	Replica string
	Source  Source
	Store   *source.Store
	Feed    *feed.Feed
	Fleet   *fleet.Fleet
	Events  *events.Recorder

	// Guard is nil if anyone may do anything.
	Guard *auth.Guard
	// PeerDialOptions returns the credentials for a call to another replica.
	PeerDialOptions func() ([]grpc.DialOption, error)

	MaxStreams   int
	MaxStreamAge time.Duration

	Log     *zap.Logger
	Metrics prometheus.Registerer
}

// Server serves Feed, Inspect, Peer, health and reflection.
type Server struct {
	Options
	grpc    *grpc.Server
	health  *health.Server
	peers   *fleet.Peers
	metrics metrics

	admitted  atomic.Int64
	transfers chan struct{} // a slot for each snapshot being sent
	rounds    *rounds
	replicas  atomic.Pointer[replicaList]
	ready     chan struct{} // closed by the first revision
	draining  atomic.Bool
}

// replicaList is the replicas' addresses, and the message that names them.
type replicaList struct {
	addresses []string
	message   feed.Message
}

// New returns a server that serves no view until Ready is called.
func New(options Options, extra ...grpc.ServerOption) *Server {
	s := &Server{
		Options: options, health: health.NewServer(), metrics: newMetrics(options.Metrics),
		transfers: make(chan struct{}, maxTransfers), rounds: newRounds(options.Fleet.Streams, processCPU), ready: make(chan struct{}),
	}
	s.peers = fleet.NewPeers(options.Fleet, s.describe, options.PeerDialOptions)
	options.Metrics.MustRegister(s.peers)
	s.grpc = grpc.NewServer(append(extra,
		grpc.UnaryInterceptor(s.guardUnary),
		grpc.StreamInterceptor(s.guardStream),
		grpc.MaxHeaderListSize(32<<10),
		grpc.ForceServerCodecV2(newCodec()),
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
	pb.RegisterFeedServer(s.grpc, feedService{Server: s})
	pb.RegisterInspectServer(s.grpc, s.Inspect())
	pb.RegisterPeerServer(s.grpc, peerService{Server: s})
	healthpb.RegisterHealthServer(s.grpc, s.health)
	registerReflection(s.grpc)
	s.health.SetServingStatus("", healthpb.HealthCheckResponse_NOT_SERVING)
	return s
}

// Inspect returns the Inspect service, unguarded.
func (s *Server) Inspect() pb.InspectServer { return inspectService{Server: s} }

// Ready says that the feed has its first complete revision. It is called once.
func (s *Server) Ready() {
	close(s.ready)
	s.updateHealth()
}

// IsReady reports whether the server has a view to serve, and is not stopping.
func (s *Server) IsReady() bool {
	select {
	case <-s.ready:
		return !s.draining.Load()
	default:
		return false
	}
}

func (s *Server) stale() bool { return s.Source.ContactAge() > source.StaleAfter }

func (s *Server) describe() *pb.ReplicaStatus {
	status := &pb.ReplicaStatus{
		State: pb.ReplicaState_REPLICA_STATE_SERVING, Version: program.Version(),
		Services: uint32(s.Feed.Stats().Services), ContactAge: durationpb.New(s.Source.ContactAge()),
	}
	if !s.IsReady() {
		status.State = pb.ReplicaState_REPLICA_STATE_NOT_READY
	} else if s.stale() {
		status.State = pb.ReplicaState_REPLICA_STATE_STALE
	}
	return status
}

// updateHealth makes the health service say whether this replica is worth moving to.
func (s *Server) updateHealth() {
	status := healthpb.HealthCheckResponse_NOT_SERVING
	if s.IsReady() && !s.stale() {
		status = healthpb.HealthCheckResponse_SERVING
	}
	s.health.SetServingStatus("", status)
}

// SetReplicas gives the addresses that agents are told of.
func (s *Server) SetReplicas(addresses []string) {
	if current := s.replicas.Load(); len(addresses) > 0 && (current == nil || !slices.Equal(current.addresses, addresses)) {
		s.peers.Set(addresses)
		s.replicas.Store(&replicaList{addresses, feed.Encode(&pb.WatchResponse{Replicas: addresses})})
	}
}

// SetWanted says how many replicas a Deployment wants; 0 if that is not known.
func (s *Server) SetWanted(deployment state.Name, wanted int) { s.peers.SetWanted(deployment, wanted) }

// Serve serves until ctx ends, and then lets its agents go at a pace that the
// other replicas can take.
func (s *Server) Serve(ctx context.Context, listener net.Listener) error {
	failed := make(chan error, 1)
	go func() { failed <- s.grpc.Serve(listener) }()
	go s.peers.Oversee(ctx)
	go s.rounds.deal(ctx)
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for {
		select {
		case err := <-failed:
			s.grpc.Stop()
			return err
		case <-ticker.C:
			s.updateHealth()
		case <-ctx.Done():
			s.drain()
			return nil
		}
	}
}

func (s *Server) drain() {
	s.draining.Store(true)
	s.health.Shutdown()
	streams, next := s.Fleet.Connected(), time.Now()
	for _, stream := range streams {
		time.Sleep(time.Until(next))
		next = next.Add(min(drainPace, maxDrainTime/time.Duration(len(streams))))
		stream.Dismiss("this replica is stopping")
	}
	defer time.AfterFunc(time.Second, s.grpc.Stop).Stop()
	s.grpc.GracefulStop()
}
