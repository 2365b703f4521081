// Package streams serves the agents. It admits each one, brings it up to date,
// sends it the feed's bytes, and passes its reports on to the fleet. It decides
// nothing about what a node forwards.
package streams

import (
	"cmp"
	"context"
	"math"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/auth"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/drain"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/events"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/feed"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/fleet"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/history"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
	"github.com/switchyard-proxy/switchyard/internal/program"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// maxDrainTime bounds the time over which a stopping replica lets agents go.
	maxDrainTime = 5 * time.Second
	drainPace    = time.Millisecond
)

var errNotReady = status.Error(codes.Unavailable, "this replica is starting or stopping")

// Options are the parts and limits of a Service.
type Options struct {
	Replica string
	Source  store.Source
	Store   *store.Store
	Feed    *feed.Feed
	Fleet   *fleet.Fleet
	Drains  *drain.Service
	Events  *events.Recorder
	History *history.History
	Guard   *auth.Guard // nil if anyone may connect
	Spawn   fleet.Spawn

	MaxStreams   int
	MaxStreamAge time.Duration
	Cores        int // 0 for all

	Log     *zap.Logger
	Metrics prometheus.Registerer
}

// Service is the gRPC service Feed.
type Service struct {
	pb.UnimplementedFeedServer
	Options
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

// New returns a service that refuses agents until Ready is called.
func New(options Options) *Service {
	cores := min(cmp.Or(options.Cores, math.MaxInt), runtime.GOMAXPROCS(0))
	return &Service{
		Options: options, metrics: newMetrics(options.Metrics), ready: make(chan struct{}),
		transfers: make(chan struct{}, maxTransfers), rounds: newRounds(cores, options.Fleet.Streams, processCPU),
	}
}

// Pace gives the streams their turns until ctx ends. After that they send without waiting.
func (s *Service) Pace(ctx context.Context) { s.rounds.pace(ctx) }

// Ready says that the feed has its first complete revision. It is called once.
func (s *Service) Ready() { close(s.ready) }

// CheckReady fails, with a gRPC status, while the replica has no view yet or is stopping.
func (s *Service) CheckReady() error {
	select {
	case <-s.ready:
		if !s.draining.Load() {
			return nil
		}
	default:
	}
	return errNotReady
}

// Stale reports whether the replica has lost contact with the API server.
func (s *Service) Stale() bool { return s.Source.ContactAge() > store.StaleAfter }

// Status returns the replica's state, as the fleet shows it.
func (s *Service) Status() *pb.ReplicaStatus {
	status := &pb.ReplicaStatus{
		State: pb.ReplicaState_REPLICA_STATE_SERVING, Version: program.Version(),
		Services: uint32(s.Feed.Stats().Services), ContactAge: durationpb.New(s.Source.ContactAge()),
	}
	if s.CheckReady() != nil {
		status.State = pb.ReplicaState_REPLICA_STATE_NOT_READY
	} else if s.Stale() {
		status.State = pb.ReplicaState_REPLICA_STATE_STALE
	}
	return status
}

// SetReplicas gives the addresses that agents are told of, and reports whether they are new.
func (s *Service) SetReplicas(addresses []string) (changed bool) {
	current := s.replicas.Load()
	if len(addresses) == 0 || (current != nil && slices.Equal(current.addresses, addresses)) {
		return false
	}
	s.replicas.Store(&replicaList{addresses, feed.Encode(&pb.WatchResponse{Replicas: addresses})})
	return true
}

// Drain refuses new agents, and lets the others go at a pace that the other replicas can take.
func (s *Service) Drain() {
	s.draining.Store(true)
	streams, next := s.Fleet.Connected(), time.Now()
	for _, stream := range streams {
		time.Sleep(time.Until(next))
		next = next.Add(min(drainPace, maxDrainTime/time.Duration(len(streams))))
		stream.Dismiss("this replica is stopping")
	}
}
