package inspect

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// ListOwn streams this replica's status and nodes.
func (s *Service) ListOwn(request *pb.ListOwnRequest, stream pb.Peer_ListOwnServer) error {
	part, size := &pb.ListOwnResponse{Instance: s.Peers.Instance, Replica: s.Peers.Self()}, 0
	if request.GetCaller() == s.Peers.Instance {
		return stream.Send(part)
	}
	for _, node := range s.Fleet.Statuses() {
		switch node.GetState() {
		case pb.NodeState_NODE_STATE_NO_AGENT:
			continue
		case pb.NodeState_NODE_STATE_SHADOW:
			part.Shadows = append(part.Shadows, node)
		default:
			part.Nodes = append(part.Nodes, node)
		}
		if size += proto.Size(node); size >= state.PatchBytes {
			if err := stream.Send(part); err != nil {
				return err
			}
			part, size = &pb.ListOwnResponse{}, 0
		}
	}
	return stream.Send(part)
}

// ReadKernel is Ask for a reading of the kernel, which replicas of every release know.
func (s *Service) ReadKernel(ctx context.Context, request *pb.ReadKernelRequest) (*pb.ReadKernelResponse, error) {
	response, err := s.Ask(ctx, &pb.AskRequest{Node: request.GetNode(), Question: &pb.Question{Service: request.GetService(), ReadKernel: true}})
	return &pb.ReadKernelResponse{Answer: response.GetAnswer()}, err
}

// Ask asks one of this replica's agents.
func (s *Service) Ask(ctx context.Context, request *pb.AskRequest) (*pb.AskResponse, error) {
	stream, _ := s.Fleet.Stream(request.GetNode())
	switch {
	case stream == nil:
		return nil, status.Errorf(codes.NotFound, "node %q is not connected to this replica", request.GetNode())
	case request.GetQuestion() == nil:
		return nil, status.Error(codes.InvalidArgument, "there is no question")
	}
	answer, err := stream.Ask(ctx, proto.CloneOf(request.GetQuestion()))
	return &pb.AskResponse{Answer: answer}, err
}

// Confirm runs a barrier for another replica.
func (s *Service) Confirm(request *pb.ConfirmRequest, stream pb.Peer_ConfirmServer) error {
	return s.Barrier.Confirm(stream.Context(), request, stream.Send)
}

// CheckGone is this replica's part of another's drains.
func (s *Service) CheckGone(_ context.Context, request *pb.CheckGoneRequest) (*pb.CheckGoneResponse, error) {
	return s.Drains.Check(request), nil
}

// ListHolds streams this replica's holds.
func (s *Service) ListHolds(_ *pb.ListHoldsRequest, stream pb.Peer_ListHoldsServer) error {
	for _, part := range s.Guard.Export(time.Now()) {
		if err := stream.Send(part); err != nil {
			return err
		}
	}
	return nil
}
