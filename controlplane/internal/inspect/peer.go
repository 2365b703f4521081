package inspect

import (
	"context"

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
		if node.GetState() == pb.NodeState_NODE_STATE_NO_AGENT {
			continue
		}
		if part.Nodes, size = append(part.Nodes, node), size+proto.Size(node); size >= state.PatchBytes {
			if err := stream.Send(part); err != nil {
				return err
			}
			part, size = &pb.ListOwnResponse{}, 0
		}
	}
	return stream.Send(part)
}

// ReadKernel asks one of this replica's agents.
func (s *Service) ReadKernel(ctx context.Context, request *pb.ReadKernelRequest) (*pb.ReadKernelResponse, error) {
	stream := s.Fleet.Connected()[request.GetNode()]
	if stream == nil {
		return nil, status.Errorf(codes.NotFound, "node %q is not connected to this replica", request.GetNode())
	}
	answer, err := stream.Ask(ctx, &pb.Question{Service: request.GetService(), ReadKernel: true})
	return &pb.ReadKernelResponse{Answer: answer}, err
}

// Confirm runs a barrier for another replica.
func (s *Service) Confirm(request *pb.ConfirmRequest, stream pb.Peer_ConfirmServer) error {
	return s.Barrier.Confirm(stream.Context(), request, stream.Send)
}
