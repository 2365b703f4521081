package inspect

import (
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/fleet"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/verdict"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	probedNodes  = 3
	maxProbeOnly = 16
	probeTimeout = 10 * time.Second
)

// Probe has one node, or a few that are drawn, open connections to a Service.
func (s *Service) Probe(ctx context.Context, request *pb.ProbeRequest) (*pb.ProbeResponse, error) {
	fleetStatus, nodes, err := s.named(ctx, slices.DeleteFunc([]string{request.GetNode()}, func(name string) bool { return name == "" }))
	switch {
	case err != nil:
		return nil, err
	case len(request.GetOnly()) > maxProbeOnly:
		return nil, status.Errorf(codes.InvalidArgument, "only has %d addresses, and the limit is %d", len(request.GetOnly()), maxProbeOnly)
	case s.Store.Service(state.Name(request.GetService())) == nil:
		return nil, errNoService(state.Name(request.GetService()))
	case len(nodes) == 0:
		nodes = sample(slices.DeleteFunc(slices.Clone(fleetStatus.Nodes), func(n *pb.NodeStatus) bool { return verdict.OnKubeProxy(n) || !connected(n) }), probedNodes)
	}
	response := &pb.ProbeResponse{Nodes: make([]*pb.NodeProbe, len(nodes))}
	var probes sync.WaitGroup
	for i, node := range nodes {
		probes.Go(func() {
			response.Nodes[i] = s.probe(ctx, fleetStatus, node, request)
			response.Nodes[i].Node = node.GetName()
		})
	}
	probes.Wait()
	return response, nil
}

func (s *Service) probe(ctx context.Context, fleetStatus fleet.Status, node *pb.NodeStatus, request *pb.ProbeRequest) *pb.NodeProbe {
	if !connected(node) {
		return &pb.NodeProbe{Error: fleet.WhyUnconfirmed(node)}
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	response, err := s.askWherever(ctx, fleetStatus, &pb.AskRequest{Node: node.GetName(), Question: &pb.Question{Probe: request}})
	switch probe := response.GetAnswer().GetProbe(); {
	case status.Code(err) == codes.Unimplemented || (err == nil && probe == nil):
		return &pb.NodeProbe{Error: "its agent or its replica is too old to probe"}
	case err != nil:
		return &pb.NodeProbe{Error: "its agent has not answered: " + status.Convert(err).Message()}
	default:
		return probe
	}
}
