package server

import (
	"context"
	"strings"

	"google.golang.org/grpc"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/auth"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// allow guards every method, so that one added later is closed by default.
func (s *Server) allow(ctx context.Context, method string) error {
	switch {
	case strings.HasPrefix(method, "/grpc.health.") || strings.HasPrefix(method, "/grpc.reflection."):
		return nil
	case method == pb.Feed_Watch_FullMethodName:
		return nil // Watch checks the token itself, because it needs the node in it
	case method == pb.Inspect_Probe_FullMethodName:
		return s.guard.Allow(ctx, auth.GRPCCaller(ctx), auth.Probe)
	case strings.HasPrefix(method, "/"+pb.Inspect_ServiceDesc.ServiceName+"/"):
		return s.guard.Allow(ctx, auth.GRPCCaller(ctx), auth.Inspect)
	}
	return s.guard.Allow(ctx, auth.GRPCCaller(ctx), auth.Peer)
}

func (s *Server) guardUnary(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if err := s.allow(ctx, info.FullMethod); err != nil {
		return nil, err
	}
	return handler(ctx, request)
}

func (s *Server) guardStream(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if err := s.allow(stream.Context(), info.FullMethod); err != nil {
		return err
	}
	return handler(service, stream)
}
