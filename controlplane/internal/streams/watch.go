package streams

import (
	"context"
	"math/rand/v2"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/auth"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	helloTimeout = 10 * time.Second
	// readyTimeout is how long an agent is held for a replica that is starting.
	readyTimeout  = time.Second
	maxLabelBytes = 128
)

// Watch admits an agent, and serves it until one of them has reason to stop.
func (s *Service) Watch(stream pb.Feed_WatchServer) error {
	node, err := s.Guard.Agent(stream.Context(), auth.GRPCCaller(stream.Context()))
	if err != nil {
		return s.refuse(refusedToken, status.Code(err), "%s", status.Convert(err).Message())
	}
	defer s.admitted.Add(-1)
	if s.admitted.Add(1) > int64(s.MaxStreams) {
		return s.refuse(refusedFull, codes.ResourceExhausted, "this replica serves its limit of %d agents (--max-streams)", s.MaxStreams)
	}
	hello, err := s.receiveHello(stream)
	if err != nil {
		return err
	}
	if node != "" && node != hello.GetNode() {
		return s.refuse(refusedToken, codes.PermissionDenied, "the token is bound to node %q, and the agent says it is %q", node, hello.GetNode())
	}
	held, err := state.ParseDigests(hello.GetDigests())
	if err != nil {
		return s.refuse(refusedInvalid, codes.InvalidArgument, "hello: %v", err)
	}
	select {
	case <-s.ready:
	case <-time.After(readyTimeout):
	}
	if err := s.CheckReady(); err != nil {
		return s.refuse(refusedUnready, status.Code(err), "%s", status.Convert(err).Message())
	}
	if err := s.checkCluster(hello); err != nil {
		return err
	}

	ctx, end := context.WithCancelCause(stream.Context())
	defer end(nil)
	session := s.newSession(stream, hello, held, end)
	s.Spawn(func(context.Context) { end(session.receive(ctx)) })
	s.Spawn(func(context.Context) {
		defer session.close()
		end(session.serve(ctx, held))
	})
	// A send to an agent that has stopped reading blocks until this handler returns,
	// which is why the handler itself never sends.
	err = s.awaitEnd(ctx)
	s.Log.Debug("A stream ended", zap.String("node", hello.GetNode()), zap.Error(err))
	return err
}

// checkCluster refuses an agent that would refuse this replica's view. That
// spares sending the view, and lets the fleet's status name the node.
func (s *Service) checkCluster(hello *pb.Hello) error {
	err := s.Feed.Stack(hello.GetNode(), state.Unnamed).CheckCluster(hello.GetCluster())
	if err == nil {
		return nil
	}
	if first := s.Fleet.Refuse(hello); first {
		s.Log.Error("Refusing a node whose rules are another cluster's; see \"Another cluster\" in the runbook", zap.String("node", hello.GetNode()))
	}
	return s.refuse(refusedCluster, codes.NotFound, "%v", err)
}

// awaitEnd returns why a stream is over. Streams end with age so that tokens are
// checked again, and so that agents spread over the replicas.
func (s *Service) awaitEnd(ctx context.Context) error {
	half := s.MaxStreamAge / 2
	for left := half + rand.N(half); pause.For(ctx, left); left = time.Second + rand.N(half) {
		// Without the API server the agent's token could not be checked on its return.
		if s.Source.ContactAge() < store.StaleAfter/2 {
			return status.Error(codes.Aborted, "the stream has reached its age limit")
		}
	}
	return context.Cause(ctx)
}

func (s *Service) refuse(reason refusal, code codes.Code, format string, args ...any) error {
	s.metrics.refusals.WithLabelValues(string(reason)).Inc()
	return status.Errorf(code, format, args...)
}

func (s *Service) receiveHello(stream pb.Feed_WatchServer) (*pb.Hello, error) {
	var first *pb.WatchRequest
	received := make(chan error, 1)
	s.Spawn(func(context.Context) {
		var err error
		first, err = stream.Recv()
		received <- err
	})
	select {
	case err := <-received:
		if err != nil {
			return nil, err
		}
	case <-time.After(helloTimeout):
		return nil, s.refuse(refusedInvalid, codes.DeadlineExceeded, "no hello within %s", helloTimeout)
	}
	hello := first.GetHello()
	if hello == nil {
		return nil, s.refuse(refusedInvalid, codes.InvalidArgument, "the first message must be a hello")
	}
	if problems := validation.IsDNS1123Subdomain(hello.GetNode()); len(problems) > 0 {
		return nil, s.refuse(refusedInvalid, codes.InvalidArgument, "hello: node %.300q: %s", hello.GetNode(), problems[0])
	}
	if len(hello.GetMode()) > maxLabelBytes || len(hello.GetVersion()) > maxLabelBytes {
		return nil, s.refuse(refusedInvalid, codes.InvalidArgument, "hello: mode and version are limited to %d bytes", maxLabelBytes)
	}
	return hello, nil
}
