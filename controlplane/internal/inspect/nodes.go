package inspect

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"
	"weak"

	"google.golang.org/protobuf/proto"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	defaultPageSize = 1000
	maxPageSize     = 5000
	maxPageBytes    = 2 << 20
	// listingLife is how long a first page's status is kept for the later pages.
	listingLife = 5 * time.Second
)

// ListNodes returns a page of the whole fleet.
func (s *Service) ListNodes(ctx context.Context, request *pb.ListNodesRequest) (*pb.ListNodesResponse, error) {
	if err := s.Streams.CheckReady(); err != nil {
		return nil, err
	}
	// Later pages go on from the status that the first one made, or each would cost the whole fleet.
	fleetStatus := s.listing.Load()
	if request.GetPageToken() == "" {
		s.Peers.Refresh(ctx)
		fleetStatus = nil
	}
	if fleetStatus == nil {
		fleetStatus = new(s.Peers.Status())
		s.listing.Store(fleetStatus)
		kept := weak.Make(fleetStatus)
		time.AfterFunc(listingLife, func() { s.listing.CompareAndSwap(kept.Value(), nil) })
	}
	response := &pb.ListNodesResponse{Summary: fleetStatus.Summary, Replicas: fleetStatus.Replicas}
	limit, size := int(min(cmp.Or(request.GetPageSize(), defaultPageSize), maxPageSize)), 0
	for _, node := range fleetStatus.After(request.GetPageToken()) {
		if !selects(request, node) {
			continue
		}
		if len(response.Nodes) == limit || size >= maxPageBytes {
			response.NextPageToken = response.Nodes[len(response.Nodes)-1].GetName()
			break
		}
		response.Nodes, size = append(response.Nodes, node), size+proto.Size(node)
	}
	return response, nil
}

func selects(r *pb.ListNodesRequest, node *pb.NodeStatus) bool {
	return (len(r.GetStates()) == 0 || slices.Contains(r.GetStates(), node.GetState())) &&
		(r.GetZone() == "" || r.GetZone() == node.GetZone()) &&
		(r.GetName() == "" || r.GetName() == node.GetName()) &&
		strings.Contains(node.GetName(), r.GetNameContains())
}
