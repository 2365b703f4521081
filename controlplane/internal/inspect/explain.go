package inspect

import (
	"bytes"
	"context"
	"fmt"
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
	// These bound the Services in one answer. On a node, each costs a reading of the kernel.
	maxOnNode  = 5
	maxInFleet = 20
	// readTimeout allows for iptables, which takes seconds to list a large table.
	readTimeout = 20 * time.Second
	// publicationSkew allows for the node's replica having published a change a little later than this one's history says.
	publicationSkew = 250 * time.Millisecond
)

// Explain explains a Service, or those that an address or a pod belongs to, on one node or on all.
func (s *Service) Explain(ctx context.Context, request *pb.ExplainRequest) (*pb.ExplainResponse, error) {
	if err := s.Streams.CheckReady(); err != nil {
		return nil, err
	}
	node := request.GetNode()
	s.Peers.Refresh(ctx)
	fleetStatus, taken := s.Peers.Status(), time.Now()
	nodeStatus, object := fleetStatus.Node(node), s.Store.Node(node)
	if node != "" && nodeStatus == nil && object == nil {
		return nil, status.Errorf(codes.NotFound, "there is no node %q", node)
	}
	if err := s.Store.Drain(ctx); err != nil {
		return nil, status.FromContextError(err).Err()
	}
	c := explain.Case{Node: object, All: s.Store.Services()}
	c.View, _, _ = s.Feed.View(node)
	names, err := s.resolve(request, &c)
	if err != nil {
		return nil, err
	}
	most := maxOnNode
	if node == "" {
		most = maxInFleet
	}
	response := &pb.ExplainResponse{
		Proxy: nodeStatus.GetProxy(), ServicesOmitted: uint32(max(len(names)-most, 0)), OfEndpoint: c.OnlyEndpoints != nil, Stale: s.Streams.Stale(),
	}
	for _, name := range names[:min(len(names), most)] {
		service, given := s.Store.ServiceAndSlices(name)
		if c.Service, c.Holds, c.Problems = service, s.Guard.Holds(name, given, time.Now()), s.Problems(name); service == nil {
			return nil, errNoService(name)
		}
		if node == "" {
			c.Fleet = &explain.Fleet{Nodes: fleetStatus.Nodes, Stack: func(node string) state.Stack { return s.Feed.Stack(node, name) }}
		} else {
			s.consult(ctx, &c, node, fleetStatus, taken)
		}
		explanation, err := c.Explain()
		if err != nil {
			return nil, status.Error(codes.Internal, err.Error())
		}
		response.Services = append(response.Services, explanation)
	}
	return response, nil
}

func errNoService(name state.Name) error {
	return status.Errorf(codes.NotFound, "the Service %q does not exist or is not proxied: "+
		"headless and ExternalName Services are not, nor those labelled for another proxy", name)
}

// resolve returns the Services that a request is about, and narrows the case to the frontends or endpoints that it names.
func (s *Service) resolve(request *pb.ExplainRequest, c *explain.Case) (names []state.Name, _ error) {
	if pod := state.Name(request.GetPod()); pod != "" {
		test := podEndpoints(pod.Split())
		if c.OnlyEndpoints, names = test.picks, s.servicesWith(test); len(names) == 0 {
			return nil, status.Errorf(codes.NotFound, "no proxied Service's slices have the pod %q: see whether it has an IP, and labels that a selector matches", pod)
		}
		return names, nil
	}
	if request.GetAddress() == "" {
		return []state.Name{state.Name(request.GetService())}, nil
	}
	a, err := parseAddress(request.GetAddress())
	if err != nil {
		return nil, err
	}
	nodes, where := []*objects.Node{c.Node}, " on node "+request.GetNode()
	if request.GetNode() == "" {
		nodes, where = s.Store.Nodes(), ""
	}
	c.Only = a.frontends(nodes)
	for _, claimant := range explain.Claimants(c.All, c.View, c.Only) {
		names = append(names, claimant.Name)
	}
	if len(names) == 0 {
		c.Only, c.OnlyEndpoints, names = nil, a.endpoints().picks, s.servicesWith(a.endpoints())
	}
	if len(names) == 0 {
		return nil, status.Errorf(codes.NotFound, "%s is no Service's address%s, and no endpoint's", request.GetAddress(), where)
	}
	return names, nil
}

// consult adds what the node says to a case, and what it last confirmed if it is not keeping up. The fleet's status was taken at some time.
func (s *Service) consult(ctx context.Context, c *explain.Case, node string, fleetStatus fleet.Status, taken time.Time) {
	name, nodeStatus := c.Service.Name, fleetStatus.Node(node)
	answer, answered := s.readKernel(ctx, &pb.ReadKernelRequest{Node: node, Service: string(name)}, fleetStatus)
	// The answer is an error if the node compared its kernel with another version of the Service.
	kernel := answer.GetKernel()
	if held := kernel.GetServiceDigest(); held != nil && kernel.GetError() == "" && !bytes.Equal(held, c.View.Stack(name).Digest().Bytes()) {
		kernel.Error = fmt.Sprintf("%s holds another version of the Service than replica %s: it has just changed, or one of them lags", node, s.Replica)
	}
	if c.Answer, c.LastConfirmed = answer, nil; answered && !explain.Unconfirmed(nodeStatus) {
		return
	}
	if c.LastConfirmed = (&pb.LastConfirmed{}); nodeStatus.GetConfirmedAge() == nil {
		return
	}
	age := nodeStatus.GetConfirmedAge().AsDuration()
	for _, replica := range fleetStatus.Replicas {
		if replica.GetName() == nodeStatus.GetReplica() && replica.GetState() == pb.ReplicaState_REPLICA_STATE_STALE {
			age = max(age, replica.GetContactAge().AsDuration())
		}
	}
	c.LastConfirmed = s.Past.Undo(name, c.Holds.Slices, taken.Add(-age-publicationSkew))
}

// readKernel asks a node through the replica that has its stream. A stale node
// is not asked: its kernel would be compared with a view that may be old.
func (s *Service) readKernel(ctx context.Context, request *pb.ReadKernelRequest, fleetStatus fleet.Status) (_ *pb.Answer, answered bool) {
	node := fleetStatus.Node(request.GetNode())
	unanswered := &pb.Answer{Kernel: &pb.KernelReading{Error: fleet.WhyUnconfirmed(node)}}
	if node.GetState() == pb.NodeState_NODE_STATE_STALE {
		return unanswered, false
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
		return unanswered, false
	}
	return response.GetAnswer(), true
}
