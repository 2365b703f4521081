package inspect

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/explain"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/fleet"
	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// maxClaimants bounds the Services explained for one address.
	maxClaimants = 5
	// readTimeout allows for iptables, which takes seconds to list a large table.
	readTimeout = 20 * time.Second
)

// Explain explains a Service, or whichever claim an address, on one node.
func (s *Service) Explain(ctx context.Context, request *pb.ExplainRequest) (*pb.ExplainResponse, error) {
	if err := s.Streams.CheckReady(); err != nil {
		return nil, err
	}
	node := request.GetNode()
	s.Peers.Refresh(ctx)
	fleetStatus := s.Peers.Status()
	nodeStatus, object := fleetStatus.Node(node), s.Store.Node(node)
	if nodeStatus == nil && object == nil {
		return nil, status.Errorf(codes.NotFound, "there is no node %q", node)
	}
	if err := s.Store.Drain(ctx); err != nil {
		return nil, status.FromContextError(err).Err()
	}
	c := explain.Case{Node: object, All: s.Store.Services()}
	c.View, _, _ = s.Feed.View(node)

	claimants := []explain.Claimant{{Name: state.Name(request.GetService())}}
	if address := request.GetAddress(); address != "" {
		var err error
		if c.Only, err = matchAddress(address, object); err != nil {
			return nil, err
		}
		if claimants = explain.Claimants(c.All, c.View, c.Only); len(claimants) == 0 {
			return nil, status.Errorf(codes.NotFound, "%s is no Service's address on node %s", address, node)
		}
	}
	response := &pb.ExplainResponse{Proxy: nodeStatus.GetProxy()}
	for _, claimant := range claimants[:min(len(claimants), maxClaimants)] {
		service, given := s.Store.ServiceAndSlices(claimant.Name)
		if c.Service, c.Holds = service, s.Guard.Holds(claimant.Name, given, time.Now()); c.Service == nil {
			return nil, status.Errorf(codes.NotFound, "the Service %q does not exist or is not proxied: "+
				"headless and ExternalName Services are not, nor those labelled for another proxy", claimant.Name)
		}
		c.Answer = s.readKernel(ctx, &pb.ReadKernelRequest{Node: node, Service: string(claimant.Name)}, fleetStatus)
		// The answer is an error if the node compared its kernel with another version of the Service.
		kernel := c.Answer.GetKernel()
		if held := kernel.GetServiceDigest(); held != nil && kernel.GetError() == "" && !bytes.Equal(held, c.View.Stack(c.Service.Name).Digest().Bytes()) {
			kernel.Error = fmt.Sprintf("%s holds another version of the Service than replica %s: it has just changed, or one of them lags", node, s.Replica)
		}
		explanation, err := c.Explain()
		if err != nil {
			return nil, status.Error(codes.Internal, err.Error())
		}
		response.Services = append(response.Services, explanation)
	}
	return response, nil
}

// matchAddress returns a test for the frontends that IP:port, or :port, stands for on a node.
func matchAddress(address string, node *objects.Node) (func(state.Frontend) bool, error) {
	if text, bare := strings.CutPrefix(address, ":"); bare {
		if port, err := strconv.ParseUint(text, 10, 16); err == nil {
			return func(f state.Frontend) bool { return f.Kind == state.NodePort && f.Port == uint16(port) }, nil
		}
	}
	target, err := netip.ParseAddrPort(address)
	if err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "%q is neither IP:PORT nor :NODEPORT", address)
	}
	addr := target.Addr().Unmap()
	onNode := addr.IsLoopback() || (node != nil && slices.Contains(node.AllAddrs, addr))
	return func(f state.Frontend) bool {
		return f.Port == target.Port() && (f.Addr == addr || (onNode && f.Addr == state.FamilyOf(addr).Unspecified()))
	}, nil
}

// readKernel asks a node through the replica that has its stream. A stale node
// is not asked: its kernel would be compared with a view that may be old.
func (s *Service) readKernel(ctx context.Context, request *pb.ReadKernelRequest, fleetStatus fleet.Status) *pb.Answer {
	node := fleetStatus.Node(request.GetNode())
	unanswered := &pb.Answer{Kernel: &pb.KernelReading{Error: fleet.WhyUnconfirmed(node)}}
	if node.GetState() == pb.NodeState_NODE_STATE_STALE {
		return unanswered
	}
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	response, err := s.ReadKernel(ctx, request)
	for _, replica := range fleetStatus.Replicas {
		if err != nil && replica.GetName() == node.GetReplica() && replica.GetAddress() != "" {
			err = s.Peers.Call(replica.GetAddress(), func(client pb.PeerClient) (err error) {
				response, err = client.ReadKernel(ctx, request)
				return err
			})
			if err != nil && ctx.Err() == nil && node.GetState() != pb.NodeState_NODE_STATE_DISCONNECTED {
				unanswered.Kernel.Error = fmt.Sprintf("its replica %s could not ask it: %s", replica.GetName(), status.Convert(err).Message())
			}
		}
	}
	if err != nil {
		return unanswered
	}
	return response.GetAnswer()
}
